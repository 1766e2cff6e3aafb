"""The stored format: the names of keys, and the bytes of a job. `lua/queue.lua` mirrors it."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import ceil
from typing import Any
from urllib.parse import quote

from taskhub.backend import MAX_RECORD, NEVER, Record, State, pack, unpack

TICKS = 100_000
"""Units of stored time in a second: the finest at which a priority and a time fit one score."""

MOVING = b"\x01"
"""Starts the token of a job that is on its way to another queue. No holder's token can."""

_BAND = 2**49
_STATES = (State.QUEUED, State.FAILED, State.SUCCEEDED, State.CANCELLED)
_CODES = {state: code for code, state in enumerate(_STATES)}
_HEADER = struct.Struct(">BdI")
_PARTS = ("jobs", "waiting", *_STATES[1:], "leases", "holders", "notes", "notes-expiry")


def namespace_key(namespace: str, part: str) -> bytes:
    return f"taskhub:{{{namespace}}}:{part}".encode()


@lru_cache(maxsize=4096)
def queue_keys(namespace: str, queue: str) -> tuple[bytes, ...]:
    """Quoted, since a brace in the name would end the hash tag."""
    return tuple(namespace_key(f"{namespace}:{quote(queue, safe='')}", part) for part in _PARTS)


def ticks(seconds: float) -> int:
    """Rounded up, so that nothing happens early."""
    return ceil((seconds if seconds < NEVER else NEVER) * TICKS) if seconds > 0 else 0


def encode(record: Record) -> tuple[int, bytes]:
    """A job's score in the sorted set of its state, and its entry in the hash of jobs.

    The entry's header holds what scripts need, so that they never parse a record: the state, the
    place at which the job waits (or would, if a lease on it ran out) and the lapses.
    """
    due, code = ticks(record.due), _CODES.get(record.state, 0)
    place = due - record.priority * _BAND
    return due if code else place, _HEADER.pack(code, place, record.lapses) + pack(record)


def decode(entry: bytes, id: bytes, queue: str) -> Record:
    try:
        code, _, lapses = _HEADER.unpack_from(entry)
        state = _STATES[code]
    except (struct.error, IndexError):
        return unpack(entry, id.decode(errors="replace"), queue)
    record = unpack(entry[_HEADER.size :], id.decode(errors="replace"), queue)
    record.state, record.lapses = state, lapses
    return record


def observe(entry: bytes, id: bytes, queue: str, token: bytes | None, live: int | None) -> Record:
    """Decode a job as an onlooker sees it: with its lease, if it has one."""
    record = decode(entry, id, queue)
    if token is not None and not token.startswith(MOVING):
        record.state = State.RUNNING if live else State.QUEUED
        record.holder = token.decode() if live else ""
    return record


def requests(rows: Sequence[tuple[Any, ...]], payloads: int = 1) -> Iterator[list[Any]]:
    """Flatten rows that end in one payload or two, into requests too small to stall the server."""
    args: list[Any] = []
    size = 0
    for row in rows:
        args += row
        size += len(row[-1]) if payloads == 1 else len(row[-1]) + len(row[-2])
        if size > MAX_RECORD:
            yield args
            args, size = [], 0
    if args:
        yield args
