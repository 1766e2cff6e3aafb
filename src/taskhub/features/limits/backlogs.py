"""Putting a bulk enqueue's backlog on its waiting list, so that no worker has to claim it first.

The jobs are stored put off for a while. The producer then does what a worker does with jobs that
find no room: it leases, lists and blocks them. If it dies first, they come due for a worker.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from taskhub.backend import Record, State, batches
from taskhub.core.app import App
from taskhub.core.claimed import ClaimedJob
from taskhub.core.rules import lifecycle
from taskhub.core.settle import settle
from taskhub.features.limits import seats, waiting_list
from taskhub.features.limits.seats import GATE, SEAT, Seat
from taskhub.features.limits.usage import Limit
from taskhub.storage.plan import Plan, carry_out, write

_TURNS = 4
"""Jobs are a backlog if they would fill their limit more than this many times over."""

_TIME_TO_LIST = 0.0002
"""Seconds that are allowed for listing each job, beyond the hub's lease."""


class Backlog(NamedTuple):
    """Jobs of one queue that are far too many for their limit."""

    name: str
    limit: Limit
    records: list[Record]


def find(app: App, records: list[Record], now: float) -> list[Backlog]:
    """The backlogs among new jobs, as far as this program has the code to tell."""
    found: dict[str, Backlog] = {}
    resolved: dict[object, dict[str, Any]] = {}
    for record in records:
        task = app.tasks.get(record.task) if record.task else app.messages.get(record.queue)
        if not task or record.due > now:
            continue
        if (kind := (task, repr(record.options))) not in resolved:
            resolved[kind] = app.policy(task.options, record.options or {}).features
        try:
            name, limit = seats.limit_of(app, task, resolved[kind], record)
        except Exception:  # a worker will say what is wrong
            continue
        if limit:
            found.setdefault(name, Backlog(name, limit, [])).records.append(record)
    return [
        backlog
        for backlog in found.values()
        if len(backlog.records) > _TURNS * backlog.limit.size
        if len({record.queue for record in backlog.records}) == 1
    ]


def put_off(app: App, backlogs: list[Backlog], now: float) -> None:
    """Rewrite the jobs, which are about to be stored, so that workers leave them alone for now."""
    until = now + app.lease + _TIME_TO_LIST * sum(len(each.records) for each in backlogs)
    for name, _, records in backlogs:
        for record in records:
            GATE.set(record, name)
            lifecycle.block(record)
            lifecycle.postpone(record, until)


def put_on_lists(app: App, backlogs: list[Backlog]) -> None:
    """List and block the stored jobs. That also wakes as many of them as there is room for."""
    connection, limits = app.connection, {name: limit for name, limit, _ in backlogs}
    in_turn = (sorted(each.records, key=lambda record: -record.priority) for each in backlogs)
    for wanted in batches([(record.id, record.queue) for own in in_turn for record in own]):
        for holds in connection.seize(wanted, (State.SCHEDULED,), app.lease):
            seated, others = [], []
            for hold in holds:
                if seats.waits(record := hold.record) and (name := GATE.get(record)) in limits:
                    seat = Seat(name, limits[name], record.blocked, in_turn=False)
                    seat.entry = waiting_list.key_of(name, record)
                    seated.append((job := ClaimedJob.of(hold), seat))
                    job.remember(SEAT, seat)
                else:  # it has come due meanwhile, and now waits for something else
                    others.append(hold)
            entries = {seat.entry: job.hold for job, seat in seated}
            add = partial(waiting_list.add, connection, entries, new=True)
            carry_out(connection, Plan(app.lease), add)
            seats.block(seated)
            settle(app, [job for job, _ in seated])
            write(connection, settles=others)
