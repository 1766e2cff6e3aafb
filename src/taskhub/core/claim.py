"""Claiming jobs, and sorting those that may start from those that may not."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from copy import copy
from functools import partial
from typing import Any

from msgspec import Struct

from taskhub.backend import Claim
from taskhub.backend.record import DAMAGED, FAILED, QUEUED
from taskhub.core import crashes
from taskhub.core.app import App
from taskhub.core.claimed import ClaimedJob
from taskhub.core.definitions import Definition, Messages
from taskhub.core.events import Outcome
from taskhub.core.feature import CLOSED_QUEUES_AGE
from taskhub.core.rules import lifecycle
from taskhub.core.rules.policy import Policy
from taskhub.errors import Failure, Unavailable
from taskhub.storage.plan import Plan, carry_out

_MOST_POLICIES = 5000

DAMAGE = Failure("Undecodable", "the stored record is damaged")


class Batch(Struct):
    """What one claim found."""

    queue: str
    ready: list[ClaimedJob]
    aside: list[ClaimedJob]
    """Those that are not to start, already rewritten for the caller to settle."""
    next_due: float | None = None
    error: Unavailable | None = None
    """An outage that came after the claim."""
    look_within: float = math.inf
    """Seconds after which to claim again in any case, since nothing signals that a queue opens."""

    def raise_error(self) -> None:
        """Call this once `aside` is settled, or on its way to be."""
        if self.error:
            raise self.error

    @property
    def is_empty(self) -> bool:
        """Whether the queue had no ready job."""
        return not (self.ready or self.aside)


class Claimer:
    """Claims jobs for a worker, a test or a caller of `Queue.claim`."""

    def __init__(
        self, app: App, defaults: Mapping[str, Any] | None = None, by_hand: Messages | None = None
    ) -> None:
        """`defaults` are a worker's own. Jobs with no code here are taken as `by_hand`."""
        self._app, self._defaults, self._by_hand = app, defaults or {}, by_hand
        self._policies: dict[Definition | None, Policy] = {}
        self._of_calls: dict[tuple[Definition, str], Policy] = {}

    def claim(self, queue: str, limit: int, owner: str | None = None) -> Batch:
        """Lease up to `limit` jobs, without waiting for any."""
        app, connection = self._app, self._app.connection
        if queue in app.features.closed_queues():
            return Batch(queue, [], [], look_within=CLOSED_QUEUES_AGE)
        lease, began = app.lease_of(queue), time.monotonic()
        claim = connection.backend.claim(queue, limit, connection.token(owner), lease)
        return self.sort(queue, claim, limit, began)

    def sort(
        self,
        queue: str,
        claim: Claim,
        limit: int,
        began: float,
        notes: Mapping[str, dict[str, Any] | None] | None = None,
    ) -> Batch:
        """Find which of the jobs that were leased at that time may start. `notes` go by id."""
        app, lease = self._app, self._app.lease_of(queue)
        jobs, unusual = [], []
        for hold in claim.holds:
            record = hold.record
            record.state = QUEUED
            task = app.definition_of(record) or self._by_hand
            policy = self._policies.get(task) or self._policy(task)
            jobs.append(job := ClaimedJob(hold, record, policy, task, began))
            troubled = record.lapses or record.strikes or not task
            if troubled or record.extra or record.options or policy.features:
                unusual.append(job)
        for job in jobs if app.event_hooks else ():
            job.as_claimed = copy(job.record)
        if not unusual:
            return Batch(queue, jobs, [], claim.next_due)
        if notes:
            for job in unusual:
                job.notes = notes[job.record.id]
        try:
            self._examine(unusual, lease)
            self._admit([job for job in unusual if job.may_start], limit, len(jobs), lease)
        except Unavailable as error:
            for job in unusual:
                job.unsure = True
            return Batch(queue, [], jobs, error=error)
        ready = [job for job in jobs if job.may_start]
        return Batch(queue, ready, [job for job in unusual if not job.may_start])

    def _policy(self, task: Definition | None) -> Policy:
        policy = self._app.policy(self._defaults, task.options if task else {})
        self._policies[task] = policy
        return policy

    def _policy_of_call(self, task: Definition, options: dict[str, Any]) -> Policy:
        if (policy := self._of_calls.get(key := (task, repr(options)))) is None:
            policy = self._app.policy(self._defaults, task.options, options)
            if len(self._of_calls) >= _MOST_POLICIES:
                self._of_calls.clear()
            if len(key[1]) < 1000:
                self._of_calls[key] = policy
        return policy

    def _examine(self, jobs: list[ClaimedJob], lease: float) -> None:
        """Rewrite those of the jobs that are not to start, and clear their `may_start`."""
        app, connection = self._app, self._app.connection
        now = connection.clock.estimate()
        crashes.count_lapses(app, [job for job in jobs if job.record.lapses or job.record.strikes])
        for job in jobs:
            self._resolve(job, now)

        def decide(plan: Plan) -> None:
            for feature, own in app.features.split("on_claim", jobs):
                feature.on_claim(own, plan)
                if plan.decide_again:
                    return

        carry_out(connection, Plan(lease), decide).follow_up()

    def _admit(self, jobs: list[ClaimedJob], wanted: int, claimed: int, lease: float) -> None:
        for feature, own in self._app.features.split("on_admit", jobs):
            decide = partial(feature.on_admit, own, wanted, claimed)
            carry_out(self._app.connection, Plan(lease), decide).follow_up()

    def _resolve(self, job: ClaimedJob, now: float) -> None:
        """Find the job's options and features, or else why it cannot be run here."""
        record, task = job.record, job.definition
        if record.state is FAILED:
            job.may_start = False
        elif is_damaged(self._app, job):
            job.refuse(DAMAGE, now)
        elif task is None:
            job.may_start = False
            lifecycle.await_task(record, now)
            job.mark(Outcome.FAILED if record.ended else None)
        elif record.options:
            try:
                job.policy = self._policy_of_call(task, record.options)
            except Exception as error:
                job.refuse(Failure("Undecodable", str(error)), now)
        job.uses = tuple(record.extra or ())
        if job.policy.features:
            job.uses += tuple(job.policy.features)


def is_damaged(app: App, job: ClaimedJob) -> bool:
    """Whether its record, or one of the features' fields in it, could not be read."""
    fields = app.features.fields
    for name, raw in job.record.extra.items() if job.record.extra else ():
        if name in fields and not fields[name].can_read(raw):
            return True
    return job.record.codec == DAMAGED
