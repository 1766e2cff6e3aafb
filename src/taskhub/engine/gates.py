"""Holding jobs to `concurrency` and `rate`, across all workers.

A job that its limit has no room for is parked in the backend, and listed under `waiting/<gate>/`
by priority and age. Whoever frees room calls the first on the list; so does one timer for each
crowded gate, for room that time alone frees. The cost does not depend on how many are waiting.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice

from msgspec import msgpack

from taskhub.backend import BATCH, Change, Hold, Record, State, group_by, new_id
from taskhub.backend.record import Name
from taskhub.engine import pausing
from taskhub.engine.connection import Connection
from taskhub.engine.entries import named_by, reader
from taskhub.engine.run import Run
from taskhub.rules import lifecycle, steps
from taskhub.rules.limits import Gate, Limit

TIMER = "~gate"

_Entries = list[tuple[str, bytes]]
_decode = reader(Gate)
_listed = reader(tuple[Name, Name, str])
"""An entry of the waiting list: the job's id, its queue, and the token that it is parked under."""


def admit(connection: Connection, runs: Sequence[Run], lease: float) -> None:
    """Mark the runs that may start as admitted, and park the rest."""

    def decide(gate: Gate, own: list[Run], now: float) -> None:
        admitted = gate.admit([run.record.id for run in own], own[0].hold.token, lease, now)
        for run in own:
            run.admitted = now if run.record.id in admitted else 0.0

    _edit(connection, runs, decide)
    for run in runs:
        if not run.admitted:
            lifecycle.park(run.record, run.gate)


def renew(connection: Connection, runs: Sequence[Run], lease: float) -> None:
    def prolong(gate: Gate, own: list[Run], now: float) -> None:
        for run in own:
            gate.renew(run.record.id, run.hold.token, now + lease)

    _edit(connection, runs, prolong)


def enlist(connection: Connection, runs: Sequence[Run]) -> None:
    """List jobs that are about to be settled as parked, and see that their gates have timers."""
    entries = {
        f"waiting/{run.gate}/{10 - record.priority:02}/{record.parked:017.6f}/{record.id}": (
            msgpack.encode((record.id, record.queue, run.hold.token))
        )
        for run in runs
        for record in [run.record]
    }
    made = connection.swap([Change(key, None, value) for key, value in entries.items()])
    listed_before = [key for key, ok in zip(entries, made, strict=True) if not ok]
    connection.update(listed_before, lambda key, _: (entries[key], None))

    def crowd(gate: Gate, own: list[Run], now: float) -> None:
        gate.crowded, gate.timer, gate.version = True, gate.timer or new_id(), gate.version + 1

    gates, now = _edit(connection, runs, crowd), connection.clock.now()
    connection.put(
        [
            Record(g.timer, steps.CHORES, due=g.next_look(now), task=TIMER, body=name.encode())
            for name, g in gates.items()
        ],
        owed=True,
    )


def leave(connection: Connection, runs: Sequence[Run], lease: float) -> None:
    """These jobs have been settled, admitted or not. Pass on whatever room there is."""
    # After a lost reply this is called again, and a start must not be given back twice.
    unstarted = {run.record.id for run in runs if run.outcome is None and not run.refunded}
    for run in runs:
        run.refunded = True

    def free(gate: Gate, own: list[Run], now: float) -> None:
        for run in own:
            gate.leave(run.record.id, run.hold.token)
            if run.admitted and run.record.id in unstarted:
                gate.refund(run.admitted, now)

    for name, gate in _edit(connection, runs, free).items():
        _call(connection, name, gate, lease)


def ring(connection: Connection, timer: Hold, lease: float) -> None:
    """Do a timer's work, and rewrite it for its next turn or its end."""
    name = named_by(timer.record)
    gate = _rewrite(connection, {name: None}, lambda *_: None).get(name)
    if gate:
        gate = _call(connection, name, gate, lease)
    now = connection.clock.now()
    if gate and gate.timer == timer.record.id:
        lifecycle.postpone(timer.record, gate.next_look(now))
    else:
        lifecycle.purge(timer.record, now)


def any_waiting(connection: Connection, queues: Collection[str]) -> bool:
    """Judged by the first in line at each gate, so that a backlog costs nothing."""
    after = ""
    while connection.has_store and (entry := next(connection.scan("waiting/", 1, after), None)):
        if (listed := _listed(entry[1])) and listed[1] in queues:
            return True
        after = f"waiting/{entry[0].split('/')[1]}/~"
    return False


