"""Connections to one database file, safe across threads, processes and forks."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import apsw

from taskhub.backend import FORMAT, ConfigError, Unavailable, check_format

_PATIENCE = 15.0
_PERMANENT = (apsw.CantOpenError, apsw.NotADBError, apsw.ReadOnlyError, apsw.CorruptError)


class Database:
    """A connection, which one thread at a time has."""

    def __init__(self, path: Path, durable: bool) -> None:
        self._path, self._durable = path, durable
        self._lock = threading.Lock()
        self._connection: apsw.Connection | None = None
        self._synchronous = ""
        self._busy_since = 0.0
        with _registry:
            _databases.add(self)

    @contextmanager
    def use(self, write: bool = False, synced: bool = True) -> Iterator[apsw.Connection]:
        """With `write`, the block is a transaction. One not `synced` is by the next that is."""
        if not self._lock.acquire(timeout=_PATIENCE):
            raise Unavailable(f"the SQLite database {self._path} is locked")
        try:
            connection = self._connection or self._connect()
            if write:
                level = "off" if not self._durable else "full" if synced else "normal"
                if level != self._synchronous:
                    connection.execute(f"PRAGMA synchronous = {level}")
                    self._synchronous = level
                connection.execute("BEGIN IMMEDIATE")
            yield connection
            if write:
                connection.execute("COMMIT")
        except BaseException as error:
            self._disconnect()  # which rolls back
            if not isinstance(error, apsw.Error):
                raise
            kind = ConfigError if isinstance(error, _PERMANENT) else Unavailable
            raise kind(f"cannot use the SQLite database {self._path}: {error}") from None
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close(force=True)

    def _connect(self) -> apsw.Connection:
        self._connection = connection = apsw.Connection(str(self._path))
        connection.set_busy_handler(self._wait)
        connection.pragma("page_size", 2048)  # of a new file: a lone enqueue writes three pages
        tries = 0
        while True:
            try:
                connection.pragma("journal_mode", "wal")
                break
            except apsw.BusyError:  # SQLite does not call the busy handler for this switch
                if not self._wait(tries):
                    raise
                tries += 1
        self._synchronous = "full" if self._durable else "off"
        connection.pragma("synchronous", self._synchronous)
        connection.pragma("temp_store", "memory")
        connection.pragma("wal_autocheckpoint", 2000)
        connection.pragma("journal_size_limit", 64 * 2**20)
        if not connection.table_exists("main", "taskhub_format"):
            connection.execute(
                f"BEGIN IMMEDIATE; {Path(__file__).with_name('schema.sql').read_text()}"
                f"INSERT INTO taskhub_format SELECT {FORMAT}"
                " WHERE NOT EXISTS (SELECT 1 FROM taskhub_format); COMMIT"
            )
        check_format(connection.execute("SELECT version FROM taskhub_format").get, str(self._path))
        return connection

    def _wait(self, tries: int) -> bool:
        # SQLite's own handler backs off to 100 ms, which lets one busy writer starve the others.
        if tries == 0:
            self._busy_since = time.monotonic()
        time.sleep(min(0.0001 * (tries + 1), 0.002))
        return time.monotonic() - self._busy_since < _PATIENCE


# A child that inherits a connection believes that it holds its parent's file locks, even on new
# connections, and so can corrupt the file. Therefore none is open while the process forks.
_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_registry = threading.Lock()
_suspended: list[Database] = []


def _before_fork() -> None:
    _registry.acquire()
    _suspended.extend(_databases)
    for database in _suspended:
        database._lock.acquire()
        database._disconnect()


def _after_fork() -> None:
    while _suspended:
        _suspended.pop()._lock.release()
    _registry.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
