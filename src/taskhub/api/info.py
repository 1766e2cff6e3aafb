"""A job's record, as users read it."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any, NamedTuple

from msgspec import Struct

from taskhub.api.waiting import Queues, time_awaited
from taskhub.backend import Record, State
from taskhub.backend.record import TAGGED
from taskhub.core.events import Outcome
from taskhub.core.feature import Features
from taskhub.core.rules import history
from taskhub.core.rules.lifecycle import INTERNAL, shown
from taskhub.core.rules.units import moment
from taskhub.errors import Failure
from taskhub.features.durable.listing import Checkpoint
from taskhub.storage.connection import holder_of
from taskhub.values.codecs import codec_named
from taskhub.values.signature import split


class Progress(NamedTuple):
    """How far along a job has said that it is."""

    fraction: float
    message: str


class Attempt(Struct, frozen=True, kw_only=True):
    """One run of a job, which has ended."""

    task: str
    started_at: datetime | None
    """None, as `worker` is, if its worker vanished and so never told of it."""
    ended_at: datetime
    worker: str | None
    outcome: Outcome
    failure: Failure | None
    """All but the latest are cut short."""

    @classmethod
    def of(cls, entry: history.Entry) -> Attempt:
        """Describe an entry of a job's history."""
        return cls(
            task=entry.task,
            started_at=moment(entry.started),
            ended_at=datetime.fromtimestamp(entry.ended, UTC),
            worker=entry.worker or None,
            outcome=entry.outcome,
            failure=entry.failure,
        )


class FinishedStep(Struct, frozen=True, kw_only=True):
    """A step of a chain that the job has moved on from."""

    task: str
    """Its task's name, or "(group)"."""
    ended_at: datetime
    result: Any
    """As plain data, with no secrets."""
    size: int
    """The bytes of the result, as it was stored."""
    kept: bool
    """False for a result of over 1 KiB, which is shown as None."""


class JobInfo(Struct, frozen=True, kw_only=True):
    """All that is known of a job, at the moment when it was read."""

    id: str
    task: str
    """The task of its current step. Empty for a plain message, and while it waits for a group."""
    queue: str
    """Empty while it waits for a group."""
    state: State
    priority: int
    attempts: int
    """The attempts at its current step, counting one that is running."""
    crashes: int
    failure: Failure | None
    """Its last failure, even if a later attempt succeeded."""
    progress: Progress | None
    log: str
    worker: str | None
    enqueued_at: datetime | None
    due_at: datetime | None
    """When a scheduled job may start. None for one that waits to be woken."""
    ready_at: datetime | None = None
    """Since when a queued job has been free to start."""
    started_at: datetime | None
    ended_at: datetime | None
    headers: dict[str, str]
    body: bytes
    codec: str
    """Its name, with "+tags" after it if the body says what type its parts have."""
    group: str | None = None
    """The id of the job whose group it is a member of."""
    steps: list[str] = []
    """What is still to follow, such as "then shop.save" and "catch shop.alert"."""
    members: int | None = None
    """The size of the group that it waits for, or that failed it."""
    waiting_for: str | None = None
    """Why it has not started, such as "the end of its delay". None if nothing holds it."""
    can_run_now: bool = False
    """Whether it waits for a time, which `Job.run_now` would end."""
    tags: list[str] = []
    history: list[Attempt] = []
    """Its last 20 attempts that have ended, oldest first."""
    finished_steps: list[FinishedStep] = []
    """The last 20 steps that its chain has finished, oldest first. Only `Job.info` reads them."""
    checkpoints: list[Checkpoint] = []
    """Its durable steps, in the order in which they began. Only `Job.info` reads them."""

    @property
    def title(self) -> str:
        """Its task's name, or else "(message)" or "(group)"."""
        return title_of(self.task, self.queue)

    @property
    def since(self) -> datetime | None:
        """The time that matters most in its state: when it ended, is due, started or came."""
        started = self.started_at if self.state is State.RUNNING else None
        return self.ended_at or self.due_at or started or self.enqueued_at

    @property
    def took(self) -> float | None:
        """Seconds from the start of its last attempt to its end."""
        if self.started_at and self.ended_at and self.ended_at >= self.started_at:
            return (self.ended_at - self.started_at).total_seconds()
        return None

    @property
    def last_error(self) -> str | None:
        """Its last failure, in one line."""
        return None if self.failure is None else str(self.failure)

    @property
    def traceback(self) -> str | None:
        """The traceback of its last failure."""
        return None if self.failure is None else self.failure.traceback

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """The body as plain data, or as it is stored if it cannot be decoded."""
        return arguments_of(self)

    @classmethod
    def of(
        cls, record: Record, state: State, features: Features, queues: Queues | None = None
    ) -> JobInfo:
        """Describe a record that is in this state. With `queues`, say what holds a ready job."""
        said = features.describe(record)
        if state is State.SCHEDULED:
            said.setdefault("can_run_now", not record.blocked)
            said.setdefault("waiting_for", time_awaited(record))
        elif state is State.QUEUED and queues and "waiting_for" not in said:
            said["waiting_for"] = queues.obstacle(record.queue)
        running = record.state is State.RUNNING and record.queue != INTERNAL
        worker, started = holder_of(record.holder) if running else (record.worker, record.started)
        return cls(
            id=record.id,
            task=record.task,
            queue=shown(record.queue),
            state=state,
            priority=record.priority,
            attempts=record.attempts + running,
            crashes=record.crashes,
            failure=record.error,
            progress=record.progress and Progress(*record.progress),
            log=record.log,
            worker=worker or None,
            enqueued_at=moment(record.enqueued),
            due_at=moment(record.due) if state is State.SCHEDULED and not record.blocked else None,
            ready_at=moment(record.due) if state is State.QUEUED else None,
            started_at=moment(started),
            ended_at=moment(record.ended),
            headers=record.headers or {},
            body=record.body,
            codec=record.codec,
            history=[Attempt.of(entry) for entry in history.attempts(record)],
            **said,
        )


def arguments_of(job: JobInfo | Record) -> tuple[list[Any], dict[str, Any]]:
    """A job's body as plain data, or as it is stored if it cannot be decoded."""
    try:
        body = codec_named(job.codec).decode(job.body)
        if job.codec.endswith(TAGGED):
            from taskhub.values.tags import readable

            if not job.task:
                return [readable(body)], {}
            args, kwargs = split(body)
            return readable(args), {name: readable(each) for name, each in kwargs.items()}
        return split(body) if job.task else ([body], {})
    except Exception:
        return [job.body] if job.body else [], {}


def title_of(task: str, queue: str) -> str:
    """What a job is called in a list: its task's name, or else its kind."""
    return task or ("(group)" if queue in ("", INTERNAL) else "(message)")
