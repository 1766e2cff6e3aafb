"""What is stored: a job's record, and the limits that every backend can rely on."""

from __future__ import annotations

import os
import time
from enum import StrEnum
from typing import Annotated, Any

from msgspec import Meta, Struct

FORMAT = 1
"""The version of everything stored. A backend saves it, and refuses data with a higher one."""

PRIORITIES = range(10, -11, -1)
"""Every priority, in the order they are served."""

NEVER = 4_102_444_800.0
"""The latest `due` there is (the year 2100). A job due then is parked until it is seized."""

MAX_MESSAGE = 8 * 2**20
"""Bytes in a call's arguments, a plain message or a result."""

MAX_RECORD = 12 * 2**20
"""Bytes that a whole encoded record, or a table's value, never exceeds."""

MAX_NAME = 128
"""UTF-8 bytes in a queue's name or a job's id."""

# Decoding checks these at next to no cost, so that a damaged number never reaches a backend.
Time = Annotated[float, Meta(ge=-1e11, le=1e11)]
Count = Annotated[int, Meta(ge=0, le=2**31)]
Index = Annotated[int, Meta(ge=0, le=2**20)]
Priority = Annotated[int, Meta(ge=PRIORITIES[-1], le=PRIORITIES[0])]
Name = Annotated[str, Meta(max_length=MAX_NAME)]


class State(StrEnum):
    SCHEDULED = "scheduled"
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


ENDED = frozenset({State.SUCCEEDED, State.FAILED, State.CANCELLED})


class Failure(Struct, frozen=True, omit_defaults=True, tag="failure"):
    """Why an attempt or a job did not succeed."""

    error: str
    """The exception's class name, or one of taskhub's own, such as Timeout or Crash."""
    message: str
    traceback: str = ""
    job_id: str = ""
    task: str = ""
    kind: str = ""
    """The exception's class with its module, if the task raised one."""

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.error, self.message)))


class Value(Struct, frozen=True, omit_defaults=True, gc=False, tag="value"):
    """An encoded result, with the task whose return annotation decodes it."""

    data: bytes
    codec: str = "json"
    task: str = ""


class Step(Struct, omit_defaults=True):
    """A part of a job that is yet to start: a call or, with `members`, a group."""

    task: str = ""
    body: bytes = b""
    queue: Name = "default"
    priority: Priority = 0
    codec: str = "json"
    options: dict[str, Any] | None = None
    piped: bool = False
    """Whether it takes the result before it as its first argument."""
    members: list[list[Step]] | None = None
    allow_failures: bool = False
    handler: list[Step] | None = None
    """Makes this a `catch`, which starts as a job of its own when an earlier step fails."""


class Join(Struct, frozen=True, omit_defaults=True):
    """The group that a job is waiting for."""

    id: Name
    size: Index
    allow_failures: bool = False


class Member(Struct, frozen=True, gc=False):
    """A job's place in a group."""

    job_id: str
    join_id: Name
    index: Index


class Record(Struct, omit_defaults=True, gc=False):
    """Everything about one job.

    A backend reads `id`, `queue`, `priority`, `due` and `state`, writes `state`, `lapses` and
    `holder` as the protocols describe, and returns all else as it was given. msgspec can turn a
    record into bytes or a document and back.
    """

    id: Name
    queue: Name
    priority: Priority = 0
    due: Time = 0.0
    """Seconds since the epoch, on `Broker.now`'s clock. A waiting job is ready from then on. A
    failed job ended then. A succeeded or cancelled job is forgotten then, and with 0, at once."""
    state: State = State.QUEUED
    """A waiting job is always stored as QUEUED; it counts as SCHEDULED until it is due."""
    lapses: Count = 0
    """Leases that ended without a settle. The backend adds to it, and the core resets it."""
    holder: str = ""
    """The token of the live lease, on a running job that was read with `lookup` or `browse`."""

    task: str = ""
    """Empty for a plain message."""
    body: bytes = b""
    codec: str = "json"
    options: dict[str, Any] | None = None
    """The options given at the call that the worker needs."""
    headers: dict[str, str] | None = None
    enqueued: Time = 0.0
    """0 marks a message from a publisher other than taskhub."""
    expires: Time = 0.0
    unique: Name = ""
    unique_for: Time = 0.0

    attempts: Count = 0
    strikes: Count = 0
    """Times that a process died while it held this job, whoever was to blame."""
    crashes: Count = 0
    """Those of the strikes at which this job was running alone."""
    on_trial: bool = False
    """Saved as it is about to run alone. A lease that runs out is held against it only then."""
    unknown_since: Time = 0.0
    parked: Time = 0.0
    """While it waits for a limit: the `due` that it had, which is its place in line."""
    gate: Name = ""
    """That limit, until the job is next claimed."""
    revivals: Count = 0
    worker: str = ""
    started: Time = 0.0
    ended: Time = 0.0
    keep: Time = 0.0
    error: Failure | None = None
    result: Value | None = None
    log: str = ""
    progress: tuple[float, str] | None = None

    steps: list[Step] | None = None
    """What follows the current call. A workflow is one job, rewritten from step to step."""
    input: Value | None = None
    depth: Count = 0
    join: Join | None = None
    member: Member | None = None
    stashed: bool = False
    """Whether a group's results, too large for the record, are in the table under its id."""


def new_id() -> str:
    """An id that cannot be guessed, and that sorts after those made before it."""
    return f"{time.time_ns():016x}{os.urandom(8).hex()}"


def first_id(moment: float) -> str:
    """Sorts after every id that was made before this time, and before all the others."""
    return f"{int(moment * 1e9):016x}"
