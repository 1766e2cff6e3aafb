"""Renewing leases, which also saves the logs and progress of running jobs."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from taskhub.backend import Hold, State, group_by
from taskhub.core.app import App
from taskhub.core.claimed import ClaimedJob
from taskhub.core.events import Outcome
from taskhub.core.rules import lifecycle
from taskhub.storage.location import Storage
from taskhub.storage.plan import Plan, carry_out

_CANCEL_POLL = 0.75
"""A cancel takes a job's lease away, so renewing this often is how its worker finds out."""

_SAVE_DELAY = 0.25
_YOUNG = 0.025
"""No lease is so short that it needs renewing this soon, and most jobs are over by then."""


class Renewal(Struct, gc=False):
    """A lease to renew."""

    job: ClaimedJob
    news: Hold | None = None
    """A copy of its hold to save, since the job's own changes while that is being sent."""


def due(app: App, jobs: Iterable[ClaimedJob]) -> list[Renewal]:
    """The renewals that these jobs need now. This does no I/O."""
    now, found = time.monotonic(), []
    poll = _CANCEL_POLL if app.offers() else float("inf")
    for job in jobs:
        age = now - job.renewed
        if age < _YOUNG or job.lost:
            continue
        if job.unsaved and age > _SAVE_DELAY and job.outcome is None:
            job.unsaved = False
            found.append(_saving(job))
        # A job that has run and only waits to be settled has nothing left to cancel.
        elif age > app.lease_of(job.hold.queue) / 4 or (age > poll and job.outcome is None):
            found.append(Renewal(job))
    return found


def renew(app: App, renewals: Sequence[Renewal], seconds: float | None = None) -> None:
    """Extend the leases, and mark as lost the jobs whose leases are gone."""
    for queue, own in group_by(renewals, lambda renewal: renewal.job.hold.queue).items():
        _renew(app, own, seconds or app.lease_of(queue))


def is_lapsing(app: App, job: ClaimedJob, now: float) -> bool:
    """Whether too little of a job's lease is surely left for it to start."""
    return now - job.renewed > 0.75 * app.lease_of(job.hold.queue)


def put_on_trial(app: App, job: ClaimedJob) -> None:
    """Before a suspect starts: have the backend remember that it did, should this process die."""
    if lifecycle.is_suspect(job.record):
        job.record.on_trial = job.tried_alone = True
        renew(app, [_saving(job)])


def mark_lost(storage: Storage, jobs: list[ClaimedJob]) -> dict[str, float]:
    """Note why these jobs' leases are gone. Returns when each stored one was last started."""
    wanted = [(job.record.id, job.hold.queue) for job in jobs if storage.offers()]
    found = {id: (r.state, r.started) for id, r in storage.connection.find(wanted) if r}
    for job in jobs:
        cancelled = job.record.id in found and found[job.record.id][0] is State.CANCELLED
        job.lost = Outcome.CANCELLED if cancelled else Outcome.INTERRUPTED
    return {id: started for id, (_, started) in found.items()}


def _renew(app: App, renewals: list[Renewal], lease: float) -> None:
    connection, began = app.connection, time.monotonic()
    kept: list[ClaimedJob] = []
    for save in (False, True):
        part = [each for each in renewals if (each.news is not None) == save]
        extended = connection.extend([each.news or each.job.hold for each in part], lease, save)
        kept += [each.job for each, ok in zip(part, extended, strict=True) if ok]
        mark_lost(app, [each.job for each, ok in zip(part, extended, strict=True) if not ok])

    def decide(plan: Plan) -> None:
        for feature, own in app.features.split("on_renew", kept):
            feature.on_renew(own, plan)

    carry_out(connection, Plan(lease), decide)
    for job in kept:
        job.renewed = began


def _saving(job: ClaimedJob) -> Renewal:
    return Renewal(job, replace(job.hold, record=replace(job.record)))
