"""Plans: what the core and the features decide to write, and the one function that writes it.

Across keys, order stands in for a transaction. Effects come first and can be repeated, and a job
is settled last, so that after a crash it comes back and has its effects again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, compress, takewhile
from typing import Any

from msgspec import Struct

from taskhub.backend import (
    BATCH,
    ENDED,
    MAX_RECORD,
    Broker,
    Change,
    Extend,
    Hold,
    Put,
    Record,
    Settle,
    Swap,
    Write,
    batches,
    one_page,
)
from taskhub.errors import Unavailable
from taskhub.storage.connection import Connection, size_of


class Plan:
    """Writes, which are made in the order of the attributes below.

    If a lease is gone, a change loses a race or a wake fails, nothing after it is written, and the
    plan is decided again. What is known by then is in `made` and `lost`.
    """

    def __init__(self, lease: float = 0.0, owed: bool = True) -> None:
        self.lease = lease
        """The length of the leases that the plan renews or takes."""
        self.owed = owed
        """Whether its puts follow from accepted work, so that even a full server takes them."""
        self.only_check = False
        """Whether its `leases` need not be renewed, because their holders do that anyway."""
        self.tries = 0
        """How often it has been decided before."""
        self.made: set[str] = set()
        """The keys that have been written so far."""
        self.cleaned: set[str] = set()
        """Those of them that were written by `cleanups`."""
        self.notes: dict[str, Any] = {}
        """Where features keep things from one try to the next."""
        self.lost: set[int] = set()
        """The `id()` of each hold whose lease has turned out to be gone. It is not settled."""
        self.wakes: dict[str, Hold] = {}
        """By id, the jobs that have been seized to be woken. They stay from try to try."""
        self.cleanups: dict[str, tuple[str, Change]] = {}
        """By key, a job's id and a change to try once that job has been woken or settled."""
        self.clear()

    def clear(self) -> None:
        """Drop the writes that the next try will decide anew."""
        self.leases: list[Hold] = []
        """Holds that must be live for the rest to be written."""
        self.additions: list[Change] = []
        """Changes that may well fail, because someone has made them already."""
        self.changes: list[Change] = []
        self.decide_again = False
        """Set this if what follows the changes cannot be decided until they are made."""
        self.puts: list[Record] = []
        self.handed_on: dict[str, dict[str, Any] | None] = {}
        """Those of `wakes` that stay leased, for this process to run, each with its job's notes.

        They are only saved, and so stay in `wakes`, for any later try to wake as usual.
        """
        self.settles: list[Hold] = []
        self.afterwards: list[Callable[[], object]] = []
        """Work for `follow_up`. If an outage or a crash prevents it, something must do it later."""

    def clean_up(self, id: str, key: str, value: bytes | None) -> None:
        """Remove this entry once the job has been woken or settled, unless it has changed."""
        self.cleanups[key] = id, Change(key, value, None)

    def follow_up(self) -> None:
        """Do the work in `afterwards`."""
        for work in self.afterwards:
            with suppress(Unavailable):
                work()
        self.afterwards = []  # it may refer to the plan, and such a cycle would keep the records


def carry_out(connection: Connection, plan: Plan, decide: Callable[[Plan], object]) -> Plan:
    """Have `decide` fill the plan in, and write it; again and again until all of it is written."""
    while True:
        decide(plan)
        if _write(connection.backend, plan):
            return plan
        plan.tries += 1
        plan.clear()


def write(connection: Connection, **parts: Any) -> Plan:
    """Write, once, a plan that depends on nothing that was read: `write(c, puts=[record])`."""
    vars(plan := Plan()).update(parts)
    _write(connection.backend, plan)
    return plan


def update(
    connection: Connection,
    keys: Iterable[str],
    rewrite: Callable[[str, bytes | None], tuple[bytes | None, float | None]],
) -> None:
    """Rewrite each key atomically. `rewrite` gives a value and its expiry, and may run twice."""
    keys = list(keys)

    def decide(plan: Plan) -> None:
        for key, old in connection.get(key for key in keys if key not in plan.made).items():
            if (change := Change(key, old, *rewrite(key, old))).new != old:
                plan.changes.append(change)

    carry_out(connection, Plan(), decide)


def remove_all(connection: Connection, prefix: str) -> None:
    """Remove the table's entries under a prefix, a page at a time."""
    entries = connection.scan(prefix)
    while page := one_page(entries, lambda entry: len(entry[1]) + 1000):
        write(connection, additions=[Change(key, value, None) for key, value in page])


def remove_ended(connection: Connection, held: Sequence[tuple[str, bytes, str, str]]) -> None:
    """Remove the entries whose jobs have ended. Each is a key, value, job id and queue."""
    found = connection.find((id, queue) for _, _, id, queue in held)
    live = {id for id, job in found if job and job.state not in ENDED}
    write(connection, additions=[Change(k, old, None) for k, old, id, _ in held if id not in live])


