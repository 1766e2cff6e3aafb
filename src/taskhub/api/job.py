"""The handle of an enqueued job."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar

from msgspec import DecodeError
from msgspec.structs import replace

from taskhub.api.info import FinishedStep, JobInfo
from taskhub.api.waiting import Queues
from taskhub.backend import ENDED, Record, Reports, State
from taskhub.core import bulk
from taskhub.core.app import App
from taskhub.core.attempt import results
from taskhub.core.cancel import cancel
from taskhub.core.rules import history, lifecycle
from taskhub.core.rules.units import Duration, seconds
from taskhub.core.run_now import run_now
from taskhub.core.twins import Pause, Pausing, block, suspend, twin
from taskhub.errors import Failure, Invalid, JobCancelled, JobFailed, JobNotFound, WaitTimeout
from taskhub.features.durable import listing
from taskhub.features.outbox import Outboxes
from taskhub.features.workflows import joins
from taskhub.features.workflows.steps import JOIN

R = TypeVar("R", covariant=True)


class Deadline:
    """The end of a wait that began when this was made."""

    def __init__(self, timeout: Duration | None) -> None:
        self.length = None if timeout is None else seconds("timeout", timeout)
        self._began = time.monotonic()

    def left(self) -> float | None:
        """The seconds until then, or None for a wait without a limit."""
        return self.length and max(self._began + self.length - time.monotonic(), 0)


class Job(Generic[R]):
    """The handle of an enqueued job, whose result is of type `R`."""

    __slots__ = ("_app", "_queue", "_uncommitted", "duplicate", "id")

    def __init__(
        self,
        app: App,
        id: str,
        queue: str | None,
        duplicate: bool = False,
        uncommitted: bool = False,
    ) -> None:
        self._app, self._queue = app, queue
        self._uncommitted = uncommitted
        """Whether it was enqueued in a transaction, and has not been seen since."""
        self.id = id
        self.duplicate = duplicate
        """Whether a job had its id or its unique key already, so that nothing was enqueued."""

    def result(self, timeout: Duration | None = None) -> R:
        """Wait for the job's value. Raises `JobFailed`, `JobCancelled` or `TimeoutError`."""
        return block(self._result(Deadline(timeout)))

    async def aresult(self, timeout: Duration | None = None) -> R:
        """Like `result`, without blocking the event loop."""
        return await suspend(self._result(Deadline(timeout)))

    def wait(self, timeout: Duration | None = None) -> State:
        """Wait for the job to end, in any way, and say in which. Raises `TimeoutError`."""
        return block(self._end(Deadline(timeout))).state

    async def await_(self, timeout: Duration | None = None) -> State:
        """Like `wait`, without blocking the event loop."""
        return (await suspend(self._end(Deadline(timeout)))).state

    def status(self) -> State:
        """The state that the job is in now."""
        return self._state(self._read())

    def log(self) -> str:
        """The end of what its attempts have printed and logged so far."""
        return self._read().log

    def info(self) -> JobInfo:
        """All that is known of the job."""
        record = self._read()
        if (join := JOIN.get(record)) and record.state not in ENDED:
            record.progress = joins.share_done(self._app.connection, join), ""
        info = JobInfo.of(record, self._state(record), self._app.features, Queues(self._app))
        return replace(
            info,
            checkpoints=listing.checkpoints(self._app, record),
            finished_steps=[_finished(self._app, entry) for entry in history.steps(record)],
        )

    def members(self, offset: int = 0, limit: int = 100) -> list[JobInfo]:
        """A page of the group that it waits for, or that failed it, less those no longer kept."""
        join = JOIN.get(self._read())
        ids = [join.member_id(i) for i in range(join.size)[offset:][:limit]] if join else []
        return describe(self._app, self._app.connection.lookup(ids))

    def cancel(self) -> bool:
        """Cancel the job, or its whole workflow. False if it has ended, or is not committed."""
        self._app.require("cancel")
        if self._read_if_committed() is None:
            return False
        return bool(cancel(self._app, [self._read_relayed().id], self._queue))

    def retry(self) -> bool:
        """Run a failed job again, from the step that failed.

        False if it has not failed, or cannot go on: another job has its unique key, or its group
        lacks a member that was purged.
        """
        record = self._read()
        return bool(bulk.retry(self._app, record.queue, [record.id]))

    def run_now(self) -> bool:
        """End its delay, backoff, debounce, snooze or sleep. False if it waits for none of them.

        Its limits and its place in an ordered line still hold.
        """
        self._app.require("run_now")
        if self._read_if_committed() is None:
            return False
        return run_now(self._app, self._read_relayed())

    def signal(self, name: str, value: object = None) -> bool:
        """Send a value for the job to `receive`. It is kept until then, in order.

        False, with nothing stored, if the job has succeeded or been cancelled.
        """
        from taskhub.features.durable import signals

        self._app.require("a signal")
        return signals.send(self._app, self._read_relayed(), name, value)

    astatus, alog, ainfo, amembers = twin(status), twin(log), twin(info), twin(members)
    acancel, aretry, asignal, arun_now = twin(cancel), twin(retry), twin(signal), twin(run_now)

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def _read(self) -> Record:
        self._app.require("following a job", Reports)
        return self._found(next(self._app.connection.lookup([self.id], self._queue)))

    def _found(self, record: Record | None) -> Record:
        connection = self._app.connection
        if record is None or not lifecycle.state_of(record, connection.clock.estimate()):
            if record is None and (self._queue is None or self._uncommitted):
                self._app.require("finding a job that another process enqueued")
            record = self._app.features.get(Outboxes).follow(self.id, self._queue)
        if record is None or lifecycle.state_of(record, connection.clock.estimate()) is None:
            raise JobNotFound(f"there is no job {self.id!r}, or its record is no longer kept")
        self._queue, self._uncommitted = record.queue, False
        self.duplicate |= record.id != self.id
        return record

    def _state(self, record: Record) -> State:
        return lifecycle.state_of(record, self._app.connection.clock.now()) or record.state

    def _result(self, deadline: Deadline) -> Pausing[R]:
        record = yield from self._end(deadline)
        return self._value(record)

    def _end(self, deadline: Deadline) -> Pausing[Record]:
        self._app.require("following a job", Reports)
        id, nap = self.id, 0.002
        while True:
            with self._app.connection.endings.watching(id, self._queue) as ending:
                record = self._read_if_committed()
                if record and record.state in ENDED:
                    return record
                if (left := deadline.left()) == 0:
                    raise self._overdue(record, deadline.length)
                if record and record.id != id:  # it has been merged into that job
                    id = record.id
                    continue
                yield Pause(ending, left)
                if record and ending.done() and (ended := ending.result()):
                    return self._found(ended)
            if ending.done():  # the backend does not have it, and will not signal its arrival
                yield Pause(Future(), min(nap := min(2 * nap, 0.2), left or nap))

    def _read_relayed(self) -> Record:
        """Read the record, once it is in the backend and no longer in an outbox."""
        if not next(self._app.connection.lookup([self.id], self._queue)):
            self._app.features.get(Outboxes).relay(until=self.id)
        return self._read()

    def _read_if_committed(self) -> Record | None:
        try:
            return self._read()
        except JobNotFound:
            if self._uncommitted:
                return None
            raise

    def _overdue(self, record: Record | None, waited: float | None) -> WaitTimeout:
        if record is None:
            return WaitTimeout(
                f"the transaction of job {self.id} is still open, or was rolled back"
            )
        state = self._state(record)
        blocked_by = self._app.features.describe(record).get("waiting_for")
        where = f"waiting for {blocked_by}" if blocked_by else f"on the queue {record.queue!r}"
        hint = "; is a worker serving that queue?" if state is State.QUEUED else ""
        last = f"; its last error was {record.error}" if record.error else ""
        return WaitTimeout(
            f"after {round(waited or 0, 2):g} s, job {self.id} is still {state} {where}{last}{hint}"
        )

    def _value(self, record: Record) -> R:
        failure = record.error or Failure("Unknown", "no reason was recorded")
        if record.state is State.FAILED:
            raise JobFailed(failure).with_origin()
        if record.state is State.CANCELLED:
            raise JobCancelled(failure.message)
        try:
            value: R = results.read(self._app, record.result, task=record.task)
        except (ValueError, DecodeError) as error:
            raise Invalid(f"the result of job {self.id} cannot be decoded: {error}") from None
        return value


def describe(app: App, records: Iterable[Record | None]) -> list[JobInfo]:
    """The infos of those records that are still kept."""
    now, queues = app.connection.clock.now(), Queues(app)
    states = ((record, lifecycle.state_of(record, now)) for record in records if record)
    return [JobInfo.of(record, state, app.features, queues) for record, state in states if state]


def gather(app: App, jobs: Sequence[Job[Any]], timeout: Duration | None) -> list[Any]:
    """Many jobs' values, read in batches."""
    deadline = Deadline(timeout)
    values: list[Any] = []
    while len(values) < len(jobs):
        page = jobs[len(values) : len(values) + 500]
        app.require("following a job", Reports)
        records = dict(app.connection.find((job.id, job._queue) for job in page))
        for job in page:
            if not (found := records[job.id]) or (record := job._found(found)).state not in ENDED:
                values.append(job.result(deadline.left()))
                break
            values.append(job._value(record))
    return values


def _finished(app: App, entry: history.Entry) -> FinishedStep:
    return FinishedStep(
        task=entry.task or "(group)",
        ended_at=datetime.fromtimestamp(entry.ended, UTC),
        result=entry.result and results.plain(app, entry.result),
        size=entry.size,
        kept=entry.size <= history.MAX_RESULT,
    )