def disperse(connection: Connection, name: str, lease: float) -> None:
    """A job that waited here has another limit now. So, probably, do those behind it."""
    entries = _first(connection, name, BATCH, frozenset())
    _wake(connection, entries, _seize(connection, entries, lease))


def _call(connection: Connection, name: str, gate: Gate, lease: float) -> Gate:
    """Make waiting jobs ready again, for as many as there is room."""
    while gate.crowded and (room := min(gate.room(), BATCH)):
        paused = pausing.paused(connection)
        entries = _first(connection, name, room, paused)
        holds = _seize(connection, entries, lease)
        called = [h.record.id for h in holds if h.record.parked and h.queue not in paused]
        gate = _reserve(connection, name, gate, called, emptied=not entries)
        # Whoever is listing or parking a job calls again afterwards.
        if not (_wake(connection, entries, holds) and entries):
            break
    return gate


def _first(connection: Connection, name: str, count: int, paused: frozenset[str]) -> _Entries:
    """The head of a waiting list. Jobs of paused queues leave it too, but take no room."""
    entries = []
    for entry in islice(connection.scan(f"waiting/{name}/", count + 100 * bool(paused)), BATCH):
        entries.append(entry)
        count -= not ((listed := _listed(entry[1])) and listed[1] in paused)
        if not count:
            break
    return entries


def _seize(connection: Connection, entries: _Entries, lease: float) -> list[Hold]:
    return connection.seize_each([job[:2] for job in _jobs(entries)], [State.SCHEDULED], lease)


def _wake(connection: Connection, entries: _Entries, holds: list[Hold]) -> bool:
    """Make the jobs ready, and say whether all the entries could then be struck off."""
    for hold in holds:
        lifecycle.unpark(hold.record)
    woken = {h.record.id for h, ok in zip(holds, connection.settle(holds), strict=True) if ok}
    coming = _still_coming(connection, _jobs(entries), woken)
    done = [entry for entry in entries if entry[0].split("/", 4)[-1] not in coming]
    connection.swap([Change(key, value, None) for key, value in done])
    return not coming


def _jobs(entries: _Entries) -> list[tuple[str, str, str]]:
    return [job for _, value in entries if (job := _listed(value))]


def _reserve(connection: Connection, name: str, seen: Gate, ids: list[str], emptied: bool) -> Gate:
    def reserve(_: str, gate: Gate, now: float) -> None:
        gate.call(ids, now)
        if emptied and (gate.timer, gate.version) == (seen.timer, seen.version):
            gate.crowded, gate.timer = False, ""

    return _rewrite(connection, {name: seen.limit}, reserve)[name]


def _still_coming(
    connection: Connection, listed: list[tuple[str, str, str]], woken: set[str]
) -> set[str]:
    """Which of the jobs that were not woken may yet need their entries. The rest have left.

    One may be about to be parked, or be in the hands of a caller that dies before it wakes it.
    """
    missed = [entry for entry in listed if entry[0] not in woken]
    records = connection.find((id, queue) for id, queue, _ in missed)
    now = connection.clock.now()
    return {
        id
        for id, _, token in missed
        if (record := records[id])
        and (
            record.holder == token
            or (record.holder and record.parked)
            or lifecycle.state_of(record, now) is State.SCHEDULED
        )
    }


def _edit(
    connection: Connection, runs: Iterable[Run], edit: Callable[[Gate, list[Run], float], None]
) -> dict[str, Gate]:
    by_gate = group_by(runs, lambda run: run.gate)
    limits = {name: own[0].limit for name, own in by_gate.items()}
    return _rewrite(connection, limits, lambda name, gate, now: edit(gate, by_gate[name], now))


def _rewrite(
    connection: Connection,
    limits: dict[str, Limit | None],
    edit: Callable[[str, Gate, float], None],
) -> dict[str, Gate]:
    """Edit gates atomically. One that is absent is made afresh, if its limit is given."""
    gates = {}

    def rewrite(key: str, value: bytes | None) -> tuple[bytes | None, float | None]:
        name, now = key.removeprefix("gate/"), connection.clock.now()
        limit = limits[name]
        gate = _decode(value) or (Gate(limit) if limit else None)
        if gate is None:
            return None, None
        gate.limit = limit or gate.limit
        gate.forget(now)
        edit(name, gate, now)
        gates[name], until = gate, gate.needed_until()
        return None if until == 0 else msgpack.encode(gate), until

    connection.update([f"gate/{name}" for name in limits], rewrite)
    return gates