class _Part(Struct):
    """One write of a plan, no larger than a backend takes."""

    name: str
    """The attribute of the plan that it comes from."""
    write: Write
    size: int


def _write(backend: Broker, plan: Plan) -> bool:
    """Make the plan's writes, and say whether all that had to succeed did."""
    if plan.lost:
        # A renewal that was under way can bring such a lease back. Its job's effects have been
        # left out by then, so the job must run again all the same.
        _drop_cleanups(plan, [hold for hold in plan.settles if id(hold) in plan.lost])
        plan.settles = [hold for hold in plan.settles if id(hold) not in plan.lost]
    parts, apply = _in_order(plan), getattr(backend, "apply", None)
    complete = not plan.decide_again
    while parts:
        offer = [part.write for part in _first_few(parts)] if apply and len(parts) > 1 else []
        answers = (apply and len(offer) > 1 and apply(offer)) or [parts[0].write.make(backend)]
        for part, made in zip(parts, answers, strict=False):
            _note(plan, part, made)
        name, parts = parts[len(answers) - 1].name, parts[len(answers) :]
        if all(answers[-1]):
            continue
        if name == "settles":  # the cleanups of a job that was not settled are off
            parts = [part for part in parts if part.name == name] + _cleanups(plan)
        elif name in ("leases", "changes", "handed_on", "wakes"):
            # The rest of its kind is still written, so that each try gets further than the last.
            parts, complete = [part for part in parts if part.name == name], False
    return complete


def _note(plan: Plan, part: _Part, made: list[bool]) -> None:
    """Keep in the plan what a write's answers say."""
    if isinstance(part.write, Swap):
        plan.made.update(keys := list(compress([c.key for c in part.write.changes], made)))
        plan.cleaned.update(keys if part.name == "cleanups" else ())
    elif not isinstance(part.write, Put):
        if part.name == "wakes":
            for hold in part.write.holds:
                del plan.wakes[hold.record.id]
        if not all(made):
            gone = [hold for hold, ok in zip(part.write.holds, made, strict=True) if not ok]
            plan.lost.update(map(id, gone if part.name in ("leases", "settles") else ()))
            for hold in gone if part.name == "handed_on" else ():
                del plan.wakes[hold.record.id]
            _drop_cleanups(plan, gone)


def _drop_cleanups(plan: Plan, holds: Iterable[Hold]) -> None:
    ids = {hold.record.id for hold in holds}
    plan.cleanups = {key: each for key, each in plan.cleanups.items() if each[0] not in ids}


def _in_order(plan: Plan) -> list[_Part]:
    parts = []
    for holds in batches(plan.leases) if plan.leases else ():
        parts += [_Part("leases", Extend(holds, plan.lease, plan.only_check), _ITEM * len(holds))]
    if plan.additions:
        parts += _cut("additions", Swap, [c for c in plan.additions if c.key not in plan.made])
    if plan.changes:
        parts += _cut("changes", Swap, plan.changes)
    if plan.decide_again:
        return parts
    if plan.puts:
        parts += _cut("puts", lambda records: Put(records, plan.owed), plan.puts)
    if plan.handed_on:
        kept = [plan.wakes[id] for id in plan.handed_on]
        parts += _cut("handed_on", lambda holds: Extend(holds, plan.lease, save=True), kept)
    if len(plan.wakes) > len(plan.handed_on):
        woken = [hold for id, hold in plan.wakes.items() if id not in plan.handed_on]
        parts += _cut("wakes", Settle, woken)
    return parts + _cut("settles", Settle, plan.settles) + _cleanups(plan)


def _cleanups(plan: Plan) -> list[_Part]:
    if not plan.cleanups:
        return []
    return _cut("cleanups", Swap, [change for _, change in plan.cleanups.values()])


def _cut(name: str, kind: Callable[[Any], Write], items: Sequence[Any]) -> list[_Part]:
    parts = []
    for some in batches(items):
        weigh = _WEIGHTS[type(some[0])]
        if (size := sum(map(weigh, some))) <= MAX_RECORD:
            parts.append(_Part(name, kind(some), size + _ITEM * len(some)))
        else:
            parts += [_Part(name, kind(few), MAX_RECORD) for few in batches(some, weigh)]
    return parts


def _first_few(parts: list[_Part]) -> list[_Part]:
    """Those that together are small enough for one call."""
    sizes = accumulate(part.size for part in parts)
    return parts[: len(list(takewhile(MAX_RECORD.__ge__, sizes)))]


_ITEM = MAX_RECORD // (4 * BATCH)
"""What each item weighs beside its bytes, so that one call holds at most four full batches."""

_WEIGHTS: dict[type, Callable[[Any], int]] = {
    Change: lambda change: len(change.new or b"") + len(change.old or b""),
    Record: size_of,
    Hold: lambda hold: size_of(hold.record),
}
