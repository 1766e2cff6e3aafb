"""How the coordinator and a runner talk.

A runner has two lanes, for sync and for async jobs. Down each go the jobs, in batches, and a pipe
of tickets, one for each job. To start a job, the runner reads its ticket straight into a cell of
shared memory; to take jobs back, the coordinator reads their tickets itself. So a job is either
started or taken back, never both, and the coordinator always knows which jobs are running, even
while a task holds the GIL and after the process has died.

Reports come back as JSON lines, each written as its job ends, so a crash loses none. The
coordinator collects them on a short tick, and at once when the runner rings for lack of tickets.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Struct, json, msgpack

from taskhub.backend import Record
from taskhub.core.attempt.reports import Report
from taskhub.worker.logs.style import LogStyle

WORD = 8
"""The bytes of a ticket, a cell, or a frame's length."""

SYNC, ASYNC = 0, 1
"""The kinds of job, and so of lane. A ticket's lowest bit is its kind."""

QUIT = 1
"""Not a job's ticket: an idle runner that is interrupted in it exits."""

STOP_CELL = 0
"""Holds the ticket that the runner's main thread is to be interrupted in, on SIGUSR2. The threads'
cells follow it, the main thread's first, and then the coroutines'."""


class Ends(NamedTuple):
    """A runner's file descriptors."""

    cells: int
    wakeup: int
    reports: int
    interrupts: int
    sync_tickets: int
    sync_jobs: int
    async_tickets: int
    async_jobs: int


class Source(Struct, frozen=True):
    """How a runner that starts afresh finds the app."""

    app: str
    middleware: list[str] = []


class Boot(Struct, frozen=True):
    """The first message to a runner, with all its settings."""

    source: Source | None
    url: str
    store: str | None
    namespace: str
    index: int
    threads: int
    coroutines: int
    """0 if the app has no async task."""
    max_memory: int | None
    kill_after: float
    logs: LogStyle


class Jobs(Struct, array_like=True):
    """A batch of jobs for one lane, and the tickets of earlier ones that will not come."""

    first_ticket: int
    records: list[Record]
    deliveries: list[dict[str, Any] | None]
    taken_back: list[int]
    token: str
    """That of their leases, which one claim took."""


class Started(Struct, tag=1):
    """The runner is ready or, with an error, could not start."""

    error: str = ""


class News(Struct, tag=2):
    """Some of a running job's log, or its progress."""

    ticket: int
    news: str | tuple[float, str] | None


class Bloated(Struct, tag=3):
    """The runner has passed its memory limit, and takes no more jobs."""


_encode_into = msgpack.Encoder().encode_into
decode_reports = json.Decoder(Report | Started | News | Bloated).decode_lines


def frame(message: Boot | Jobs) -> bytearray:
    _encode_into(message, data := bytearray(WORD), WORD)
    data[:WORD] = (len(data) - WORD).to_bytes(WORD)
    return data


def read_frame(pipe: int) -> bytearray:
    return _read(pipe, int.from_bytes(_read(pipe, WORD)))


def wake(wakeup: int) -> None:
    with suppress(BlockingIOError):
        os.write(wakeup, b".")


def _read(pipe: int, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := os.readv(pipe, [rest])):
            raise EOFError
        rest = rest[count:]
    return data
