"""Making several writes in one script, which calls the scripts that make each of them alone."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from msgspec import json
from redis.crc import key_slot

from taskhub.backend import BATCH, Extend, Put, Settle, Swap, Unavailable, Write, group_by
from taskhub_redis import rows
from taskhub_redis.layout import ticks
from taskhub_redis.queues import Queues
from taskhub_redis.replicas import Wait
from taskhub_redis.server import Server

_MOST_ITEMS = 3 * BATCH


class _Call(NamedTuple):
    """The part of a write that one script makes."""

    script: str
    keys: Sequence[bytes]
    args: list[Any]
    places: Sequence[int]
    """Where its items are among those of the write."""


class Batcher:
    """Implements `Batching.apply`."""

    def __init__(self, server: Server, queues: Queues, table: Sequence[bytes]) -> None:
        self._server, self._queues, self._table = server, queues, table
        self._sharded = server.url.kind == "cluster"

    def apply(self, writes: Sequence[Write]) -> list[list[bool]]:
        """Make those of the first writes that can share a script, and return their answers."""
        plan = self._plan(writes)
        if not any(plan):
            return [[] for _ in plan]
        enqueues = [write for write in writes if isinstance(write, Put) and not write.owed]
        if self._sharded and isinstance(writes[0], Swap):
            # Another shard may be full, and would refuse the jobs once their keys were written.
            for queue in {record.queue for put in enqueues for record in put.records}:
                self._queues.run("apply_enqueue", queue, "[]")
        try:
            return self._run("apply_enqueue" if enqueues else "apply", plan, _wait(writes, plan))
        except Unavailable as error:
            # Some hosted services spread keys over shards behind one address.
            if self._sharded or "CROSSSLOT" not in str(error):
                raise
        self._sharded = True
        return self.apply(writes)

    def _plan(self, writes: Sequence[Write]) -> list[list[_Call]]:
        """The calls of each write, up to the first write that cannot join the others."""
        plan: list[list[_Call]] = []
        slots: set[int] = set()
        items = 0
        for write in writes:
            if isinstance(write, Settle) and any(rows.moving(write.holds)):
                break
            calls = self._calls(write)
            items += sum(len(call.places) for call in calls)
            if self._sharded:
                slots.update(key_slot(call.keys[0]) for call in calls)
            if len(slots) > 1 or items > _MOST_ITEMS:
                break
            plan.append(calls)
        return plan

    def _calls(self, write: Write) -> list[_Call]:
        match write:
            case Swap(changes):
                args = rows.flat(rows.to_swap(changes))
                return [_Call("swap", self._table, args, range(len(changes)))] if changes else []
            case Put(records):
                return self._by_queue("put", records, rows.to_put(records))
            case Settle(holds):
                return self._by_queue("settle", holds, rows.to_settle(holds))
            case Extend(holds, seconds, only_check, save):
                script = "check" if only_check else "extend"
                return self._by_queue(script, holds, rows.to_extend(holds, save), ticks(seconds))

    def _by_queue(
        self, script: str, items: Sequence[Any], all_rows: list[rows.Row], *head: Any
    ) -> list[_Call]:
        """A call for each queue. Its arguments start with `head`, or else the queue's channels."""
        calls, queues = [], [item.queue for item in items]
        flatten = rows.flat if script == "put" else rows.fenced
        for queue, places in group_by(range(len(items)), queues.__getitem__).items():
            args = [*(head or self._queues.signals(queue)), *flatten([all_rows[i] for i in places])]
            calls.append(_Call(script, self._queues.keys(queue), args, places))
        return calls

    def _run(self, script: str, plan: list[list[_Call]], wait: Wait | None) -> list[list[bool]]:
        calls = list(chain.from_iterable(plan))
        outline = [[(c.script, len(c.keys), len(c.args)) for c in write] for write in plan]
        keys = [key for call in calls for key in call.keys]
        args = chain.from_iterable(call.args for call in calls)
        made = self._server.run(script, keys, json.encode(outline), *args, wait=wait)
        answers = []
        for write, replies in zip(plan, made, strict=False):
            count = sum(len(call.places) for call in write if call.script != "put")
            refused = (c.places[n] for c, reply in zip(write, replies, strict=True) for n in reply)
            answers.append(rows.verdicts(count, refused))
        return answers


def _wait(writes: Sequence[Write], plan: list[list[_Call]]) -> Wait | None:
    """The longest wait for replicas that any of the planned writes calls for."""
    planned = writes[: len(plan)]
    if any(isinstance(write, Put) and not write.owed for write in planned):
        return Wait.ENQUEUE
    if any(isinstance(write, Swap) for write in planned):
        return Wait.STATE
    return None if all(isinstance(write, Extend) for write in planned) else Wait.STEP
