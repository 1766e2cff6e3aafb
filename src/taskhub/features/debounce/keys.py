"""The keys of debounced jobs, under `debounce/` in the table. Each names its newest job."""

from __future__ import annotations

import time
from collections.abc import Sequence

from msgspec import Struct, msgpack
from msgspec.structs import replace

from taskhub.backend import ENDED, Change, Hold, Record, State, group_by
from taskhub.backend.record import Name, Time
from taskhub.core.app import App
from taskhub.core.fields import Field
from taskhub.core.rules.units import DAY
from taskhub.storage.connection import Connection, holder_of
from taskhub.storage.entries import reader
from taskhub.storage.plan import Plan, remove_ended, write
from taskhub.storage.reading import lease_all

PREFIX = "debounce/"

_REWRITER = "~debounce"
"""The owner of the lease under which a producer rewrites a job."""

_REWRITE_LEASE = 5.0
_STORING = 1.0
"""How long a producer waits for another to store the job that has just taken the key."""
_GLANCE = 0.05
"""A worker that has held a job for less than this may be about to put it off."""
_SKEW = 0.1
"""Two producers' readings of the server's clock differ by less than this."""


class Call(Struct, frozen=True, array_like=True, omit_defaults=True):
    """A debounced job's key and terms."""

    key: Name
    quiet: Time
    most: Time | None
    last: Time
    """When the last of the enqueues that it stands for was made. The record has the first."""
    after: list[tuple[Name, Name]] = []
    """The ids and queues of older jobs of the key that may not have ended."""
    started: bool = False


CALL = Field[Call | None]("debounce", Call, None)


class _Holder(Struct, array_like=True):
    id: Name
    queue: Name
    since: Time
    after: list[tuple[Name, Name]] = []


_decode = reader(_Holder)


def merge(app: App, records: Sequence[Record], plan: Plan) -> dict[str, str]:
    """Rewrite the waiting job of each key, or else plan to give the key to a new job.

    Returns, for each of these jobs that is not to be stored, the id of the one that it became.
    """
    calls = [(record, call) for record in records if (call := CALL.get(record))]
    by_key = group_by(calls, lambda pair: _key(pair[1]))
    merged: dict[str, str] = plan.notes.setdefault("debounced", {})
    undecided = {k: own[-1] for k, own in by_key.items() if k not in plan.made and k not in merged}
    while undecided:
        busy = _decide(app, undecided, merged, plan)
        undecided = {key: undecided[key] for key in busy if key not in merged}
        time.sleep(0.002 * bool(undecided))
    winners = {key: merged.get(key, own[-1][0].id) for key, own in by_key.items()}
    return {
        r.id: winners[key] for key, own in by_key.items() for r, _ in own if r.id != winners[key]
    }


def release(connection: Connection, records: Sequence[Record], plan: Plan) -> None:
    """Plan to free these jobs' keys, once the jobs are stored as ended."""
    calls = {(_key(call), r.id): call for r in records if (call := CALL.get(r))}
    for key, value in connection.get({key for key, _ in calls}).items():
        if (holder := _decode(value)) and (call := calls.get((key, holder.id))):
            # One that never started may leave an older job running, which the next must wait for.
            kept = value if call.after else None
            until = connection.clock.estimate() + DAY if kept else None
            plan.cleanups[key] = holder.id, Change(key, value, kept, until)


def take_again(connection: Connection, records: Sequence[Record], plan: Plan) -> set[str]:
    """Plan to give failed jobs their keys back. Returns the ids of those whose keys are taken."""
    by_key = group_by(((r, c) for r in records if (c := CALL.get(r))), lambda pair: _key(pair[1]))
    refused = {record.id for own in by_key.values() for record, _ in own[:-1]}
    for key, value in connection.get(key for key in by_key if key not in plan.made).items():
        record, holder = by_key[key][-1][0], _decode(value)
        others = [(holder.id, holder.queue), *holder.after] if holder else []
        if any(r and id != record.id and r.state not in ENDED for id, r in connection.find(others)):
            refused.add(record.id)
        else:
            taken = _Holder(record.id, record.queue, connection.clock.now())
            plan.changes.append(Change(key, value, msgpack.encode(taken)))
    return refused


