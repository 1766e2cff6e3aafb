"""Chains, groups, `catch`, and jobs that are continued by what their tasks return."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from taskhub.backend import ENDED, MAX_MESSAGE, Record, State
from taskhub.backend.record import Value
from taskhub.core import internal_jobs, outcome, submit, waking
from taskhub.core.app import App, log
from taskhub.core.cancel import LIVE
from taskhub.core.claimed import ClaimedJob
from taskhub.core.events import Outcome, WorkerReport
from taskhub.core.feature import Feature, Offer
from taskhub.core.rules import history, lifecycle
from taskhub.core.rules.lifecycle import INTERNAL
from taskhub.errors import Failure, Invalid, Unsupported
from taskhub.features.workflows import abandoned, joins, large_results, members, steps, values
from taskhub.features.workflows.gathering import GROUP, Gathering
from taskhub.features.workflows.steps import DEPTH, HAS_LARGE_RESULTS, JOIN, MEMBER, STEPS, Join
from taskhub.storage.plan import Plan
from taskhub.values.shape import Shape
from taskhub.values.steps import Step

_STARTS = "starts"
"""Remembered of a job: the other jobs that must be put before it is settled."""

_PASSED = "passed"
"""Remembered of a job: the group that it has just moved on from."""


class Workflows(Feature):
    """Moves jobs from step to step, and tells each group of its members' ends."""

    fields = (STEPS, steps.LATER_STEPS, steps.OF_FORMAT_2, JOIN, MEMBER, DEPTH, HAS_LARGE_RESULTS)
    internal_task = ""
    codecs = values.CODECS

    def __init__(self, app: App) -> None:
        self._app = app
        self._cursors: dict[str, str] = {}

    def expand(
        self, record: Record, work: list[Step], offer: Offer | None, now: float
    ) -> list[Record]:
        return steps.begin(self._app.features, record, work, None, now, offer)

    def on_submit(self, records: list[Record], duplicates: dict[str, str], plan: Plan) -> None:
        if not (waiting := list(filter(JOIN.is_on, records))):
            return
        if plan.changes:  # which may yet show that a group is a duplicate
            plan.decide_again = True
            return
        joins.create(waiting, plan)
        if empty := [r.id for r in waiting if (join := JOIN.get(r)) and not join.size]:
            plan.afterwards.append(partial(self._conclude_now, empty))

    def read_value(self, value: Value, shape: Shape) -> Any:
        return values.read(self._app, value, shape)

    def copy_value(self, value: Value) -> Value:
        if value.codec != large_results.CODEC:
            return value
        return Value(large_results.fetch(self._app.connection, value, MAX_MESSAGE), GROUP)

    def on_success(
        self, job: ClaimedJob, result: Value | None, more: list[Step] | None, now: float
    ) -> bool:
        record = job.record
        if not (more or STEPS.is_on(record) or JOIN.is_on(record)):
            return False
        task, ran = record.task, not JOIN.is_on(record)
        try:
            if more:
                submit.check(self._app, more, first=False)
            started = steps.advance(self._app.features, record, result, more, now)
        except Exception as error:
            refused = isinstance(error, Invalid | Unsupported)
            lifecycle.fail(
                record, Failure(type(error).__name__ if refused else "Undecodable", str(error)), now
            )
            return True
        if started is not None:
            history.add_step(record, task, result, now, ran)
        if started is not None and JOIN.is_on(record) and record.state is State.QUEUED:
            job.remember(_STARTS, started)
        return started is not None

    def on_settle(self, jobs: list[ClaimedJob], plan: Plan) -> None:
        connection, ended = self._app.connection, []
        for job in jobs:
            record = job.record
            if id(job.hold) in plan.lost:  # a holder whose lease is gone must have no effect
                continue
            member = None
            if record.state in ENDED:
                # A failed member that is purged has no outcome: its group was told at the time.
                told = record.state is State.CANCELLED and not (record.keep or job.outcome)
                if not told and (member := MEMBER.get(record)):
                    ended.append((member, record))
                if record.extra and len(record.extra) > bool(member):
                    self._on_end(job, plan)
            if job.notes and (started := job.recall(_STARTS)) is not None:
                joins.create([*started, record] if record.state is State.QUEUED else started, plan)
                plan.puts += started
            elif not member:
                continue
            plan.leases.append(job.hold)
        for job in jobs:
            if job.notes and (passed := job.recall(_PASSED)):
                plan.afterwards.append(partial(self._remove_group, job, passed, plan))
        if ended:
            large_results.pin([record for _, record in ended if record.input], plan)
            complete = joins.count_in(connection, ended, plan)
            wanted = [(id, INTERNAL) for id in complete]
            waking.wake(connection, plan, wanted, (*LIVE, State.FAILED))
            if complete and not any(job.definition or job.hold.queue == INTERNAL for job in jobs):
                # An operator has ended the last member, and there may be no worker to go on.
                plan.afterwards.append(partial(self._conclude_now, complete))

    def on_due(self, jobs: list[ClaimedJob]) -> None:
        connection = self._app.connection
        for job in jobs:
            record = job.record
            if (join := JOIN.get(record)) is None:
                lifecycle.await_task(record, connection.clock.now())
                continue
            failed_before, record.lapses = bool(record.ended), 0
            if joins.is_complete(connection, join):
                self._conclude(job, join)
            else:
                record.ended = 0.0
                lifecycle.block(record)
            if record.state is not State.FAILED:
                record.revivals += failed_before
            elif not failed_before:  # else it is only failing still, and its handlers have run
                job.mark(Outcome.FAILED)

    def on_retry(self, records: list[Record], refused: set[str], plan: Plan) -> None:
        if plan.changes:  # which may yet show that a job is refused
            plan.decide_again = True
            return
        app, joined = self._app, {r.id: join for r in records if (join := JOIN.get(r))}
        refused.update(id for id, join in joined.items() if members.is_hopeless(app, join))
        retried = [MEMBER.get(record) for record in records if record.id not in refused]
        joins.reopen(app.connection, list(filter(None, retried)), plan)
        # Members go last, since a group can end, and tell its own group, as soon as they have.
        plan.decide_again = bool(plan.changes and joined)
        for id in () if plan.changes else joined.keys() - refused:
            members.retry_all(app, joined[id])

    def on_forget(self, records: list[Record]) -> None:
        for record in records:
            large_results.remove_unowned(self._app.connection, record.result)

    def describe(self, record: Record) -> Mapping[str, Any]:
        join, member = JOIN.get(record), MEMBER.get(record)
        found = {"group": member and member.job_id, "members": join and join.size}
        if join and record.state not in ENDED:
            found["waiting_for"] = "its group"
        return found | {"steps": steps.outline(record)}

    def maintain(self, worker: WorkerReport) -> None:
        if self._app.offers():
            abandoned.remove_some(self._app.connection, self._cursors)

    def _on_end(self, job: ClaimedJob, plan: Plan) -> None:
        """Start a failed job's handlers, and free what a job that is over no longer needs."""
        app, record = self._app, job.record
        failed = job.outcome is Outcome.EXPIRED or (job.outcome and record.state is State.FAILED)
        if failed and record.error and STEPS.is_on(record) and job.recall(_STARTS) is None:
            try:
                now = app.connection.clock.estimate()
                job.remember(_STARTS, steps.handlers(app.features, record, record.error, now))
            except Exception:
                log.exception("the steps of job %s are damaged, so no handler runs", record.id)
        join = JOIN.get(record) if record.state is State.CANCELLED else None
        if join and not plan.tries:
            if app.connection.extend([job.hold], plan.lease)[0]:
                members.cancel_all(app, join)
            else:
                plan.lost.add(id(job.hold))
        if lifecycle.is_over(record) and HAS_LARGE_RESULTS.get(record):
            plan.afterwards.append(partial(self._remove_results, job, plan))

    def _conclude(self, job: ClaimedJob, join: Join) -> None:
        """Move a job on from its complete group, or fail it."""
        app, record = self._app, job.record
        gathering = Gathering(app.connection, join)
        if not join.allow_failures and (failure := gathering.first_failure()):
            lifecycle.fail(record, failure, app.connection.clock.now())
            return
        # Whoever needs the results owns them: this job's later steps, its own group, or `keep`.
        job.policy, member = app.policy(), MEMBER.get(record)
        has_next = steps.has_next(record)
        owner = record.id if has_next else member.join_id if member else ""
        kept = max(job.policy.keep, app.lease)  # long enough for `copy_value`
        expires = None if owner else app.connection.clock.now() + kept
        value = gathering.value(owner, expires)
        if has_next and value.codec == large_results.CODEC:
            HAS_LARGE_RESULTS.set(record, True)
        record.error, record.blocked = None, 0.0
        outcome.succeed(app.features, job, value, None, app.connection.clock.now())
        if JOIN.get(record) != join:
            job.remember(_PASSED, join)

    def _conclude_now(self, ids: list[str]) -> None:
        wanted, began = [(id, INTERNAL) for id in ids], time.monotonic()
        for holds in self._app.connection.seize(wanted, [State.QUEUED], self._app.lease):
            internal_jobs.run(self._app, internal_jobs.jobs_of(holds, began))

    def _remove_group(self, job: ClaimedJob, join: Join, plan: Plan) -> None:
        if id(job.hold) not in plan.lost:
            joins.remove(self._app.connection, join.id)

    def _remove_results(self, job: ClaimedJob, plan: Plan) -> None:
        connection, owner = self._app.connection, job.record.id
        if id(job.hold) not in plan.lost and not large_results.is_pinned(connection, owner):
            large_results.remove(connection, owner)


FEATURE = Workflows
