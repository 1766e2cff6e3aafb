"""The broker and store protocols, in SQL."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import apsw
from msgspec import json

from taskhub.backend import (
    BATCH,
    ENDINGS,
    MAX_RECORD,
    PRIORITIES,
    Change,
    Claim,
    ConfigError,
    Counts,
    Hold,
    Listener,
    Record,
    State,
    Store,
    group_by,
    pack,
    redact,
    unpack,
)
from taskhub.sqlite.bells import Bells
from taskhub.sqlite.database import Database

# Naming every rank lets a query seek past the jobs of each that are not yet due.
_RANKS = ", ".join(str(-priority) for priority in PRIORITIES)
_QUEUE = "namespace = :namespace AND queue = :queue"
_READY = f"state = 'queued' AND rank IN ({_RANKS}) AND due <= :now"
_EXPIRED = "state = 'running' AND rank = 0 AND due <= :now"
_IS = {
    State.QUEUED: _READY,
    State.SCHEDULED: f"state = 'queued' AND rank IN ({_RANKS}) AND due > :now",
    State.RUNNING: "state = 'running' AND rank = 0 AND due > :now",
    State.FAILED: "state = 'failed' AND rank = 0",
    State.SUCCEEDED: "state = 'succeeded' AND rank = 0 AND due > :now",
    State.CANCELLED: "state = 'cancelled' AND rank = 0 AND due > :now",
}
_BY_ID = (
    "json_each(:ids) AS wanted CROSS JOIN taskhub_jobs AS job"
    " INDEXED BY sqlite_autoindex_taskhub_jobs_1"
    " ON namespace = :namespace AND job.id = wanted.value"
)
_TOKEN = "rtrim(token, char(9))"
_COLUMNS = f"job.id, queue, state, due, {_TOKEN}, lapses, record"
_TO_LEASE = "job.rowid, job.id, state = 'failed', lapses, record"
# SQLite writes a row again whole, however large, unless its size stays the same. So a new row has
# tabs in place of a token, and its first lease overwrites as many as it needs.
_INSERT = "INSERT OR IGNORE INTO taskhub_jobs VALUES (?, ?, ?, 'queued', ?, ?, '%s', ?, ?)" % (
    "\t" * 56
)
_LEASE = (
    "state = 'running', rank = 0, due = ?1, token = ?2 || iif(token >= char(32), '',"
    " ifnull(substr(token, length(?2) + 1 + (rank IN (0, 1))), ''))"
)
_LIVE_KEY = "namespace = ? AND (expires IS NULL OR expires > ?)"


class SQLite(Store):
    """`sqlite:///relative.db` or `sqlite:////absolute.db`."""

    def __init__(self, url: str, namespace: str) -> None:
        location, _, query = url.partition("://")[2].partition("?")
        location = unquote(location)
        known = query in ("", "synchronous=full", "synchronous=off")
        if (
            not known
            or location[:1] not in ("", "/")
            or location == "/:memory:"
            or "\0" in location
        ):
            raise ConfigError(
                f"{redact(url)} is not sqlite:///relative.db or sqlite:////absolute.db, with an "
                "optional ?synchronous=off; for a throwaway database use memory://"
            )
        try:
            path = Path(location[1:] or "taskhub.db").expanduser().resolve()
            self._url = f"sqlite:///{quote(str(path))}{'?' if query else ''}{query}"
        except (RuntimeError, OSError, ValueError):  # whose messages may quote a password
            raise ConfigError(f"{redact(url)!a} names no path that can exist here") from None
        self._path, self._namespace = path, namespace
        durable = query != "synchronous=off"
        self._writing = Database(path, durable)
        self._reading = Database(path, durable)
        self._bells = Bells(f"{path}-bells", namespace)
        self._next_sweep = 0.0

    def address(self) -> str:
        return self._url

    def exists(self) -> bool:
        return self._path.exists()

    def now(self) -> float:
        with self._reading.use():
            return self._clock()

    def put(self, records: Sequence[Record]) -> None:
        namespace = self._namespace
        rows = [(namespace, r.id, r.queue, -r.priority, r.due, r.lapses, pack(r)) for r in records]
        rows.sort(key=itemgetter(2, 3))  # so that jobs which are claimed together share pages
        with self._writing.use(write=True) as db:
            db.executemany(_INSERT, rows)
        self._bells.ring({record.queue for record in records})

    def claim(self, queue: str, limit: int, token: str, seconds: float) -> Claim:
        # A power cut ends every holder too, so a lease that it loses is no loss.
        with self._writing.use(write=True, synced=False) as db:
            args = self._args(queue=queue, limit=limit)
            self._return_expired(db, args)
            self._sweep(db, args["now"])
            rows, size = [], 0
            cursor = db.execute(
                f"SELECT {_TO_LEASE} FROM taskhub_jobs AS job WHERE {_QUEUE} AND {_READY}"
                " ORDER BY rank, due, id LIMIT :limit",
                args,
            )
            for row in cursor:
                rows.append(row)
                if (size := size + len(row[-1])) > MAX_RECORD:
                    break
            cursor.close()
            next_due = None if rows else self._next_due(db, args)
            self._lease(db, rows, token, seconds)
        return Claim(_holds(rows, queue, token), next_due)

    def seize(
        self, queue: str, ids: Sequence[str], states: Collection[State], token: str, seconds: float
    ) -> list[Hold]:
        wanted = " OR ".join(f"({_IS[state]})" for state in states) or "FALSE"
        with self._writing.use(write=True) as db:
            args = self._args(queue=queue, ids=_array(dict.fromkeys(ids)))
            self._return_expired(db, args)
            rows = db.execute(
                f"SELECT {_TO_LEASE} FROM {_BY_ID} WHERE queue = :queue AND ({wanted})",
                args,
            ).fetchall()
            self._lease(db, rows, token, seconds)
        return _holds(rows, queue, token)

    def extend(self, holds: Sequence[Hold], seconds: float, save: bool = False) -> list[bool]:
        with self._writing.use(write=True) as db:
            rowids = self._held(db, holds)
            until = self._clock() + seconds
            db.executemany(
                "UPDATE taskhub_jobs SET due = ?, record = coalesce(?, record) WHERE rowid = ?",
                [
                    (until, pack(hold.record) if save else None, rowid)
                    for hold, rowid in zip(holds, rowids, strict=True)
                    if rowid
                ],
            )
        return [rowid is not None for rowid in rowids]

    def settle(self, holds: Sequence[Hold]) -> list[bool]:
        changed, gone, topics = [], [], set()
        with self._writing.use(write=True) as db:
            rowids = self._held(db, holds)
            for hold, rowid in zip(holds, rowids, strict=True):
                if rowid is None:
                    continue
                r = hold.record
                waits = r.state is State.QUEUED
                topics.add(r.queue if waits else ENDINGS)
                if waits or r.due or r.state is State.FAILED:
                    rank = -r.priority if waits else 0
                    changed.append((r.queue, r.state, rank, r.due, r.lapses, pack(r), rowid))
                else:
                    gone.append(rowid)
            db.executemany(
                "UPDATE taskhub_jobs SET queue = ?, state = ?, rank = ?, due = ?, token = NULL,"
                " lapses = ?, record = ? WHERE rowid = ?",
                changed,
            )
            db.execute(
                "DELETE FROM taskhub_jobs WHERE rowid IN (SELECT value FROM json_each(?))",
                (_array(gone),),
            )
        self._bells.ring(topics)
        return [rowid is not None for rowid in rowids]

    def listen(self, topics: Collection[str]) -> Listener:
        return self._bells.listen(topics)

    def counts(self) -> dict[str, Counts]:
        columns = ", ".join(
            f"(SELECT count(*) FROM taskhub_jobs WHERE {_QUEUE} AND {condition})"
            for condition in (_EXPIRED, *(_IS[State(name)] for name in Counts.__struct_fields__))
        )
        found = {}
        with self._reading.use() as db:
            for queue in self._queues(db):
                lapsed, queued, *rest = db.execute(f"SELECT {columns}", self._args(queue=queue)).get
                found[queue] = Counts(lapsed + queued, *rest)
        return {queue: counts for queue, counts in found.items() if counts.total}

    def browse(self, queue: str, state: State, offset: int, limit: int) -> list[Record]:
        args = self._args(queue=queue, offset=offset, limit=limit)
        if state is State.QUEUED:
            with self._writing.use(write=True) as db:
                self._return_expired(db, args)
        waiting = state in (State.QUEUED, State.SCHEDULED)
        with self._reading.use() as db:
            rows = db.execute(
                f"SELECT {_COLUMNS} FROM taskhub_jobs AS job WHERE {_QUEUE} AND {_IS[state]}"
                f" ORDER BY {'rank, due, id' if waiting else 'due DESC, id DESC'}"
                " LIMIT :limit OFFSET :offset",
                args,
            ).fetchall()
        return [_read(args["now"], *row) for row in rows]

    def lookup(self, ids: Sequence[str], hint: str | None = None) -> list[Record | None]:
        args = self._args(ids=_array(ids))
        with self._reading.use() as db:
            rows = db.execute(f"SELECT {_COLUMNS} FROM {_BY_ID}", args).fetchall()
        found = {row[0]: _read(args["now"], *row) for row in rows}
        return [found.get(id) for id in ids]

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._reading.use() as db:
            return [self._value(db, key) for key in keys]

    def swap(self, changes: Sequence[Change]) -> list[bool]:
        with self._writing.use(write=True) as db:
            matches = [self._value(db, change.key) == change.old for change in changes]
            made = [change for change, match in zip(changes, matches, strict=True) if match]
            db.executemany(
                "DELETE FROM taskhub_keys WHERE namespace = ? AND key = ?",
                [(self._namespace, c.key) for c in made if c.new is None],
            )
            db.executemany(
                "INSERT INTO taskhub_keys VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE"
                " SET expires = excluded.expires, value = excluded.value",
                [(self._namespace, c.key, c.expires, c.new) for c in made if c.new is not None],
            )
            db.execute(
                "DELETE FROM taskhub_keys WHERE rowid IN"
                " (SELECT rowid FROM taskhub_keys WHERE expires <= ? LIMIT ?)",
                (self._clock(), 2 * BATCH),
            )
        return matches

    def scan(self, prefix: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        with self._reading.use() as db:
            rows: list[Any] = db.execute(
                f"SELECT key, value FROM taskhub_keys WHERE {_LIVE_KEY}"
                f" AND key {'>' if after >= prefix else '>='} ? AND key < ? || x'ff'"
                " ORDER BY key LIMIT ?",
                (self._namespace, self._clock(), max(after, prefix), prefix, limit),
            ).fetchall()
        return rows

    def close(self) -> None:
        self._reading.close()
        self._writing.close()

    def _clock(self) -> float:
        return time.time()

    def _args(self, **args: Any) -> dict[str, Any]:
        return {"namespace": self._namespace, "now": self._clock(), **args}

    def _value(self, db: apsw.Connection, key: str) -> bytes | None:
        value: bytes | None = db.execute(
            f"SELECT value FROM taskhub_keys WHERE {_LIVE_KEY} AND key = ?",
            (self._namespace, self._clock(), key),
        ).get
        return value

    def _lease(self, db: apsw.Connection, rows: list[Any], token: str, seconds: float) -> None:
        db.execute(
            f"UPDATE taskhub_jobs SET {_LEASE} WHERE rowid IN (SELECT value FROM json_each(?3))",
            (self._clock() + seconds, token, _array(row[0] for row in rows)),
        )

    def _held(self, db: apsw.Connection, holds: Sequence[Hold]) -> list[int | None]:
        """The row of each hold whose lease is live."""
        rowids: dict[str, dict[str, int]] = {}
        for token, part in group_by(holds, lambda hold: hold.token).items():
            # As one row, since each row costs a wait for the GIL.
            found = db.execute(
                f"SELECT json_group_object(job.id, job.rowid) FROM {_BY_ID}"
                f" WHERE {_TOKEN} = :token AND due > :now",
                self._args(token=token, ids=_array([hold.record.id for hold in part])),
            )
            rowids[token] = json.decode(found.get)
        return [rowids[hold.token].pop(hold.record.id, None) for hold in holds]

    def _return_expired(self, db: apsw.Connection, args: dict[str, Any]) -> None:
        rows: list[Any] = db.execute(
            f"SELECT rowid, record, id FROM taskhub_jobs WHERE {_QUEUE} AND {_EXPIRED}", args
        ).fetchall()
        for rowid, data, id in rows:
            record = unpack(data, id, args["queue"])
            db.execute(
                "UPDATE taskhub_jobs SET state = 'queued', rank = ?, due = ?, token = NULL,"
                " lapses = lapses + 1 WHERE rowid = ?",
                (-record.priority, record.due, rowid),
            )

    def _next_due(self, db: apsw.Connection, args: dict[str, Any]) -> float | None:
        due: float | None = db.execute(
            f"SELECT min((SELECT min(due) FROM taskhub_jobs WHERE {_QUEUE}"
            " AND state = iif(key = 0, 'running', 'queued') AND rank = value AND due > :now))"
            f" FROM json_each('[0, {_RANKS}]')",
            args,
        ).get
        return due

    def _queues(self, db: apsw.Connection) -> Iterator[str]:
        """One seek for each queue, where DISTINCT would read every job."""
        following = "SELECT min(queue) FROM taskhub_jobs WHERE namespace = ? AND queue > ?"
        queue = ""
        while queue := db.execute(following, (self._namespace, queue)).get:
            yield queue

    def _sweep(self, db: apsw.Connection, now: float) -> None:
        """Forget ended jobs whose time is up: each second, or at each claim while behind.

        It covers every queue, because a job can end in one from which nobody claims any more.
        """
        if now < self._next_sweep:
            return
        allowance = 5 * BATCH
        for queue in self._queues(db):
            db.execute(
                "DELETE FROM taskhub_jobs WHERE rowid IN (SELECT rowid FROM taskhub_jobs"
                f" WHERE {_QUEUE} AND state IN ('succeeded', 'cancelled') AND rank = 0"
                " AND due <= :now LIMIT :limit)",
                self._args(queue=queue, limit=allowance),
            )
            if not (allowance := allowance - db.changes()):
                return
        self._next_sweep = now + 1


class Memory(SQLite):
    """`memory://`: a private database that is never synced, and is removed with its hub.

    It is a temporary file, not SQLite's `:memory:`, so that a worker's runners can reach it.
    """

    def __init__(self, url: str, namespace: str) -> None:
        folder = tempfile.mkdtemp(prefix="taskhub-")
        super().__init__(f"sqlite:///{quote(folder)}/memory.db?synchronous=off", namespace)
        self._remove = weakref.finalize(self, _remove, folder, os.getpid())
        self.skew = 0.0
        """Seconds that its clock is ahead, so that tests can skip time."""

    def _clock(self) -> float:
        return time.time() + self.skew

    def exists(self) -> bool:
        return True

    def close(self) -> None:
        super().close()
        self._remove()


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _array(items: Iterable[object]) -> str:
    return json.encode(list(items)).decode()


def _holds(rows: list[Any], queue: str, token: str) -> list[Hold]:
    holds = []
    for _, id, failed, lapses, data in rows:
        record = unpack(data, id, queue)
        record.state, record.lapses = State.FAILED if failed else State.QUEUED, lapses
        holds.append(Hold(record, queue, token))
    return holds


def _read(now: float, *row: Any) -> Record:
    id, queue, state, due, token, lapses, data = row
    record = unpack(data, id, queue)
    record.state, record.lapses = State(state), lapses
    if token and due > now:
        record.holder = token
    elif token:
        record.state = State.QUEUED
    return record
