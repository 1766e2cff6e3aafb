"""Listing jobs, and retrying or purging them in bulk, a bounded page at a time."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator, Sequence

from taskhub.backend import BATCH, Hold, Record, State, batches
from taskhub.core import failures
from taskhub.core.app import App
from taskhub.core.claimed import ClaimedJob
from taskhub.core.events import Outcome
from taskhub.core.feature import fields_of
from taskhub.core.renewer import renewing
from taskhub.core.rules import lifecycle
from taskhub.core.settle import settle
from taskhub.storage.location import Storage
from taskhub.storage.plan import Plan, carry_out


def pages(
    storage: Storage, queue: str, state: State, size: int
) -> Generator[list[Record], None, None]:
    """Yield a queue's jobs in a state. Close the generator if you stop before its end."""
    if state is not State.FAILED:
        storage.require(f"listing {state} jobs")
    return storage.connection.backend.browse(queue, state, size)


def retry(app: App, queue: str, ids: Sequence[str]) -> int:
    """Queue those of these jobs that have failed, and say how many."""
    return sum(_retry(app, holds) for holds in app.connection.take(queue, ids, app.lease))


def purge(app: App, queue: str, state: State, records: list[Record]) -> int:
    """Delete those of these listed jobs that are still in the state, and say how many."""
    connection, ids = app.connection, [record.id for record in records]
    if state in (State.SUCCEEDED, State.CANCELLED):
        return forget(app, queue, records)
    if state is State.FAILED:
        pages = connection.take(queue, ids, app.lease)
    else:
        pages = connection.seize([(id, queue) for id in ids], [state], app.lease)
    return sum(_discard(app, holds, state) for holds in pages)


def forget(app: App, queue: str, records: list[Record]) -> int:
    """Delete these succeeded or cancelled jobs with all that is kept for them, and say how many."""
    store = app.connection.store
    count = sum(store.forget(queue, [record.id for record in some]) for some in batches(records))
    for feature in app.features.having("on_forget"):
        feature.on_forget(records)
    return count


def purge_ready(app: App, queue: str) -> Iterator[int]:
    """Purge by claiming, which any broker can do. Yields the size of each batch."""
    connection = app.connection
    counts = connection.backend.counts().get(queue)
    left = counts.queued if counts else 0
    while left > 0:
        claim = connection.backend.claim(queue, min(left, BATCH), connection.token(), app.lease)
        left -= len(claim.holds) or left
        yield _discard(app, claim.holds, State.QUEUED)


def revive(app: App, records: list[Record], holds: Sequence[Hold] = ()) -> set[str]:
    """Give ended jobs all their attempts again. Returns the ids of those that a feature refuses.

    The features do nothing for a job whose hold, if it is among `holds`, has been lost.
    """
    refused: set[str] = set()

    def decide(plan: Plan) -> None:
        refused.clear()
        plan.leases = [hold for hold in holds if id(hold) not in plan.lost]
        lost = {hold.record.id for hold in holds if id(hold) in plan.lost}
        held = [record for record in records if record.id not in lost]
        for feature, own in app.features.split("on_retry", held, fields_of):
            feature.on_retry([record for record in own if record.id not in refused], refused, plan)

    carry_out(app.connection, Plan(app.lease), decide).follow_up()
    now = app.connection.clock.now()
    for record in records:
        if record.id not in refused:
            lifecycle.revive(record, now)
    return refused


def _retry(app: App, holds: list[Hold]) -> int:
    for hold in holds:
        hold.record.state = State.FAILED
    held = [ClaimedJob.of(hold, time.monotonic()) for hold in holds if hold.record.extra]
    with renewing(app, lambda: held):  # a feature may have many other jobs to retry first
        refused = revive(app, [hold.record for hold in holds], [job.hold for job in held])

    def decide(plan: Plan) -> None:
        plan.settles = holds
        failures.add(app.connection, plan)

    lost = carry_out(app.connection, Plan(), decide).lost
    if app.offers():  # a store's job is not failed any more, however its lease was lost
        lost.clear()
    return sum(hold.record.id not in refused and id(hold) not in lost for hold in holds)


def _discard(app: App, holds: list[Hold], state: State) -> int:
    jobs, now = [ClaimedJob.of(hold) for hold in holds], app.connection.clock.now()
    for job in jobs:
        if state is not State.FAILED:  # a failed job's end has been announced already
            job.mark(Outcome.CANCELLED)
        lifecycle.purge(job.record, now)
    return sum(settle(app, jobs))
