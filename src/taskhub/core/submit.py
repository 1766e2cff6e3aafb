"""From steps to stored jobs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Self

from msgspec import convert

from taskhub.backend import MAX_MESSAGE, Record
from taskhub.backend.record import QUEUED, Time, new_ids
from taskhub.core import decoded
from taskhub.core.app import App
from taskhub.core.events import Draft
from taskhub.core.feature import Features, fields_of
from taskhub.core.ids import reserving
from taskhub.core.rules import lifecycle
from taskhub.core.rules.options import check_headers
from taskhub.errors import Invalid
from taskhub.storage.plan import Plan, carry_out
from taskhub.values.steps import NEEDS_STORE, Step, chains_in, check_length, weight

TICK = 1.2e-5
"""Seconds between the places of jobs whose ids do not sort in the order of their enqueue.

It is more than the coarsest unit of time in a store, and less than it takes to store a job.
"""


_BULK = 100
"""So many jobs are worth showing to the features' `on_bulk`."""


class Submission:
    """New jobs that have passed every check, so that all that can still fail is the server."""

    __slots__ = ("_app", "_bulk", "_started", "jobs", "named", "plain")

    def __init__(
        self, app: App, works: Iterable[list[Step]], ids: Sequence[str] = (), now: float = 0.0
    ) -> None:
        """With `now`, the time of the enqueue, the backend is not asked for anything."""
        self._app, features = app, app.features
        self.jobs: list[Record] = []
        self._started: dict[str, list[Record]] = {}
        """By a job's id, the other jobs that it starts at once."""
        self._bulk: list[Record] = []
        self.plain = True
        """Whether storing them is a mere `put` of `jobs`."""
        self.named: set[str] = set()
        """The ids that callers chose."""
        works = list(works)  # they may be slow to come, and a delay counts from now
        now = now or app.connection.clock.now()
        offer = partial(_offer, app) if app.enqueue_hooks else None
        for id, steps in zip(ids or new_ids(len(works)), works, strict=False):
            job, step = Record(id, "", enqueued=now), steps[0]
            self.jobs.append(job)
            if step.options and "id" in step.options and not ids:
                job.id, self.plain = step.options["id"], False
                self.named.add(job.id)
            if self.named:
                now += TICK
            if len(steps) > 1 or step.members is not None:
                check(app, steps)
                for feature in features.having("expand"):
                    if started := feature.expand(job, steps, offer, now):
                        self._started[job.id] = started
            else:
                if step.options and NEEDS_STORE in step.options:
                    app.require(step.options[NEEDS_STORE])
                    self._bulk.append(job)
                place(features, job, step, now)
                if offer:
                    offer(job)
            if job.extra and (
                features.named("on_submit", names := fields_of(job))
                or features.named("entries_of", names)
            ):
                self.plain = False
        if self._bulk:
            is_new = not (ids or self.named)  # or some may be stored already
            self._bulk = [job for job in self._bulk if is_new and not job.extra]
            self.plain &= len(self._bulk) < _BULK

    @classmethod
    def of(cls, app: App, families: Sequence[list[Record]], named: set[str]) -> Self:
        """One that another process made. A family is the jobs that a job starts, then that job."""
        self = cls(app, ())
        self.jobs, self.named = [family[-1] for family in families], named
        self._started = {family[-1].id: family[:-1] for family in families if family[:-1]}
        self.plain = not (named or any(job.extra for job in self.jobs))
        return self

    def started_by(self, job: Record) -> Sequence[Record]:
        """The other jobs that one of `jobs` starts at once."""
        return self._started.get(job.id, ())

    def store(self, owed: bool = False) -> dict[str, str]:
        """Store the jobs. Returns, for each that was a duplicate, the id of the existing one.

        `owed` jobs follow from work already accepted, so even a full server should take them.
        """
        if self.plain and not owed:
            self._app.connection.shared_puts.send(self.jobs)
            return {}
        if not self.named:
            return self._store(self.jobs, owed)
        first: dict[str, Record] = {}
        for job in self.jobs:
            first.setdefault(job.id, job)
        with reserving(self._app, [first[id] for id in self.named]) as taken:
            new = [job for job in first.values() if job.id not in taken]
            return {id: id for id in taken} | self._store(new, owed)

    def _store(self, jobs: list[Record], owed: bool) -> dict[str, str]:
        duplicates: dict[str, str] = {}
        bulk = len(self._bulk) >= _BULK

        def decide(plan: Plan) -> None:
            duplicates.clear()
            every = self._with_started(jobs)
            for feature, own in self._app.features.split("on_submit", every, fields_of):
                dropped = {r.id for id in duplicates for r in self._started.get(id, ())}
                new = [job for job in own if job.id not in duplicates and job.id not in dropped]
                feature.on_submit(new, duplicates, plan)
            for feature in self._app.features.having("on_bulk") if bulk else ():
                feature.on_bulk(self._bulk, plan)
            if not plan.decide_again:
                plan.puts += self._with_started([j for j in jobs if j.id not in duplicates])
                plan.additions += self._app.features.entries_of(plan.puts)

        carry_out(self._app.connection, Plan(self._app.lease, owed), decide).follow_up()
        return duplicates

    def _with_started(self, jobs: list[Record]) -> list[Record]:
        """Each job after those that it starts, so that none is stored without all of them."""
        if not self._started:
            return jobs
        return [record for job in jobs for record in (*self._started.get(job.id, ()), job)]


