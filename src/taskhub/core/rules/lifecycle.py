"""What each outcome does to a job. Every function rewrites a leased record, ready to settle."""

from __future__ import annotations

from msgspec.structs import replace

from taskhub.backend import MAX_RECORD, NEVER, Record, State
from taskhub.backend.record import OVER, QUEUED, SUCCEEDED, Value
from taskhub.core.events import Outcome
from taskhub.core.rules import history
from taskhub.core.rules.policy import Policy
from taskhub.core.rules.units import DAY
from taskhub.errors import Failure

INTERNAL = "~chores"
"""The queue that every worker serves, for the features' timers and for jobs that await others."""

SUSPECT = 2
MAX_CRASHES = 3
UNKNOWN_PATIENCE = 15 * 60
MAX_LOG = 2**16
"""Characters of a job's log that are kept: the last ones."""

_KEPT_BODY = 2**12
"""A succeeded job's arguments are only for the curious, so larger ones are not kept."""
KEEP_ARGUMENTS = "taskhub-keep-arguments"
"""A job with this header keeps them, if its record has room for them and its result."""

_CLOCK_SLACK = 0.02
"""Our estimate of the server's clock errs late, and a job with no delay must be ready at once."""


def ready(now: float) -> float:
    """The `due` of a job that may start at once."""
    return now - _CLOCK_SLACK


def shown(queue: str) -> str:
    """A queue's name as users see it. The internal one has none."""
    return "" if queue == INTERNAL else queue


def state_of(record: Record, now: float) -> State | None:
    """The state that users see, or None once the record is no longer kept."""
    if record.state is State.QUEUED:
        if record.queue == INTERNAL:  # other jobs are doing its work
            return State.RUNNING
        return State.SCHEDULED if record.due > now else State.QUEUED
    if is_over(record) and now >= record.ended + record.keep:
        return None
    return record.state


def is_over(record: Record) -> bool:
    """Whether it has succeeded or been cancelled. A failed job is only waiting for an operator."""
    return record.state in OVER


def succeed(record: Record, result: Value | None, keep: float, now: float) -> None:
    """End the job with its result."""
    record.result, record.input = result, None
    if len(record.body) > _KEPT_BODY and (
        KEEP_ARGUMENTS not in (record.headers or ())
        or len(record.body) + len(result.data if result else b"") > MAX_RECORD - 2**20
    ):
        record.body = b""
    _end(record, SUCCEEDED, keep, now)


def fail_attempt(record: Record, failure: Failure, due: float) -> None:
    """Have the job tried again from `due` on."""
    record.error = _signed(failure, record)
    postpone(record, due)


def back_off(record: Record, policy: Policy) -> None:
    """Put a failed attempt's job off by its backoff. This may call a user's function."""
    try:
        delay = policy.wait(record.attempts)
    except (Exception, SystemExit) as error:
        delay = Policy().wait(record.attempts)
        if failure := record.error:
            message = f"{failure.message} (and its backoff raised {error!a})"
            record.error = replace(failure, message=message)
    postpone(record, record.due + delay)


def fail(record: Record, failure: Failure, now: float) -> None:
    """Fail the job for good."""
    record.error = _signed(failure, record)
    record.state, record.ended, record.due = State.FAILED, now, now


def is_suspect(record: Record) -> bool:
    """Whether the job was held during several crashes, and so must now run alone."""
    return record.strikes >= SUSPECT


def crash(
    record: Record, how: str, alone: int, excused: int, now: float, ran: float | None = None
) -> None:
    """Count a death of the job's process, and hand the job back or fail it.

    Only deaths at which it ran `alone` are held against it, less the `excused` ones: those at which
    its worker was later found to have lived. A worker that saw it says for how long it `ran`.
    """
    if ran is not None:
        record.started = now - ran
    history.add_attempt(record, Outcome.CRASHED, Failure("Crash", how), now, ran is not None)
    record.strikes += 1
    record.crashes += alone
    record.on_trial = False
    if (crashes := record.crashes - excused) >= MAX_CRASHES:
        message = f"the job's process died under it {crashes} times; the last time, {how}"
        fail(record, Failure("Crash", message), now)
    else:
        record.error = _signed(Failure("Crash", how), record)
        release(record)


