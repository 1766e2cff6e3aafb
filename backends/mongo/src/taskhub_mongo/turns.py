"""Taking turns at a backlog.

Claims that overlap read the same jobs, and their conflicts cost the server several times what the
claims do. So a worker that takes large batches, or has met a rival, joins a line for each claim and
waits until it is the first. This is only a courtesy: leases are just as safe, and come in the same
order, when it fails.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pymongo import ReturnDocument, WriteConcern
from pymongo.errors import PyMongoError

from taskhub_mongo.connection import Connection
from taskhub_mongo.documents import Document

_MEMORY = 3.0
_LARGE = 100
"""A claim of so many jobs always takes turns, since the winner of a race sees no sign of it."""
_SLOW, _SHARE = 0.25, 200
"""After waiting this many seconds, a claim takes at most so many jobs, to keep the line moving."""
_LONGEST_TURN = 1.0
"""A worker that has been first for so long may have died, and is taken out of the line."""
_LONGEST_WAIT = 4.0
_LONGEST_PACE = 0.1
"""The most that a worker sleeps for each one ahead of it, before it looks again."""


class Turns:
    """This worker's places in the lines of those that claim from each queue."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lines = connection.keys.with_options(write_concern=WriteConcern(w=1))
        self._in_line_until: dict[str, float] = {}
        self._took = 0.0
        """The seconds that the last claim took."""

    @contextmanager
    def turn(self, queue: str, limit: int) -> Iterator[int]:
        """Wait for this worker's turn, if it is taking turns. Yields how many jobs to claim."""
        in_line = time.monotonic() < self._in_line_until.get(queue, 0)
        ticket = secrets.token_hex(8)
        try:
            if in_line:
                with self._connection.use(writes_keys=True):
                    if self._wait(queue, ticket) > _SLOW:
                        limit = min(limit, _SHARE)
            began = time.monotonic()
            yield limit
            self._took = time.monotonic() - began
        finally:
            if in_line:
                with suppress(PyMongoError):
                    self._remove(queue, ticket)

    def note(self, queue: str, limit: int, found: int, won: int) -> None:
        """Learn from a claim. Without a backlog, a turn would only delay the next job."""
        if found < limit:
            self._in_line_until.pop(queue, None)
        elif won < found or found >= _LARGE:
            self._in_line_until[queue] = time.monotonic() + _MEMORY

    def _wait(self, queue: str, ticket: str) -> float:
        """Join the line, and return the seconds spent behind others."""
        line, began = self._join(queue, ticket), time.monotonic()
        first, since, waited = line[0], began, 0.0
        while ticket in line[1:] and (now := time.monotonic()) < began + _LONGEST_WAIT:
            self._in_line_until[queue] = now + _MEMORY
            if line[0] != first:
                first, since = line[0], now
            if now > since + _LONGEST_TURN:
                self._remove(queue, first)
            else:
                # The claims ahead may be much longer than this worker's own.
                pace = min(max(self._took, now - began) / 2, _LONGEST_PACE)
                time.sleep(min(pace * (line.index(ticket) - 0.5), _LONGEST_TURN / 2))
            line = (self._lines.find_one(_line_of(queue)) or {}).get("line", [])
            waited = time.monotonic() - began
        return waited

    def _join(self, queue: str, ticket: str) -> list[str]:
        ahead = {"$cond": [{"$gt": ["$expires", "$$NOW"]}, "$line", []]}
        joined = {
            "line": {"$concatArrays": [ahead, [ticket]]},
            "expires": {"$add": ["$$NOW", 1000 * (_LONGEST_WAIT + _LONGEST_TURN)]},
        }
        found = self._lines.find_one_and_update(
            _line_of(queue), [{"$set": joined}], upsert=True, return_document=ReturnDocument.AFTER
        )
        return list(found["line"]) if found else [ticket]

    def _remove(self, queue: str, ticket: str) -> None:
        self._lines.update_one(_line_of(queue), {"$pull": {"line": ticket}})


def _line_of(queue: str) -> Document:
    return {"_id": {"claims": queue}}  # the table's keys are text, so this is none of them