def place(features: Features, record: Record, step: Step, now: float) -> None:
    """Make a step's call the one that the record is waiting to run.

    A step that was stored may be damaged, and then any exception can come of this.
    """
    record.state, record.due = QUEUED, lifecycle.ready(now)
    record.task, record.body, record.codec = step.task, step.body, step.codec
    record.queue, record.priority = step.queue, step.priority
    if not (step.options or record.extra or step.queue in features.shared_queues):
        return
    record.options, options = None, step.options or {}
    if options:
        _apply_options(features, record, options, now)
    names = (*options, *(record.extra or ()), features.shared_queues.get(step.queue, ""))
    for feature in features.named("on_step", names):
        feature.on_step(record, options, now)


def _apply_options(features: Features, record: Record, options: dict[str, Any], now: float) -> None:
    declared = features.options
    kept = {n: value for n, value in options.items() if n in declared and declared[n].at_worker}
    record.options = kept or None
    if "at" in options:
        record.due = max(convert(options["at"], Time), record.due)
    elif options.get("delay"):
        record.due = now + convert(options["delay"], Time)
    if "headers" in options:
        record.headers = (record.headers or {}) | convert(
            options["headers"], dict[str, str]
        ) or None


def check(app: App, steps: list[Step], first: bool = True, whole: bool = False) -> None:
    """Refuse work that is too large, or that needs what the backend lacks.

    `first` says that it starts a job, and `whole`, that it is stored with all its members.
    """
    if weight(steps, whole) > MAX_MESSAGE + 2**20:
        raise Invalid(f"the workflow's steps are too large: the limit is {MAX_MESSAGE} bytes")
    only_first = [name for name, option in app.features.options.items() if option.first_call_only]
    opener = steps if first else None
    for chain in chains_in(steps):
        check_length(len(chain))
        for index, step in enumerate(chain):
            for name, value in (options := step.options or {}).items():
                if name == NEEDS_STORE:
                    app.require(value)
                elif value and name in only_first and (index or chain is not opener):
                    if name == "id":
                        raise Invalid(f"only the first call of a job takes an id, not {step.task}")
                    off = ", ".join(f"{each}=False" for each in only_first if each in options)
                    raise Invalid(
                        f"{step.task} has the option {name}, which only the first call of a job "
                        f"can have, not a member or a later step: call it here with using({off})"
                    )


def _offer(app: App, record: Record) -> None:
    headers = dict(record.headers or {})
    queue = lifecycle.shown(record.queue)
    draft = Draft(record.id, record.task, queue, record.priority, record.body, headers)
    decoded.attach(draft, app, record)
    for hook in app.enqueue_hooks:
        hook(draft)
    record.headers = check_headers("headers", headers) or None
