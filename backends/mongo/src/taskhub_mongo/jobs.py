"""The statements that read and change jobs, for use inside `Connection.use`.

MongoDB's work goes by the statement more than by the document, but a statement is atomic only for
each document. So a batch is read, and then changed by one statement that passes over whatever has
changed meanwhile. Only if that one falls short, or its reply is lost, is the batch read back.

Each query names its index: planning costs more than most of them do, and can choose badly.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from pymongo.cursor import Cursor
from pymongo.errors import ConnectionFailure

from taskhub.backend import PAGE_BYTES, Counts, Hold, State
from taskhub_mongo import documents, pages, parallel
from taskhub_mongo.connection import DUPLICATE_KEY, Connection, refused
from taskhub_mongo.documents import LAPSE, LOWEST, ORDER, RUNNING, Document
from taskhub_mongo.turns import Turns

TICK = 0.001
_PORTION = 100
"""Documents in a rewriting statement, whose cost for each one grows with their number."""


class Jobs:
    """The collection of a namespace's jobs."""

    def __init__(self, connection: Connection) -> None:
        self._clock, self._collection = connection.clock, connection.jobs
        self._turns = Turns(connection)

    def now(self) -> float:
        """The end of the server's present millisecond, or a job just put might not seem due."""
        return self._clock() + TICK

    def in_order(self, query: Document, direction: int = 1, **options: Any) -> Cursor[Document]:
        """Find jobs of one queue, in the order of the index or, with -1, against it."""
        order = [(field, direction) for field, _ in ORDER[1:]]
        return self._collection.find(query, sort=order, hint="order", **options)

    def by_id(
        self, ids: Collection[str], query: Document, fields: list[str] | None = None
    ) -> Cursor[Document]:
        """Find those of the jobs that match, in any order."""
        query = {"_id": {"$in": list(ids)}, **query}
        return self._collection.find(query, fields, hint="_id_", batch_size=len(ids) + 1)

    def page_by_id(
        self, ids: Sequence[str], query: Document, most: int = PAGE_BYTES
    ) -> list[Document | None]:
        """Each id's job if it matches, and otherwise None, until there are `most` bytes."""
        return pages.by_id(partial(self.by_id, query=query), ids, most)

    def page_after(
        self, last: Document | None, query: Document, direction: int, limit: int, expected: int
    ) -> list[Document]:
        """The jobs that follow `last` in the index. About `expected` of them fit in a page."""
        page: list[Document] = []
        room = PAGE_BYTES
        for span in documents.following(last, direction):
            options = {"limit": limit - len(page), "batch_size": 2 * expected}
            found = pages.read(self.in_order({"$and": [query, span]}, direction, **options), room)
            page += found
            if (room := room - sum(map(pages.size, found))) <= 0 or len(page) == limit:
                break
        return page

    def live(self, holds: Sequence[Hold], now: float) -> dict[str, Hold]:
        """The holds whose leases are live, by id."""
        found = self.by_id([hold.record.id for hold in holds], {}, ["queue", "token", "at"])
        leases = {(d["_id"], d["queue"], d.get("token")) for d in found if d["at"] > now}
        return {
            h.record.id: h for h in reversed(holds) if (h.record.id, h.queue, h.token) in leases
        }

    def next_due(self, queue: str, now: float) -> float | None:
        """When the next scheduled job is due or lease expires, if any does."""
        # Each pass finds the first rank with something sooner, so there are seldom three.
        soonest, span = None, {"$gt": now}
        query = {"queue": queue, "rank": {"$lte": LOWEST}, "at": span}
        while found := list(self.in_order(query, limit=1, projection=["at"])):
            soonest = span["$lt"] = found[0]["at"]
        return soonest

    def queues(self) -> list[str]:
        """The names of the queues that have any document."""
        return self._collection.distinct("queue")

    def count(self, queue: str) -> Counts:
        """Count a queue's jobs from the index alone."""
        count, now = partial(self.count_range, queue), self.now()
        queued = scheduled = running = failed = 0
        for rank in self._collection.distinct("rank", {"queue": queue}):
            if rank <= LOWEST:
                queued += count({"rank": rank, "at": {"$lte": now}})
                later = count({"rank": rank, "at": {"$gt": now}})
                running += later if rank == RUNNING else 0
                scheduled += later if rank != RUNNING else 0
            elif documents.STATES.get(rank) is State.FAILED:
                failed = count({"rank": rank})
        return Counts(queued, scheduled, running, failed)

    def count_range(self, queue: str, query: Document) -> int:
        """Count one range of the index in place, which `count_documents` cannot."""
        db, query = self._collection.database, {"queue": queue, **query}
        return int(db.command("count", self._collection.name, query=query, hint="order")["n"])

    def insert(self, new: list[Document]) -> None:
        """Store the documents whose ids are not taken."""
        refused(lambda: self._collection.insert_many(new, ordered=False), DUPLICATE_KEY)

    def lease_first(self, queue: str, token: str, seconds: float) -> tuple[list[Document], float]:
        """Lease the first ready job, with one statement that cannot lose a race to a rival."""
        while True:
            now = self.now()
            update = documents.lease_unless_expired(token, now + seconds)
            try:
                first = self._collection.find_one_and_update(
                    documents.claimable(queue, now), update, sort=ORDER[1:], hint="order"
                )
            except ConnectionFailure:
                # Perhaps only the reply was lost. Leasing it again shows that the lease will last.
                leased = {"queue": queue, "rank": RUNNING, "token": token}
                ours = list(self.in_order(leased, limit=1))
                lease = documents.lease(token, now + seconds)
                if ours and self.update(_under([ours[0]["_id"]], [token]), lease):
                    return ours, now
                raise
            if first is None or first["rank"] != RUNNING:
                return [first] if first else [], now
            # Expired leases come first in the index. The statement has returned that job to its
            # place, and the other expired ones are returned here.
            self.return_expired(queue, now)

    def lease_batch(
        self, queue: str, limit: int, token: str, seconds: float
    ) -> tuple[list[Document], float]:
        """Lease the first ready jobs, or the next ones if rivals win all of those."""
        while True:
            with self._turns.turn(queue, limit) as share:
                found, now = self._ready(queue, share)
                won = self.lease(found, {"rank": {"$gt": RUNNING}}, token, now + seconds)
            self._turns.note(queue, share, len(found), len(won))
            if won or not found:
                return won, now

    def lease(
        self, found: list[Document], condition: Document, token: str, until: float
    ) -> list[Document]:
        """Lease those of the documents that are unchanged, and still meet the condition."""

        def write(some: Sequence[Document]) -> int:
            ids, stamps = [d["_id"] for d in some], [d.get("stamp") for d in some]
            query = {"_id": {"$in": ids}, "stamp": {"$in": stamps}, **condition}
            return self.update(query, documents.lease(token, until))

        if (count := parallel.total(write, parallel.portions(found, pages.size))) == len(found):
            return found
        ids = [document["_id"] for document in found]
        won = {d["_id"] for d in self.by_id(ids, {"token": token}, ["_id"])} if count else ()
        return [document for document in found if document["_id"] in won]

    def return_expired(self, queue: str, now: float) -> None:
        """Put the jobs whose leases have run out back in their places."""
        expired = {"queue": queue, **documents.expired(now)}
        self._collection.update_many(expired, LAPSE, hint="order")

    def rewrite(self, live: dict[str, Hold], new: dict[str, Document], merge: bool = False) -> int:
        """Give each held job its own new document, at a third of the cost of a statement each."""

        def write(some: Sequence[Document]) -> int:
            ids = [document["_id"] for document in some]
            position = {"$indexOfArray": [{"$literal": ids}, "$_id"]}
            own: Document = {"$arrayElemAt": [{"$literal": some}, position]}
            update = [{"$replaceWith": {"$mergeObjects": ["$$ROOT", own]} if merge else own}]
            return self.update(held([live[id] for id in ids]), update)

        whole = [{"_id": id, **document} for id, document in new.items()]
        return parallel.total(write, parallel.portions(whole, pages.size, _PORTION))

    def update(self, query: Document, update: Document | list[Document]) -> int:
        """Change jobs by id, and count them. Negative if they must be read back."""
        write = partial(self._collection.update_many, query, update, hint="_id_")
        return _retried(lambda: write().matched_count) if query["_id"]["$in"] else 0

    def delete(self, holds: list[Hold]) -> int:
        """Delete the held jobs, and count them. Negative if they must be read back."""

        def write(some: Sequence[Hold]) -> int:
            delete = partial(self._collection.delete_many, held(some), hint="_id_")
            return _retried(lambda: delete().deleted_count)

        return parallel.total(write, parallel.portions(holds, lambda hold: 0))

    def forget(self, queue: str, ids: Sequence[str]) -> int:
        """Delete those of the queue's jobs that have succeeded or been cancelled."""
        query = {"_id": {"$in": list(ids)}, "queue": queue, "rank": {"$in": documents.OVER}}
        return self._collection.delete_many(query, hint="_id_").deleted_count if ids else 0

    def _ready(self, queue: str, limit: int) -> tuple[list[Document], float]:
        """The first ready jobs, and the time by which they are."""
        while True:
            now = self.now()
            # A negative limit asks for one reply only, which bounds it to 16 MB.
            query = documents.claimable(queue, now)
            found = list(self.in_order(query, limit=-limit, batch_size=limit))
            if not found or found[0]["rank"] != RUNNING:
                return found, now
            self.return_expired(queue, now)


def held(holds: Collection[Hold]) -> Document:
    """The filter for leases that were just seen to be live.

    A job that has been claimed again since has another token, and so does not match.
    """
    return _under([hold.record.id for hold in holds], list({hold.token for hold in holds}))


def _under(ids: list[str], tokens: list[str]) -> Document:
    return {"_id": {"$in": ids}, "token": {"$in": tokens}}


def _retried(write: Callable[[], int]) -> int:
    """Count what a repeatable write changed. Negative if that is unknown and must be read back."""
    try:
        return write()
    except ConnectionFailure:
        # Reading alone would not do: it can see a write that a failover has yet to undo.
        write()
        return -(2**31)
