"""The jobs that wait at each limit, listed under `waiting/<limit>/` by priority and age.

They are blocked in the backend, so the cost does not depend on how many there are.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec import Struct, msgpack

from taskhub.backend import BATCH, ENDED, MAX_RECORD, Change, Hold, Record, State
from taskhub.backend.record import Name
from taskhub.core import waking
from taskhub.core.app import App
from taskhub.core.rules import lifecycle
from taskhub.storage.connection import Connection, holder_of
from taskhub.storage.entries import reader
from taskhub.storage.plan import Plan, write

PREFIX = "waiting/"


class Waiter(Struct, array_like=True, gc=False):
    """A job on a list."""

    id: Name
    queue: Name
    token: str
    """That of the lease under which it is blocked."""
    is_new: bool = False
    """Whether its producer listed it, so that nothing shows that a worker serves its queue."""


class Entry(NamedTuple):
    """A place on a list."""

    key: str
    value: bytes
    job: Waiter | None
    """None if the entry is damaged."""


_decode = reader(Waiter)


def key_of(limit: str, record: Record) -> str:
    """The key of a job's place on a limit's list."""
    place = f"{10 - record.priority:02}/{lifecycle.place_of(record):017.6f}"
    return f"{PREFIX}{limit}/{place}/{record.id}"


def limit_in(key: str) -> str:
    """The limit on whose list an entry is."""
    return key.split("/")[1]


def value_of(hold: Hold, new: bool = False) -> bytes:
    """The value of the entry for a job that is about to be blocked under this lease."""
    return msgpack.encode(Waiter(hold.record.id, hold.record.queue, hold.token, new))


def entry(key: str, value: bytes) -> Entry:
    """Read an entry."""
    return Entry(key, value, _decode(value))


def add(connection: Connection, holds: dict[str, Hold], plan: Plan, new: bool = False) -> None:
    """Plan to list jobs, by their keys, in place of any entries that they had before."""
    keys = [key for key in holds if key not in plan.made]
    old = connection.get(keys) if plan.tries else {}
    plan.changes += [
        Change(key, old.get(key), value_of(holds[key], new))
        for key in keys
        # A process that has stalled must not replace the entry of the job's next holder.
        if not (key in old and _is_later(old[key], holds[key], plan.lease))
    ]


def remove(connection: Connection, ids: dict[str, str], plan: Plan) -> None:
    """Plan to remove entries, given with their jobs' ids, once those jobs are settled."""
    for key, value in connection.get(ids).items():
        if value is not None:
            plan.clean_up(ids[key], key, value)


def any_in(connection: Connection, queues: Collection[str]) -> bool:
    """Whether a job of these queues is first on some list. A backlog costs nothing here."""
    after = ""
    while first := next(connection.scan(PREFIX, 1, after), None):
        key, value = first
        if (job := _decode(value)) and job.queue in queues:
            return True
        after = f"{PREFIX}{limit_in(key)}/~"
    return False


def head(
    connection: Connection, limit: str, count: int, is_idle: Callable[[Waiter], bool] | None = None
) -> list[Entry]:
    """The first `count` on a list, with any jobs among them that may not use their room."""
    entries = []
    scan = connection.scan(f"{PREFIX}{limit}/", min(count + 100 * bool(is_idle), BATCH))
    for key, value in islice(scan, BATCH):
        entries.append(Entry(key, value, job := _decode(value)))
        count -= not (job and is_idle and is_idle(job))
        if not count:
            break
    return entries


def wake(connection: Connection, entries: Sequence[Entry], plan: Plan) -> None:
    """Plan to wake the listed jobs that are blocked, and then to remove their entries."""
    wanted = [(job.id, job.queue) for _, _, job in entries if job]
    waking.wake(connection, plan, wanted, most_bytes=MAX_RECORD)
    for key, value, job in entries:
        if job and job.id in plan.wakes:
            plan.clean_up(job.id, key, value)


def remove_stale(app: App, entries: Iterable[Entry]) -> int:
    """Remove those of the entries whose jobs have left the list, and say how many there were.

    A job that is not blocked may yet need its entry: it may be about to be blocked, or be in the
    hands of a process that dies before it has woken it.
    """
    connection, entries = app.connection, list(entries)
    found = dict(connection.find((job.id, job.queue) for _, _, job in entries if job))
    now = connection.clock.now()
    kept = {
        key: record
        for key, _, job in entries
        if job and (record := found[job.id]) and _may_wait(job, record, now)
    }
    # A lease that seems to have expired can still be renewed or settled by a write that is under
    # way. Only a new lease shows that the old one is over.
    lapsed = [(r.id, r.queue) for r in kept.values() if lifecycle.state_of(r, now) is State.QUEUED]
    for holds in connection.seize(lapsed, [State.QUEUED], app.lease):
        write(connection, settles=holds)
        seized = {hold.record.id for hold in holds}
        kept = {key: record for key, record in kept.items() if record.id not in seized}
    stale = [Change(key, value, None) for key, value, _ in entries if key not in kept]
    write(connection, additions=stale)
    return len(stale)


def _may_wait(job: Waiter, record: Record, now: float) -> bool:
    """False if the job has ended, is in another queue, or has since been woken or claimed anew."""
    if record.state in ENDED or record.queue != job.queue:
        return False
    if lifecycle.state_of(record, now) is State.QUEUED:
        return bool(record.lapses)
    return record.holder in ("", job.token) or bool(record.blocked)


def _is_later(value: bytes | None, hold: Hold, lease: float) -> bool:
    """Whether an entry is from a lease that began after this one, beyond any error of clocks."""
    job = _decode(value)
    return job is not None and holder_of(job.token)[1] > holder_of(hold.token)[1] + lease / 2
