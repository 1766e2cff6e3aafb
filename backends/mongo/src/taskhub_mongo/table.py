"""Bytes by key."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence

from pymongo import UpdateOne

from taskhub.backend import Change
from taskhub_mongo.connection import Connection, refused
from taskhub_mongo.documents import Document, date

_IMMUTABLE_FIELD, _DUPLICATE_KEY = 66, 11000
_LIVE = {"$gt": [{"$ifNull": ["$expires", {"$add": ["$$NOW", 1]}]}, "$$NOW"]}


class Keys:
    _connection: Connection

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        found = dict(self._entries({"$in": list(keys)}, len(keys)))
        return [found.get(key) for key in keys]

    def scan(self, prefix: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        bounds = {"$gt": after, "$gte": prefix, "$regex": f"^{re.escape(prefix)}"}
        return self._entries(bounds, limit)

    def swap(self, changes: Sequence[Change]) -> list[bool]:
        if not changes:
            return []
        with self._connection.use(writes_keys=True):
            updates = [_update(change) for change in changes]
            lost = refused(
                lambda: self._connection.keys.bulk_write(updates, ordered=False),
                _IMMUTABLE_FIELD,
                _DUPLICATE_KEY,
            )
        return [index not in lost for index in range(len(changes))]

    def _entries(self, keys: Document, limit: int) -> list[tuple[str, bytes]]:
        if not limit:  # which to MongoDB means all
            return []
        with self._connection.use():
            found = self._connection.keys.find({"_id": keys, "$expr": _LIVE}, limit=limit)
            return [(entry["_id"], entry["value"]) for entry in found.sort("_id")]


def _update(change: Change) -> UpdateOne:
    """A statement that fails unless the key holds `change.old`.

    A bulk write says which statements failed but not which matched, so a mismatch is made into an
    error, by an attempt to change `_id`. A removed key is one that expired long ago.
    """
    entry: Document = {"_id": change.key, "value": change.new, "digest": _digest(change.new)}
    if change.new is None:
        entry["expires"] = date(0)
    elif change.expires is not None:
        entry["expires"] = date(change.expires)
    present = {"$cond": [_LIVE, {"$ifNull": ["$digest", None]}, None]}
    choice = [{"$eq": [present, _digest(change.old)]}, {"$literal": entry}, {"_id": None}]
    return UpdateOne({"_id": change.key}, [{"$replaceWith": {"$cond": choice}}], upsert=True)


def _digest(value: bytes | None) -> bytes | None:
    """Stands in for a value in comparisons, since two large ones would not fit in a statement."""
    return None if value is None else hashlib.sha256(value).digest()