def drop_idle(connection: Connection, entries: list[tuple[str, bytes]]) -> None:
    """Free those of these keys that are a day old and whose jobs have ended, as a crash leaves."""
    before = connection.clock.now() - DAY
    old = [
        (key, value, holder.id, holder.queue)
        for key, value in entries
        if (holder := _decode(value)) and holder.since < before
    ]
    remove_ended(connection, old)


def _decide(
    app: App,
    wanted: dict[str, tuple[Record, Call]],
    merged: dict[str, str],
    plan: Plan,
) -> list[str]:
    """One try. Returns the keys that have not gone to a new job."""
    connection = app.connection
    values = connection.get(wanted)
    holders = {key: holder for key, value in values.items() if (holder := _decode(value))}
    named = {pair for h in holders.values() for pair in ((h.id, h.queue), *h.after)}
    found, now = dict(connection.find(named)), connection.clock.now()
    busy, rewritable = [], {}
    for key, (record, call) in wanted.items():
        holder, after = holders.get(key), []
        if holder:
            job = found[holder.id]
            waits = job and job.state is State.QUEUED and not _has_started(job)
            its = CALL.get(job) if job and waits else None
            if job and (job.id == record.id or (its and its.last > call.last + _SKEW)):
                merged[key] = job.id  # this call has come twice, or after a newer one
                continue
            if job and waits:
                rewritable[job.id] = key, job.queue
            if holder.id in rewritable or _is_passing(holder, job, now):
                busy.append(key)
                continue
            after = [(id, q) for id, q in holder.after if (r := found[id]) and r.state not in ENDED]
            if holder.id != record.id and (job is None or job.state not in ENDED):
                after.append((holder.id, holder.queue))
        CALL.set(record, replace(call, after=after))
        value = msgpack.encode(_Holder(record.id, record.queue, now, after))
        plan.changes.append(Change(key, values[key], value))
    for queue, ids in group_by(rewritable, lambda id: rewritable[id][1]).items():

        def seize(some: Sequence[str], queue: str = queue) -> list[Hold]:
            states, token = (State.SCHEDULED, State.QUEUED), connection.token(_REWRITER)
            return connection.store.seize(queue, some, states, token, _REWRITE_LEASE)

        for holds in lease_all(seize, ids):
            done = [h for h in holds if _rewrite(h, *wanted[rewritable[h.record.id][0]])]
            entries = app.features.entries_of(hold.record for hold in done)
            lost = write(connection, additions=entries, settles=holds).lost
            merged |= {rewritable[h.record.id][0]: h.record.id for h in done if id(h) not in lost}
    return busy


def _rewrite(hold: Hold, new: Record, call: Call) -> bool:
    """Make a held job the new call, unless it has started since it was last seen."""
    if _has_started(hold.record) or not (old := CALL.get(hold.record)):
        return False
    # Its id and the time of its enqueue are what its signals are stored under.
    record = hold.record = replace(new, id=hold.record.id, enqueued=hold.record.enqueued)
    CALL.set(record, replace(call, after=old.after))
    if call.most:
        record.due = min(record.due, record.enqueued + call.most)
    return True


def _has_started(record: Record) -> bool:
    """Whether it may have done part of its work, which new arguments must not inherit."""
    call = CALL.get(record)
    return not call or call.started or bool(record.started or record.lapses or record.strikes)


def _is_passing(holder: _Holder, job: Record | None, now: float) -> bool:
    """Whether the key's job is in someone's hands for only a moment."""
    if job is None:
        return now < holder.since + _STORING
    if job.state is not State.RUNNING:
        return False
    owner, since = holder_of(job.holder)
    return owner == _REWRITER or (bool(holder.after) and now < since + _GLANCE)


def _key(call: Call) -> str:
    return PREFIX + call.key
