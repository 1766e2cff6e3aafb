"""The keys of unique jobs, under `unique/` in the table.

A key names a job, and holds for only as long as that job's record says so. So no key can be stuck:
one whose job has ended, or was never stored, is simply taken over.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from msgspec import Struct, msgpack
from msgspec.structs import replace

from taskhub.backend import ENDED, Change, Hold, Record, group_by
from taskhub.backend.record import Name, Time
from taskhub.core.fields import Field
from taskhub.core.rules.lifecycle import INTERNAL
from taskhub.storage.connection import Connection
from taskhub.storage.entries import reader
from taskhub.storage.plan import Plan, carry_out, remove_ended

PREFIX = "unique/"

KEY = Field("unique", Name, "", format_1=True)
"""The digest that is the job's key."""

WINDOW = Field("unique_for", Time, 0.0, format_1=True)
"""The seconds for which the key holds, if that is not until the job ends."""

LINGER = 60.0
"""An ended unique job stays stored this long, unseen, so that a slow racer cannot put it again."""

_FRESH = 2.0
"""A key taken within so many seconds is dated by the enqueue, so the record tells its value."""


class _Holder(Struct, array_like=True, gc=False):
    id: Name
    queue: Name
    since: Time
    window: bool
    """Whether the key holds until it expires, rather than until the job ends."""


_encode, _decode = msgpack.Encoder().encode, reader(_Holder)


def reserve(
    connection: Connection, records: Sequence[Record], plan: Plan, new: bool = False
) -> tuple[dict[str, str], list[Record]]:
    """Plan to take the keys of these jobs, which are `new` or else being retried.

    Returns the id of the job that each duplicate stands for, and any such jobs that must be put on
    behalf of a producer that has taken the key and may have died.
    """
    rivals = group_by(filter(KEY.is_on, records), _key)
    wanted = {key: same[0] for key, same in rivals.items() if key not in plan.made}
    # The first try takes every key for free, which is the usual case and needs no read.
    values = connection.get(wanted) if plan.tries else {}
    holders = {key: holder for key, value in values.items() if (holder := _decode(value))}
    found = connection.find((holder.id, holder.queue) for holder in holders.values())
    states = {id: job.state for id, job in found if job}
    now = connection.clock.now()
    winners, unstored = {key: same[0].id for key, same in rivals.items()}, []
    for key, job in wanted.items():
        holder = holders.get(key)
        state = holder and states.get(holder.id)
        if holder and state is None and now < holder.since + LINGER / 2:
            winners[key] = holder.id
            # A job that waits for others is unique only as a schedule's tick, which is repeated.
            unstored += [] if job.queue == INTERNAL else [replace(job, id=holder.id)]
        elif holder and state and (holder.window or state not in ENDED):
            winners[key] = holder.id
        else:
            window = WINDOW.get(job)
            since = job.enqueued if new and 0 <= now - job.enqueued < _FRESH else now
            value = _encode(_Holder(job.id, job.queue, since, bool(window)))
            plan.changes.append(
                Change(key, values.get(key), value, now + window if window else None)
            )
    duplicates = {
        job.id: winners[key]
        for key, same in rivals.items()
        for job in same
        if job.id != winners[key]
    }
    return duplicates, unstored


def release(connection: Connection, records: Sequence[Record], plan: Plan) -> None:
    """Plan to free the space of these jobs' keys, once the jobs are stored as ended."""
    owners = {(_key(record), record.id) for record in records}
    for key, value in connection.get({key for key, _ in owners}).items():
        if (holder := _decode(value)) and (key, holder.id) in owners:
            plan.clean_up(holder.id, key, value)


def release_succeeded(connection: Connection, holds: Sequence[Hold], plan: Plan) -> None:
    """Like `release`, but a key is read only if it turns out not to have its usual value.

    That read can come after the settle, since a succeeded job never takes its key again.
    """
    keys = [_key(hold.record) for hold in holds]
    for key, hold in zip(keys, holds, strict=True):
        job = hold.record
        plan.clean_up(job.id, key, _encode(_Holder(job.id, job.queue, job.enqueued, False)))

    def release_the_rest() -> None:
        left = [hold for key, hold in zip(keys, holds, strict=True) if key not in plan.cleaned]
        if records := [hold.record for hold in left if id(hold) not in plan.lost]:
            carry_out(connection, Plan(), partial(release, connection, records))

    plan.afterwards.append(release_the_rest)


def drop_idle(connection: Connection, entries: list[tuple[str, bytes]], before: float) -> None:
    """Free those of these keys that were taken before then, by jobs that have ended since."""
    old = [
        (key, value, holder.id, holder.queue)
        for key, value in entries
        if (holder := _decode(value)) and holder.since < before and not holder.window
    ]
    remove_ended(connection, old)


def _key(record: Record) -> str:
    return PREFIX + KEY.get(record)
