"""The jobs of the internal queue: the features' timers, and jobs that wait for other jobs."""

from __future__ import annotations

import time
from collections.abc import Sequence

from taskhub.backend import Hold
from taskhub.core.app import App
from taskhub.core.claim import DAMAGE, Batch, is_damaged
from taskhub.core.claimed import ClaimedJob
from taskhub.core.renewer import renewing
from taskhub.core.rules import lifecycle
from taskhub.core.rules.lifecycle import INTERNAL
from taskhub.core.settle import Announce, settle

_BATCH = 100


def claim(app: App) -> Batch:
    """Lease a batch of those that are due, for `run`."""
    connection, began = app.connection, time.monotonic()
    found = connection.backend.claim(INTERNAL, _BATCH, connection.token(), app.lease)
    return Batch(INTERNAL, jobs_of(found.holds, began), [], found.next_due)


def jobs_of(holds: Sequence[Hold], leased: float) -> list[ClaimedJob]:
    """The internal jobs under these holds, which were taken at that time."""
    return [ClaimedJob.of(hold, leased) for hold in holds]


def run(app: App, jobs: Sequence[ClaimedJob], announce: Announce | None = None) -> None:
    """Have each job's feature do its work, and settle them all."""
    if not jobs:
        return
    now, sound = app.connection.clock.now(), []
    for job in jobs:
        if is_damaged(app, job):
            job.refuse(DAMAGE, now)
        elif app.features.named("on_due", (job.record.task,)):
            sound.append(job)
        else:
            lifecycle.await_task(job.record, now)
    with renewing(app, lambda: jobs):
        for feature, own in app.features.split("on_due", sound, lambda job: (job.record.task,)):
            feature.on_due(own)
        settle(app, jobs, announce)


def subject_of(timer: ClaimedJob) -> str:
    """The name in a timer's body, which says what it is for. It is empty if the body is damaged."""
    name = timer.record.body.decode(errors="replace")
    return name if name.isprintable() and len(name.encode()) <= 256 else ""
