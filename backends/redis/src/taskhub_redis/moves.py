"""Jobs that change queues, and so perhaps servers, where no one script can reach both ends.

1. `depart` rewrites the job at its source, under a short lease whose token names the move.
2. `arrive` stores it at the target, unless a note there says that this move has arrived before.
3. `leave` drops it at the source, and leaves a note of where it went.
4. `acknowledge` lets the target's note expire soon, if nobody else can be making the same move.

If the mover dies, the lease runs out, and the next claim at the source repeats steps 2 and 3.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from taskhub.backend import Counts, Hold, Record, Unavailable, group_by, new_id
from taskhub_redis.layout import MOVING, decode, encode, observe
from taskhub_redis.queues import Queues
from taskhub_redis.replicas import Wait
from taskhub_redis.rows import fenced, pages, verdicts

_MOST_HOPS = 100
_MOST_COUNTS = 3


class Found(NamedTuple):
    """A job that was looked up, and the bytes of its entry."""

    record: Record
    size: int


class Move(NamedTuple):
    """A job on its way to another queue."""

    id: str
    name: bytes
    """`MOVING`, something unique, a space and the target."""
    entry: bytes


def start(queues: Queues, source: str, holds: Sequence[Hold]) -> list[bool]:
    """Settle holds whose records name other queues."""
    records = [hold.record for hold in holds]
    moves = [
        Move(record.id, MOVING + f"{new_id()} {record.queue}".encode(), entry)
        for record, entry in zip(records, encode(records), strict=True)
    ]
    rows = [(h.token, *m) for h, m in zip(holds, moves, strict=True)]
    settled: list[bool] = []
    for page in pages(rows):
        until, refused = queues.run("depart", source, *fenced(page), wait=Wait.STEP)
        held = verdicts(len(page), refused)
        departed = [move for move, ok in zip(moves[len(settled) :], held, strict=False) if ok]
        _finish(queues, source, departed, until)
        settled += held
    return settled


def resume(queues: Queues, source: str, stranded: list[list[bytes]]) -> None:
    """Finish moves whose leases ran out."""
    moves = [
        Move(id.decode(), name, *encode([decode(entry, id, source)]))
        for id, name, entry in stranded
    ]
    _finish(queues, source, moves, until=0)


def _finish(queues: Queues, source: str, moves: list[Move], until: int) -> None:
    for target, part in group_by(moves, lambda move: _target(move.name)).items():
        with suppress(Unavailable):  # the jobs are safe at the source, for a later claim to move
            queues.add("arrive", target, [field for move in part for field in move])
            now = queues.run("leave", source, *(field for move in part for field in move[:2]))
            if now < until:
                queues.run("acknowledge", target, *(move.name for move in part))


def find(
    queues: Queues, queue: str, copies: dict[str, tuple[bytes, Found | None]], hops: int = 0
) -> dict[str, Found | None]:
    """Read a page of jobs from a queue, following those that have left it or are leaving.

    `copies` has, for each id, the move that leads here (or nothing) and the job still at that
    move's source (or None), which is the newest only as long as the move has not arrived.
    The answer has None for an unknown id, and leaves out those beyond the page.
    """
    if hops > _MOST_HOPS:
        raise Unavailable("a job keeps moving between queues")
    rows = queues.run("lookup", queue, *(x for id, (move, _) in copies.items() for x in (id, move)))
    found: dict[str, Found | None] = {}
    onward: dict[str, dict[str, tuple[bytes, Found | None]]] = {}
    for (id, (_, copy)), (entry, token, live, arrived) in zip(copies.items(), rows, strict=False):
        job = None
        if entry is not None:
            job = Found(observe(entry, id.encode(), queue, token, live), len(entry))
        if copy and not arrived:
            found[id] = copy
        elif token and token.startswith(MOVING):
            onward.setdefault(_target(token), {})[id] = (token, job)
        else:
            found[id] = job
    for target, part in onward.items():
        found |= find(queues, target, part, hops + 1)
    return found


def count(queues: Queues) -> dict[str, Counts]:
    """Count each queue, and again if a job may have slipped into one that was already counted."""
    found: dict[str, Counts] = {}
    before: dict[str, bytes] = {}
    for _ in range(_MOST_COUNTS):
        rows = {name: queues.run("counts", name) for name in queues.names()}
        found |= {name: Counts(*counts) for name, (counts, _) in rows.items() if any(counts)}
        departures = {name: number for name, (_, number) in rows.items() if number}
        if departures == before:
            break
        before = departures
    return found


def _target(name: bytes) -> str:
    return name.partition(b" ")[2].decode()
