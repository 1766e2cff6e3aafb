"""Reading and writing the usage of limits, and giving waiting jobs their turns."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial

from msgspec import msgpack

from taskhub.backend import BATCH, Change, group_by
from taskhub.core import waking
from taskhub.core.app import App
from taskhub.features.limits import waiting_list
from taskhub.features.limits.seats import GATE, SEAT, Seat
from taskhub.features.limits.usage import Limit, Usage
from taskhub.features.limits.waiting_list import Entry, Waiter
from taskhub.storage.connection import Connection
from taskhub.storage.entries import reader
from taskhub.storage.plan import Plan, carry_out

_LOOKAHEAD = 8
_HANDED_ON = "slots handed on"

_decode = reader(Usage)


def key_of(name: str) -> str:
    """The key of a limit's usage in the table."""
    return f"gate/{name}"


class Usages:
    """Several limits' usage, read at once. One that is absent is made, if its limit is given."""

    def __init__(
        self,
        connection: Connection,
        limits: Mapping[str, Limit | None],
        known: Mapping[str, bytes] | None = None,
    ) -> None:
        """Those that are `known`, by name, are not read. They must then be changed and saved."""
        self._values: dict[str, bytes | None] = {key_of(n): v for n, v in (known or {}).items()}
        self._values |= connection.get(k for k in map(key_of, limits) if k not in self._values)
        self.handed_on: dict[str, Seat] = {}
        """By a limit's name, the seat of a job to which a slot is being handed on."""
        self.now = connection.clock.now()
        self.by_name: dict[str, Usage] = {}
        for name, limit in limits.items():
            if usage := _decode(self._values[key_of(name)]):
                usage.limit = limit or usage.limit
                usage.forget(self.now)
                self.by_name[name] = usage
            elif limit:
                self.by_name[name] = Usage(limit)

    def save(self, plan: Plan) -> None:
        """Plan to store those that have changed, unless someone else has changed them."""
        for name, usage in self.by_name.items():
            key, until = key_of(name), usage.needed_until()
            if (value := None if until == 0 else msgpack.encode(usage)) != self._values[key]:
                plan.changes.append(Change(key, self._values[key], value, until))
            if seat := self.handed_on.get(name):
                seat.usage = value


def give_turns(app: App, usages: Usages, plan: Plan) -> dict[str, bool]:
    """Plan to wake as many waiting jobs as there is room for.

    Returns the limits that were left with room and with entries, which may be stale. For each it
    says whether any job was woken.
    """
    open_ = {name: u for name, u in usages.by_name.items() if u.crowded and u.room()}
    if not open_:
        return {}
    connection, closed = app.connection, app.features.closed_queues()
    # Waking the jobs of a closed queue loses their order, so it is only done for another's sake.
    open_ = {n: u for n, u in open_.items() if len(u.queues) != 1 or u.queues[0] not in closed}
    heads = {name: _next_in_turn(connection, name, u, closed) for name, u in open_.items()}
    waiting_list.wake(connection, [entry for head in heads.values() for entry in head], plan)
    missed = {}
    for name, head in heads.items():
        usage = open_[name]
        woken = [job for _, _, job in head if job and job.id in plan.wakes]
        for job in woken:
            if not _is_idle(usage, closed, job) and not _hand_on(usages, name, job.id, plan):
                usage.call([job.id], usages.now)
        if not head:
            usage.crowded, usage.timer, usage.queues = False, "", []
        if len(woken) < len(head) or len(head) == BATCH:
            missed[name], usage.upcoming = bool(woken), []
    return missed


def take_back_slots(usages: Usages, plan: Plan) -> None:
    """The jobs that an earlier try of the plan handed on are now to be woken, if they are left."""
    for name, hold in plan.notes.get(_HANDED_ON, ()):
        usage, id = usages.by_name[name], hold.record.id
        if usage.leave(id, hold.token) and id in plan.wakes:
            usage.call([id], usages.now)


def look_again(app: App, names: Collection[str]) -> tuple[dict[str, Usage], set[str]]:
    """Give turns at these limits, past stale entries, with a bounded amount of work.

    Returns their usage, and those at which there may be more to do at once.
    """
    usages, missed = _give_turns_now(app, names)
    busy = {name for name, woke in missed.items() if woke}
    cleared = {
        name
        for name in missed.keys() - busy
        if waiting_list.remove_stale(app, waiting_list.head(app.connection, name, BATCH))
    }
    if again := busy | cleared:
        more, missed = _give_turns_now(app, again)
        usages |= more
    return usages, {name for name in again if name in missed and usages[name].room()}


def disperse(app: App, name: str) -> None:
    """A job that waited here has another limit now. So, probably, do those behind it."""
    entries = waiting_list.head(app.connection, name, BATCH)
    carry_out(app.connection, Plan(app.lease), partial(waiting_list.wake, app.connection, entries))


def clear_deserted_lists(app: App, listed: list[tuple[str, bytes]]) -> None:
    """Remove the stale ones among entries at limits that are not crowded, as a crash leaves."""
    by_name = group_by(listed, lambda pair: waiting_list.limit_in(pair[0]))
    usages = Usages(app.connection, dict.fromkeys(by_name)).by_name
    deserted = by_name.keys() - {name for name, usage in usages.items() if usage.crowded}
    entries = [waiting_list.entry(key, value) for n in deserted for key, value in by_name[n]]
    waiting_list.remove_stale(app, entries)


def _hand_on(usages: Usages, name: str, id: str, plan: Plan) -> bool:
    """Give a woken job its slot now, if this process can run it at once."""
    usage, hold = usages.by_name[name], plan.wakes[id]
    if usage.limit.rate or GATE.get(hold.record) != name:
        return False
    seat = Seat(name, usage.limit, hold.record.due, True, usages.now, handed_on=True)
    if not waking.hand_on(plan, id, usages.now, {SEAT: seat}):
        return False
    usage.slots[id] = hold.token, usages.now + plan.lease
    usages.handed_on[name] = seat
    plan.notes.setdefault(_HANDED_ON, []).append((name, hold))
    return True


def _is_idle(usage: Usage, closed: Collection[str], job: Waiter) -> bool:
    """Whether no worker may come for the job, so that room kept for it would be lost to others."""
    return job.queue in closed or (job.is_new and len(usage.queues) > 1)


def _next_in_turn(
    connection: Connection, name: str, usage: Usage, closed: Collection[str]
) -> list[Entry]:
    """The entries that there is room for. A few more are kept, for the turns that follow."""
    room, known, usage.upcoming = usage.room(), usage.upcoming, []
    if closed or len(usage.queues) > 1:
        return waiting_list.head(connection, name, room, partial(_is_idle, usage, closed))
    if len(known) < room:
        found = waiting_list.head(connection, name, room + _LOOKAHEAD)
        known = [(key, value) for key, value, _ in found]
    usage.upcoming = known[room:]
    return [waiting_list.entry(key, value) for key, value in known[:room]]


def _give_turns_now(app: App, names: Collection[str]) -> tuple[dict[str, Usage], dict[str, bool]]:
    found: dict[str, Usage] = {}
    missed: dict[str, bool] = {}

    def decide(plan: Plan) -> None:
        usages = Usages(app.connection, dict.fromkeys(names))
        missed.clear()
        missed.update(give_turns(app, usages, plan))
        usages.save(plan)
        found.clear()
        found.update(usages.by_name)

    carry_out(app.connection, Plan(app.lease), decide)
    return found, missed
