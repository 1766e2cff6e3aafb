"""Bytes by key, as one message that each process in turn takes, reads and replaces."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import compress

import msgspec
from msgspec import Struct, msgpack

from taskhub.backend import FORMAT, Change, Unavailable, Unsupported, check_format, new_id
from taskhub_amqp.channel import UNLIMITED, Delivery, Message
from taskhub_amqp.connection import PATIENCE
from taskhub_amqp.messages import STORED
from taskhub_amqp.server import store
from taskhub_amqp.topology import IN_TURN, Topology

MAX_KEYS = 2000
MAX_BYTES = 4 * 2**20

Entries = dict[str, tuple[bytes, float | None]]
"""Each key's value, and when it expires."""


class Edition(Struct, array_like=True):
    """A writer that dies may leave two. The later one wins, and version 0 is only a marker."""

    format: int = FORMAT
    version: int = 0
    entries: msgspec.Raw = msgspec.Raw(msgpack.encode({}))
    marker: str = ""


class Table:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._queue = topology.layout.shared("table")
        self._secured = not topology.layout.quorum

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._edit() as entries:
            return [entries[key][0] if key in entries else None for key in keys]

    def swap(self, changes: Sequence[Change]) -> list[bool]:
        with self._edit() as entries:
            made = [entries.get(change.key, (None,))[0] == change.old for change in changes]
            for change in compress(changes, made):
                if change.new is None:
                    entries.pop(change.key, None)
                else:
                    entries[change.key] = (change.new, change.expires)
            return made

    def scan(self, prefix: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        with self._edit() as entries:
            keys = sorted(key for key in entries if key.startswith(prefix) and key > after)
            return [(key, entries[key][0]) for key in keys[:limit]]

    @contextmanager
    def _edit(self) -> Iterator[Entries]:
        """Holding the lock and writing share a channel, so one who has lost it cannot write."""
        server = self._topology.server
        with closing(server.publisher()) as channel:
            channel.call(self._topology.layout.durable(self._queue, IN_TURN))
            if not self._secured:
                self._topology.secure()
                self._secured = True
            inbox: list[Delivery] = []

            def write(edition: Edition) -> None:
                store(channel, [Message("", self._queue, STORED, msgpack.encode(edition))])

            # Any message shows that it is our turn, and after that our own shows that we have all.
            channel.consume(self._queue, inbox.append, UNLIMITED)
            if not channel.wait(lambda: inbox, 0.02):
                write(Edition())
            if not channel.wait(lambda: inbox, PATIENCE):
                raise Unavailable(f"{self._queue} at {server.url} is held by another process")
            write(marker := Edition(marker=new_id()))
            channel.wait(lambda: msgpack.encode(marker) in (delivery.body for delivery in inbox))
            editions = {delivery.tag: _read(delivery.body) for delivery in inbox}
            latest = max(editions, key=lambda tag: editions[tag].version)
            check_format(max(edition.format for edition in editions.values()), str(server.url))

            stored, now = msgpack.decode(editions[latest].entries, type=Entries), time.time()
            live = {k: entry for k, entry in stored.items() if entry[1] is None or entry[1] > now}
            entries = live.copy()
            yield entries
            if entries == live:
                del editions[latest]
            else:
                write(Edition(FORMAT, editions[latest].version + 1, _encode(entries)))
            channel.ack(editions)


def _read(body: bytes) -> Edition:
    try:
        return msgpack.decode(body, type=Edition)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return Edition()


def _encode(entries: Entries) -> msgspec.Raw:
    encoded = msgpack.encode(entries)
    if len(entries) > MAX_KEYS or len(encoded) > MAX_BYTES:
        raise Unsupported.without_store(
            f"holding more than {MAX_KEYS:,} schedules, or {MAX_BYTES >> 20} MiB of them,"
        )
    return msgspec.Raw(encoded)