def lapse(record: Record, saves_trials: bool, excused: int, now: float) -> None:
    """Account for leases that ran out. A worker may have died, or never have heard of its claim.

    Only a saved `on_trial` tells which. On a broker that cannot save it, all count as deaths.
    """
    lapses, record.lapses = min(record.lapses, SUSPECT + MAX_CRASHES + excused), 0
    as_suspect = max(lapses - max(SUSPECT - record.strikes, 0), 0)
    record.strikes += lapses - 1
    alone = record.on_trial if saves_trials else as_suspect
    crash(record, "its worker vanished and the lease expired", alone, excused, now)


def await_task(record: Record, now: float) -> None:
    """Put off a job whose task this worker lacks, or fail it once it has waited too long.

    In the middle of a deploy, a newer worker may have the task.
    """
    record.unknown_since = record.unknown_since or now
    waited = now - record.unknown_since
    what = f"task {record.task!r}" if record.task else f"consumer of the queue {record.queue!r}"
    failure = Failure("UnknownTask", f"unknown task: the worker has no {what}")
    if waited >= UNKNOWN_PATIENCE:
        fail(record, failure, now)
    else:
        fail_attempt(record, failure, now + min(max(waited / 2, 1.0), 30.0))


def release(record: Record) -> None:
    """Hand the job back to the place in line that it had, with no attempt spent."""
    record.state, record.on_trial = QUEUED, False


def postpone(record: Record, due: float) -> None:
    """Hand the job back to be ready at `due`, with no attempt spent."""
    release(record)
    record.due = min(due, NEVER)


def block(record: Record) -> None:
    """Set the job aside until it is woken. It keeps its place in line."""
    record.blocked = place_of(record)
    postpone(record, NEVER)


def place_of(record: Record) -> float:
    """The `due` that is its place in line, also while it is blocked."""
    return record.blocked or record.due or 1.0


def unblock(record: Record, now: float) -> None:
    """Undo `block`. A job that is waiting out a delay goes on doing so."""
    due = record.blocked or record.due
    record.state, record.due, record.blocked = State.QUEUED, due if due < NEVER else ready(now), 0.0


def cancel(record: Record, failure: Failure, now: float) -> None:
    """End the job, and keep its record for a day."""
    record.error = _signed(failure, record)
    _end(record, State.CANCELLED, DAY, now)


def purge(record: Record, now: float) -> None:
    """End the job, and keep nothing of it."""
    record.error = _signed(Failure("Purged", "the job was purged"), record)
    _end(record, State.CANCELLED, 0.0, now)


def revive(record: Record, now: float) -> None:
    """Give a failed job all its attempts again."""
    history.complete(record)
    record.revivals += 1
    start_afresh(record)
    record.state, record.due = State.QUEUED, ready(now)


def start_afresh(record: Record) -> None:
    """Forget the job's attempts and crashes."""
    record.attempts = record.strikes = record.crashes = record.lapses = 0
    record.ended = record.unknown_since = record.blocked = 0.0
    record.on_trial = False


def write_log(record: Record, text: str) -> None:
    """Add to the job's log, of which only the end is kept."""
    record.log = (record.log + text)[-MAX_LOG:]


def _end(record: Record, state: State, keep: float, now: float) -> None:
    record.state, record.ended, record.keep = state, now, keep
    record.due = 0.0 if not keep else now + keep if now + keep < NEVER else NEVER


def _signed(failure: Failure, record: Record) -> Failure:
    """Say whose failure it is, unless it comes from another job and already does."""
    return failure if failure.job_id else replace(failure, job_id=record.id, task=record.task)
