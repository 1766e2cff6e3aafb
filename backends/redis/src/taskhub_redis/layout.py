"""The stored format: the names of keys, and the bytes of a job. `lua/queue.lua` mirrors it."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from functools import lru_cache
from math import ceil
from urllib.parse import quote

from msgspec.structs import replace

from taskhub.backend import NEVER, Record, State, pack, show_lease, unpack

TICKS = 100_000
"""Units of stored time in a second: the finest at which a priority and a time fit one score."""

MOVING = b"\x01"
"""Starts the token of a job that is on its way to another queue. No holder's token can."""

LARGE = 2**17
"""Bytes from which an entry is worth the extra commands that keep it out of scripts."""

_BAND = 2**49
_STATES = (State.QUEUED, State.FAILED, State.SUCCEEDED, State.CANCELLED)
_QUEUED = State.QUEUED
_CODES = {state: code for code, state in enumerate(_STATES)}
_HEADER = struct.Struct(">BdI")
_PARTS = ("jobs", "waiting", *_STATES[1:], "leases", "holders", "notes", "notes-expiry")

JOBS, HOLDERS = _PARTS.index("jobs"), _PARTS.index("holders")
"""Places among a queue's keys."""


def namespace_key(namespace: str, part: str) -> bytes:
    """The name of a key that belongs to a whole namespace."""
    return f"taskhub:{{{namespace}}}:{part}".encode()


@lru_cache(maxsize=4096)
def queue_keys(namespace: str, queue: str) -> tuple[bytes, ...]:
    """The names of a queue's keys. Its own is quoted, since a brace would end the hash tag."""
    return tuple(namespace_key(f"{namespace}:{quote(queue, safe='')}", part) for part in _PARTS)


def ticks(seconds: float) -> int:
    """Convert seconds to stored time, rounding up so that nothing happens early."""
    return ceil((seconds if seconds < NEVER else NEVER) * TICKS) if seconds > 0 else 0


def encode(records: Iterable[Record]) -> list[bytes]:
    """Each job's entry in the hash of jobs: a header, and then the record.

    The header has what scripts need, so that they never parse a record. That is the state, the
    place at which the job waits (or would, if a lease on it ran out) and its lapses. The record
    does not repeat the state, nor the id under which it is stored.
    """
    entries, last, header = [], None, b""
    for record in records:
        facts = record.due, record.state, record.priority, record.lapses
        if facts != last:  # the jobs of a batch often share these
            due, state, priority, lapses = last = facts
            header = _HEADER.pack(_CODES.get(state, 0), ticks(due) - priority * _BAND, lapses)
        entries.append(header + pack(replace(record, id="", state=_QUEUED)))
    return entries


def stand_in(entry: bytes, number: int) -> bytes:
    """An entry's header, followed by a byte that starts no record and by a number."""
    return b"%b\xc1%d" % (entry[: _HEADER.size], number)


def token_of(holder: bytes) -> bytes:
    """The token in a value from the hash of holders."""
    return holder[15:]


def decode(entry: bytes, id: bytes, queue: str) -> Record:
    """Undo `encode`. A damaged entry becomes a record that the core fails."""
    name = id.decode("utf-8", "replace")
    try:
        code, _, lapses = _HEADER.unpack_from(entry)
        state = _STATES[code]
    except (struct.error, IndexError):
        return unpack(entry, name, queue)
    record = unpack(entry[_HEADER.size :], name, queue)
    record.state, record.lapses = state, lapses
    return record


def observe(entry: bytes, id: bytes, queue: str, token: bytes | None, live: int | None) -> Record:
    """Decode a job for a reader that does not hold it, showing its lease if it has one."""
    record = decode(entry, id, queue)
    if token is not None and not token.startswith(MOVING):
        show_lease(record, token.decode(errors="replace"), bool(live))
    return record
