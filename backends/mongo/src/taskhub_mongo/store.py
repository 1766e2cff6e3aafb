"""The broker and store protocols, in queries.

MongoDB's work goes by the statement more than by the document, but a statement is atomic only for
each document. So a batch is read, and then changed by one statement that passes over whatever has
changed meanwhile. Only if that one falls short, or its reply is lost, is the batch read back.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import bson
from pymongo.errors import ConnectionFailure

from taskhub.backend import (
    ENDINGS,
    Claim,
    Counts,
    Hold,
    Listener,
    Record,
    State,
    Store,
    batches,
)
from taskhub_mongo import documents
from taskhub_mongo.connection import Connection, refused
from taskhub_mongo.documents import LAPSE, LOWEST, ORDER, RUNNING, Document, being, expired
from taskhub_mongo.signals import Receiver, Sender
from taskhub_mongo.table import Keys
from taskhub_mongo.turns import Turns

_DUPLICATE_KEY = 11000
_TICK = 0.001
_PORTION = 100
"""Documents in a rewriting statement, whose cost for each one grows with their number."""


class MongoDB(Keys, Store):
    """`mongodb://host/database` or `mongodb+srv://host/database`, with the driver's options."""

    def __init__(self, url: str, namespace: str) -> None:
        self._connection = connection = Connection(url, namespace)
        self._jobs = connection.jobs
        self._sender, self._receiver = Sender(connection), Receiver(connection)
        self._turns = Turns(connection)

    def address(self) -> str:
        return self._connection.url

    def now(self) -> float:
        with self._connection.use():
            return self._connection.clock()

    def put(self, records: Sequence[Record]) -> None:
        if not records:
            return
        with self._connection.use():
            began = time.monotonic()
            new = [documents.write(record) for record in records]
            refused(lambda: self._jobs.insert_many(new, ordered=False), _DUPLICATE_KEY)
            self._sender.send({record.queue for record in records}, began)

    def claim(self, queue: str, limit: int, token: str, seconds: float) -> Claim:
        if not limit:  # which to MongoDB means all
            return Claim([])
        with self._connection.use():
            while True:
                if limit == 1:
                    found, now = self._lease_first(queue, token, seconds)
                    holds = _holds(found, token)
                    break
                self._turns.wait(queue)
                began = time.monotonic()
                found, now = self._ready(queue, limit)
                backlog = len(found) == limit
                holds = self._lease(found, {"rank": {"$gt": RUNNING}}, token, now + seconds)
                raced = len(holds) < len(found)
                self._turns.note(queue, time.monotonic() - began, backlog=backlog, raced=raced)
                if holds or not found:
                    break
            if not found:
                return Claim([], self._next_due(queue, now))
        if (early := max(min(hold.record.due, now) for hold in holds) - (now - _TICK)) > 0:
            time.sleep(early)
        return Claim(holds)

    def seize(
        self, queue: str, ids: Sequence[str], states: Collection[State], token: str, seconds: float
    ) -> list[Hold]:
        holds: dict[str, Hold] = {}
        with self._connection.use():
            wanted = list(ids) if states else []
            while wanted:
                now = self._now()
                if State.QUEUED in states:
                    self._return_expired(queue, now)
                condition = {"queue": queue, "$or": [being(state, now) for state in states]}
                found = self._by_id(wanted, condition)
                for hold in self._lease(found, condition, token, now + seconds):
                    holds[hold.record.id] = hold
                wanted = [document["_id"] for document in found if document["_id"] not in holds]
        return [holds.pop(id) for id in ids if id in holds]

    def extend(self, holds: Sequence[Hold], seconds: float, save: bool = False) -> list[bool]:
        with self._connection.use():
            now = self._now()
            live, until = self._live(holds, now), {"at": now + seconds}
            if save:
                saved = {id: documents.content(hold.record) | until for id, hold in live.items()}
                count = self._rewrite(live, saved, merge=True)
            else:
                count = self._update(_held(live.values()), {"$set": until})
            if count != len(live):
                live = {id: live[id] for id in self._ids(list(live), _held(live.values()))}
        return _verdicts(holds, live)

    def settle(self, holds: Sequence[Hold]) -> list[bool]:
        with self._connection.use():
            began = time.monotonic()
            live = self._live(holds, self._now())
            kept = {id: documents.write(h.record) for id, h in live.items() if _is_kept(h.record)}
            gone = [hold for id, hold in live.items() if id not in kept]
            if self._rewrite(live, kept) + self._delete(gone) != len(live):
                stamps = {d["_id"]: d["stamp"] for d in self._by_id(list(live), {}, ["stamp"])}
                meant = {id: document["stamp"] for id, document in kept.items()}
                live = {id: hold for id, hold in live.items() if stamps.get(id) == meant.get(id)}
            records = [hold.record for hold in live.values()]
            topics = {r.queue if r.state is State.QUEUED else ENDINGS for r in records}
            self._sender.send(topics, began)
        return _verdicts(holds, live)

    def listen(self, topics: Collection[str]) -> Listener:
        return self._receiver.listen(topics)

    def counts(self) -> dict[str, Counts]:
        with self._connection.use():
            queues = self._jobs.distinct("queue")
        found = {queue: self._count(queue) for queue in queues}
        return {queue: counts for queue, counts in found.items() if counts.total}

    def browse(self, queue: str, state: State, offset: int, limit: int) -> list[Record]:
        if not limit:  # which to MongoDB means all
            return []
        with self._connection.use():
            now = self._now()
            if state is State.QUEUED:
                self._return_expired(queue, now)
            direction = 1 if state in (State.QUEUED, State.SCHEDULED) else -1
            query = {"queue": queue, **being(state, now)}
            found = self._in_order(query, direction, skip=offset, limit=limit)
        return [documents.view(document, now) for document in found]

    def lookup(self, ids: Sequence[str], hint: str | None = None) -> list[Record | None]:
        with self._connection.use():
            found = {document["_id"]: document for document in self._by_id(ids, {})}
            now = self._now() if any(d["rank"] == RUNNING for d in found.values()) else 0
        return [documents.view(found[id], now) if id in found else None for id in ids]

    def close(self) -> None:
        self._receiver.close()
        self._connection.close()

    def _now(self) -> float:
        """The end of the server's present millisecond, or a job just put might not seem due."""
        return self._connection.clock() + _TICK

    # Each query names its index: planning costs more than most of them do, and can choose badly.

    def _in_order(self, query: Document, direction: int = 1, **options: Any) -> list[Document]:
        order = [(field, direction) for field, _ in ORDER[1:]]
        return list(self._jobs.find(query, sort=order, hint="order", **options))

    def _by_id(
        self, ids: Sequence[str], query: Document, fields: list[str] | None = None
    ) -> list[Document]:
        query = {"_id": {"$in": list(ids)}, **query}
        return list(self._jobs.find(query, fields, hint="_id_", batch_size=len(ids) + 1))

    def _ids(self, ids: Sequence[str], query: Document) -> set[str]:
        return {document["_id"] for document in self._by_id(ids, query, ["_id"])}

    def _ready(self, queue: str, limit: int) -> tuple[list[Document], float]:
        """The first ready jobs, and the time by which they are."""
        while True:
            now = self._now()
            # A negative limit asks for one reply only, which bounds it to 16 MB.
            found = self._in_order(documents.claimable(queue, now), limit=-limit, batch_size=limit)
            if not found or found[0]["rank"] != RUNNING:
                return found, now
            self._return_expired(queue, now)

    def _lease_first(self, queue: str, token: str, seconds: float) -> tuple[list[Document], float]:
        """For one job there is a statement that both finds and changes, and so loses no race."""
        while True:
            now = self._now()
            lease = documents.lease(token, now + seconds)
            try:
                first = self._jobs.find_one_and_update(
                    documents.claimable(queue, now), lease, sort=ORDER[1:], hint="order"
                )
            except ConnectionFailure:
                # Perhaps only the reply was lost. Leasing it again shows that the lease will last.
                ours = self._in_order({"queue": queue, "rank": RUNNING, "token": token}, limit=1)
                if ours and self._update(_held(_holds(ours, token)), lease):
                    return ours, now
                raise
            if first is None or first["rank"] != RUNNING:
                return [first] if first else [], now
            # An expired lease comes first in the index, but its job must go back to its place.
            self._update(_held(_holds([first], token)), LAPSE)
            self._return_expired(queue, now)

    def _next_due(self, queue: str, now: float) -> float | None:
        """Each pass finds the first rank with something sooner, so there are seldom three."""
        soonest, span = None, {"$gt": now}
        query = {"queue": queue, "rank": {"$lte": LOWEST}, "at": span}
        while found := self._in_order(query, limit=1, projection=["at"]):
            soonest = span["$lt"] = found[0]["at"]
        return soonest

    def _count(self, queue: str) -> Counts:
        def count(query: Document) -> int:
            # Unlike `count_documents`, this command can count one range of an index in place.
            query = {"queue": queue, **query}
            return int(db.command("count", self._jobs.name, query=query, hint="order")["n"])

        db = self._jobs.database
        queued = scheduled = running = failed = 0
        with self._connection.use():
            now = self._now()
            for rank in self._jobs.distinct("rank", {"queue": queue}):
                if rank <= LOWEST:
                    queued += count({"rank": rank, "at": {"$lte": now}})
                    later = count({"rank": rank, "at": {"$gt": now}})
                    running += later if rank == RUNNING else 0
                    scheduled += later if rank != RUNNING else 0
                elif documents.STATES.get(rank) is State.FAILED:
                    failed = count({"rank": rank})
        return Counts(queued, scheduled, running, failed)

    def _return_expired(self, queue: str, now: float) -> None:
        self._jobs.update_many({"queue": queue, **expired(now)}, LAPSE, hint="order")

    def _lease(
        self, found: list[Document], condition: Document, token: str, until: float
    ) -> list[Hold]:
        """Lease those of the documents that are unchanged, and still meet the condition."""
        ids, stamps = [d["_id"] for d in found], [d.get("stamp") for d in found]
        query = {"_id": {"$in": ids}, "stamp": {"$in": stamps}, **condition}
        if (count := self._update(query, documents.lease(token, until))) != len(found):
            won = self._ids(ids, {"token": token}) if count else ()
            found = [document for document in found if document["_id"] in won]
        return _holds(found, token)

    def _live(self, holds: Sequence[Hold], now: float) -> dict[str, Hold]:
        """The holds whose leases are live, by id."""
        ids = [hold.record.id for hold in holds]
        found = self._by_id(ids, {}, ["queue", "token", "at"])
        leases = {(d["_id"], d["queue"], d.get("token")) for d in found if d["at"] > now}
        return {
            h.record.id: h for h in reversed(holds) if (h.record.id, h.queue, h.token) in leases
        }

    def _rewrite(self, live: dict[str, Hold], new: dict[str, Document], merge: bool = False) -> int:
        """Give each held job its own new document, at a third of the cost of a statement each."""
        count = 0
        for ids in batches(list(new), lambda id: len(bson.encode(new[id])), _PORTION):
            position = {"$indexOfArray": [{"$literal": ids}, "$_id"]}
            own: Document = {"$arrayElemAt": [{"$literal": [new[id] for id in ids]}, position]}
            update = [{"$replaceWith": {"$mergeObjects": ["$$ROOT", own]} if merge else own}]
            count += self._update(_held([live[id] for id in ids]), update)
        return count

    def _update(self, query: Document, update: Document | list[Document]) -> int:
        write = partial(self._jobs.update_many, query, update, hint="_id_")
        return _insist(lambda: write().matched_count) if query["_id"]["$in"] else 0

    def _delete(self, holds: list[Hold]) -> int:
        write = partial(self._jobs.delete_many, _held(holds), hint="_id_")
        return _insist(lambda: write().deleted_count) if holds else 0


def _insist(write: Callable[[], int]) -> int:
    """Count what a repeatable write changed. Negative if that is unknown and must be read back."""
    try:
        return write()
    except ConnectionFailure:
        # Reading alone would not do: it can see a write that a failover has yet to undo.
        write()
        return -(2**31)


def _holds(found: list[Document], token: str) -> list[Hold]:
    return [Hold(documents.read(document), document["queue"], token) for document in found]


def _held(holds: Collection[Hold]) -> Document:
    """The filter for leases just seen to be live. A job taken since then has a token not here."""
    ids, tokens = [hold.record.id for hold in holds], list({hold.token for hold in holds})
    return {"_id": {"$in": ids}, "token": {"$in": tokens}}


def _verdicts(holds: Sequence[Hold], done: dict[str, Hold]) -> list[bool]:
    return [done.get(h.record.id) is h and bool(done.pop(h.record.id)) for h in holds]


def _is_kept(record: Record) -> bool:
    return bool(record.due) or record.state in (State.QUEUED, State.FAILED)
