"""The broker and store protocols, as calls to the scripts in `lua/`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import TypeVar

from taskhub.backend import (
    FORMAT,
    PAGE_BYTES,
    Change,
    Claim,
    Counts,
    Hold,
    Listener,
    Record,
    State,
    Store,
    Swap,
    Write,
    check_format,
    group_by,
)
from taskhub_redis import moves, reading, rows
from taskhub_redis.batching import Batcher
from taskhub_redis.layout import TICKS, decode, namespace_key, ticks
from taskhub_redis.listener import Subscription
from taskhub_redis.queues import Queues
from taskhub_redis.replicas import Wait
from taskhub_redis.server import Server
from taskhub_redis.unconfirmed import Unconfirmed
from taskhub_redis.url import Url

K = TypeVar("K")

_QUEUE = attrgetter("queue")


class Redis(Store):
    """`redis://host/0`, and its forms for TLS, a Unix socket, Sentinel and Cluster."""

    def __init__(self, url: str, namespace: str) -> None:
        self._server = Server(Url(url))
        self._queues = Queues(self._server, namespace)
        self._format = namespace_key(namespace, "format")
        self._table = [
            namespace_key(namespace, p) for p in ("table", "table-order", "table-expiry")
        ]
        self._batcher = Batcher(self._server, self._queues, self._table)
        self._unconfirmed = Unconfirmed(self._server, self._queues)

    def address(self) -> str:
        return self._server.url.absolute

    def now(self) -> float:
        found, seconds, microseconds = self._server.run("now", [self._format])
        if found is None:  # only then, so that a server which refuses writes can be inspected
            self._server.run("set_format", [self._format], FORMAT)
            return self.now()
        check_format(found, self.address())
        return int(seconds) + int(microseconds) / 1e6

    def warnings(self) -> list[str]:
        """A sentence for each setting of the servers that puts jobs at risk."""
        return self._server.warnings()

    def put(self, records: Sequence[Record]) -> None:
        self._add("put", records)

    def put_owed(self, records: Sequence[Record]) -> None:
        self._add("put_owed", records)

    def claim(self, queue: str, limit: int, token: str, seconds: float) -> Claim:
        claim = partial(self._queues.run_reclaiming, "claim", queue, token, ticks(seconds), limit)
        ids, entries, left_out, next_due, stranded = claim("check")
        if stranded:
            moves.resume(self._queues, queue, stranded)
            ids, entries, left_out, next_due, _ = claim()
        if not ids:
            self._queues.sweep()
            return Claim([], next_due and next_due / TICKS)
        if left_out:
            large = self._queues.read_claimed(queue, [ids[at] for at in left_out], token)
            for at, entry in zip(left_out, large, strict=True):
                entries[at] = entry
        # If all were taken away before they could be read, other jobs may still be ready.
        holds = _holds(ids, entries, queue, token)
        return Claim(holds) if holds else self.claim(queue, limit, token, seconds)

    def seize(
        self, queue: str, ids: Sequence[str], states: Collection[State], token: str, seconds: float
    ) -> list[Hold]:
        found, entries = self._queues.run_reclaiming(
            "seize", queue, token, ticks(seconds), " ".join(states), *dict.fromkeys(ids)
        )
        return _holds(found, entries, queue, token)

    def extend(self, holds: Sequence[Hold], seconds: float, save: bool = False) -> list[bool]:
        def extend(queue: str, part: Sequence[Hold]) -> list[bool]:
            return _verdicts(
                lambda page: self._queues.run("extend", queue, ticks(seconds), *rows.fenced(page)),
                rows.pages(rows.to_extend(part, save)),
            )

        return _by_queue(extend, holds)

    def settle(self, holds: Sequence[Hold]) -> list[bool]:
        def settle(moving: bool, part: Sequence[Hold]) -> list[bool]:
            return _by_queue(partial(moves.start, self._queues) if moving else self._settle, part)

        return _in_parts(settle, holds, rows.moving(holds))

    def apply(self, writes: Sequence[Write]) -> list[list[bool]]:
        self._unconfirmed.before_swap(c for w in writes if isinstance(w, Swap) for c in w.changes)
        answers = self._batcher.apply(writes)
        if answers and isinstance(writes[len(answers) - 1], Swap):
            self._unconfirmed.after_swap(answers[-1])
        return answers

    def forget(self, queue: str, ids: Sequence[str]) -> int:
        total = 0
        while ids:
            removed, done = self._queues.run("forget", queue, *ids)
            total, ids = total + removed, ids[done:]
        return total

    def listen(self, topics: Collection[str]) -> Listener:
        channels = {self._queues.channel(topic): topic for topic in topics}
        return Subscription(self._server, self._format, channels)

    def counts(self) -> dict[str, Counts]:
        return moves.count(self._queues)

    def count_ended(self, state: State) -> dict[str, int]:
        found = {q: self._queues.run("count_ended", q, state.value) for q in self._queues.names()}
        return {queue: count for queue, count in found.items() if count}

    def count_keys(self, prefix: str, width: int) -> list[tuple[str, bytes, int]]:
        found: list[tuple[str, bytes, int]] = []
        start, end = b"[%b" % prefix.encode(), b"(%b\xff" % prefix.encode()
        while start:
            some, start = self._server.run("count_keys", self._table, start, end, width)
            found += [(key.decode(), value or b"", count) for key, value, count in some]
        return found

    def browse(self, queue: str, state: State, limit: int) -> Generator[list[Record], None, None]:
        if state is State.RUNNING:
            yield from reading.browse_running(self._queues, queue, limit)
        else:
            yield from reading.browse(self._queues, queue, state, limit)

    def lookup(self, ids: Sequence[str], hint: str | None = None) -> list[Record | None]:
        records = reading.lookup(self._queues, ids, hint) if ids else []
        self._unconfirmed.after_lookup(records)
        return records

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(self._server.run("get", self._table, *keys)) if keys else []

    def swap(self, changes: Sequence[Change]) -> list[bool]:
        self._unconfirmed.before_swap(changes)
        answers = _verdicts(
            lambda page: self._server.run("swap", self._table, *rows.flat(page), wait=Wait.STATE),
            rows.pages(rows.to_swap(changes), payloads=2),
        )
        self._unconfirmed.after_swap(answers)
        return answers

    def scan(self, prefix: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        start = f"({after}" if after >= prefix else f"[{prefix}"
        end = b"(%b\xff" % prefix.encode()
        entries: list[tuple[str, bytes]] = []
        while start and len(entries) < limit:
            room = limit - len(entries), PAGE_BYTES - sum(len(value) for _, value in entries)
            some, start = self._server.run("scan", self._table, start, end, *room)
            entries += [(key.decode(), value) for key, value in some]
        return entries

    def close(self) -> None:
        self._server.close()

    def _add(self, script: str, records: Sequence[Record]) -> None:
        for queue, part in group_by(records, _QUEUE).items():
            self._queues.put(script, queue, part)

    def _settle(self, queue: str, holds: Sequence[Hold]) -> list[bool]:
        wait = None
        if self._server.url.kind == "cluster":
            # A job that is woken, retried or at its next step may be put back by nobody else.
            if any(hold.record.state is State.QUEUED for hold in holds):
                wait = Wait.STEP
            elif self._server.url.options.wait_replicas != 0:
                self._unconfirmed.after_settle(queue)
        return _verdicts(
            lambda page: self._queues.store("settle", queue, rows.fenced(page), wait),
            rows.pages(rows.to_settle(holds)),
        )


def _holds(ids: list[bytes], entries: list[bytes | None], queue: str, token: str) -> list[Hold]:
    return [
        Hold(decode(entry, id, queue), queue, token)
        for id, entry in zip(ids, entries, strict=True)
        if entry is not None
    ]


def _verdicts(
    write: Callable[[Sequence[rows.Row]], list[int]], pages: Iterable[Sequence[rows.Row]]
) -> list[bool]:
    """Write each page by a script that returns the rows which it refused."""
    return list(chain.from_iterable(rows.verdicts(len(page), write(page)) for page in pages))


def _by_queue(
    run: Callable[[str, Sequence[Hold]], list[bool]], holds: Sequence[Hold]
) -> list[bool]:
    return _in_parts(run, holds, [hold.queue for hold in holds])


def _in_parts(
    run: Callable[[K, Sequence[Hold]], list[bool]], holds: Sequence[Hold], keys: list[K]
) -> list[bool]:
    """Call `run` once for each key, with the holds that have it, and keep the holds' order."""
    if keys and keys.count(keys[0]) == len(keys):
        return run(keys[0], holds)
    parts: dict[K, list[Hold]] = {}
    for hold, key in zip(holds, keys, strict=True):
        parts.setdefault(key, []).append(hold)
    answers = {key: iter(run(key, part)) for key, part in parts.items()}
    return [next(answers[key]) for key in keys]
