"""Running queued jobs on the calling thread, for tests."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection
from contextvars import Context, copy_context
from typing import Any

from taskhub.core import batches, internal_jobs, loops
from taskhub.core.app import App
from taskhub.core.attempt.capture import capturing
from taskhub.core.attempt.current import RunningJob
from taskhub.core.attempt.execution import aexecute, execute
from taskhub.core.attempt.reports import Report, failure_of
from taskhub.core.claim import Claimer
from taskhub.core.claimed import ClaimedJob
from taskhub.core.leases import put_on_trial
from taskhub.core.outcome import apply_report
from taskhub.core.renewer import renewing
from taskhub.core.rules import lifecycle
from taskhub.core.settle import settle
from taskhub.features.outbox import Outboxes
from taskhub.features.schedules import stored


def run_pending(app: App, queues: Collection[str] | None) -> tuple[int, float | None]:
    """Run all that is ready. Returns the number of attempts made, and when work is next due."""
    connection, claimer, attempts = app.connection, Claimer(app), 0
    began = connection.clock.now()
    with capturing():
        while True:
            busy, next_due = _run_internal_jobs(app, ticks_by=began)
            busy |= app.features.get(Outboxes).relay()
            dues = [next_due]
            for queue in queues or _queues(app):
                found, made, due = _run_queue(app, claimer, queue)
                busy, attempts = busy or found, attempts + made
                dues.append(due)
            if not busy:
                now = connection.clock.now()
                return attempts, min((max(due, now) for due in dues if due), default=None)


async def lending_loop(function: Callable[..., int], *args: Any) -> int:
    """Call a function that runs jobs on a thread, and have it await them on the caller's loop."""
    import asyncio

    context = copy_context()
    context.run(loops.lent.set, asyncio.get_running_loop())
    return await asyncio.to_thread(context.run, function, *args)


def _run_queue(app: App, claimer: Claimer, queue: str) -> tuple[bool, int, float | None]:
    """Returns whether it had jobs, the number of attempts made, and when it next has work."""
    gatherer, clock, found, attempts = batches.Gatherer(), app.connection.clock, False, 0
    gatherer.waits = False

    def run(job: ClaimedJob) -> bool:
        nonlocal attempts
        _attempt(app, job)
        attempts += len(settle(app, batches.items_of([job])))
        return True

    with renewing(app, gatherer.held):
        while True:
            batch = claimer.claim(queue, 1)
            if batch.aside:
                settle(app, batch.aside)
            batch.raise_error()
            for job in gatherer.add(batch.ready, math.inf):
                run(job)
            gatherer.start(clock.estimate(), queue if batch.is_empty else None, run)
            if batch.is_empty:
                return found, attempts, batch.next_due
            found = True


def _queues(app: App) -> list[str]:
    """All that have jobs, except those whose messages are claimed by hand."""
    by_hand = {queue for queue, messages in app.messages.items() if not messages.function}
    others = {q for q in app.connection.backend.counts() if not q.startswith("~")} - by_hand
    return sorted({*app.queues(), *others})


def _run_internal_jobs(app: App, ticks_by: float) -> tuple[bool, float | None]:
    """Returns whether there were any, and when more are due.

    Later ticks are handed back, or a schedule that outruns its jobs would keep us for ever.
    """
    batch = internal_jobs.claim(app)
    jobs: list[ClaimedJob] = []
    later: list[ClaimedJob] = []
    for job in batch.ready:
        is_later = job.record.task == stored.TIMER and job.record.due > ticks_by
        (later if is_later else jobs).append(job)
        if is_later:
            lifecycle.release(job.record)
    settle(app, later)
    internal_jobs.run(app, jobs)
    return bool(jobs), later[0].record.due if later else batch.next_due


def _attempt(app: App, job: ClaimedJob) -> None:
    connection, began = app.connection, time.monotonic()
    for each in (jobs := batches.items_of([job])):
        put_on_trial(app, each)
    if job.items:
        batches.load(job)
    with renewing(app, lambda: jobs):
        running = RunningJob(job.record, job.hold.delivery, job.note, job.hold.token)
        context = Context()
        context.run(loops.lent.set, loops.lent.get())
        if job.definition and job.definition.is_async:
            report = _await(app, running, context)
        else:
            report = context.run(execute, app, running)
    if report.kinds and "builtins.KeyboardInterrupt" in report.kinds:
        for each in jobs:
            lifecycle.release(each.record)
        settle(app, jobs)
        raise KeyboardInterrupt
    report.duration = time.monotonic() - began
    apply_report(app.features, job, report, connection.process, connection.clock.now())


def _await(app: App, job: RunningJob, context: Context) -> Report:
    try:
        return loops.complete(aexecute(app, job), context)
    except KeyboardInterrupt as interrupt:
        return failure_of(interrupt)
