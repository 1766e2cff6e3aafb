"""Looking after a job that has entries: waking it, cancelling its children, and freeing them all.

Whoever changes something looks at the job at once. They also put a timer beforehand, which looks a
lease later, in case they die first. A job that has entries always has a timer or, once it has been
stored with `CALL`, gets one when it ends. So a job that only sleeps costs nothing.
"""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import msgpack

from taskhub.backend import ENDED, Record, State, new_id
from taskhub.core import waking
from taskhub.core.app import App
from taskhub.core.cancel import cancel
from taskhub.core.rules import lifecycle
from taskhub.core.rules.units import DAY
from taskhub.features.durable.layout import CALL, WAIT, Owner, read_entry
from taskhub.storage.connection import Connection
from taskhub.storage.plan import Plan, carry_out, remove_all

TIMER = "~durable"
_PRIORITY = -2
"""There can be thousands of timers, and none is urgent."""


def timer(owner: Owner, due: float, id: str = "") -> Record:
    """An internal job that has `look` called for the owner."""
    body = msgpack.encode(owner)
    return Record(id or new_id(), lifecycle.INTERNAL, _PRIORITY, due, task=TIMER, body=body)


def look(app: App, owners: Iterable[Owner]) -> dict[str, float]:
    """Do what these jobs need now. Returns, by scope, when to look again at those that need it."""
    connection, by_scope = app.connection, {owner.scope: owner for owner in owners}
    found = dict(connection.find({(owner.id, owner.queue) for owner in by_scope.values()}))
    now, again, blocked = connection.clock.now(), {}, {}
    for scope, owner in by_scope.items():
        record = found[owner.id]
        if not (record and Owner.of(record).scope == scope and lifecycle.state_of(record, now)):
            free(app, owner)
        elif lifecycle.is_over(record):
            if record.state is State.CANCELLED:
                _cancel_children(app, owner)
            again[scope] = record.ended + record.keep
        elif (since := _may_block_since(record, now)) is not None:
            again[scope] = now + min(max((now - since) / 2, app.lease), DAY)
        elif record.state is State.QUEUED and record.blocked and (wait := WAIT.get(record)):
            blocked[scope] = record, wait.keys
    arrived = connection.get({key for _, keys in blocked.values() for key in keys})
    ready = {s: r for s, (r, keys) in blocked.items() if any(arrived[key] for key in keys)}
    if wanted := [(record.id, record.queue) for record in ready.values()]:
        carry_out(connection, Plan(app.lease), lambda plan: waking.wake(connection, plan, wanted))
    # Someone else may have been waking them, and may die before that is done.
    return again | dict.fromkeys(ready, now + app.lease)


def free(app: App, owner: Owner) -> None:
    """Remove the entries of a job whose record is gone."""
    _cancel_children(app, owner)
    remove_all(app.connection, owner.key())


def _may_block_since(record: Record, now: float) -> float | None:
    """Since when a job has been on its way to a wait that cannot be seen yet, if it may be."""
    if record.state is State.RUNNING:
        return now
    if not CALL.is_on(record):
        return record.enqueued
    # It is ready if its lease has just expired, while the settle that blocks it is under way.
    return record.due if lifecycle.state_of(record, now) is State.QUEUED else None


def _cancel_children(app: App, owner: Owner) -> None:
    """The innermost go first, so that deep nesting needs no deep stack."""
    owners, generations = [owner], []
    for each in owners:
        live = [child for child in _children(app.connection, each) if child.state not in ENDED]
        owners += [Owner.of(child) for child in live if CALL.is_on(child)]
        generations.append([child.id for child in live])
    for ids in reversed(generations):
        cancel(app, ids)


def _children(connection: Connection, owner: Owner) -> Iterable[Record]:
    entries = (read_entry(data) for _, data in connection.scan(owner.key("step/")))
    ids = [entry.child for entry in entries if entry and entry.child and not entry.done]
    return filter(None, connection.lookup(ids))
