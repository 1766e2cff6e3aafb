"""One connection, on which every statement is a transaction and a round trip, with a deadline."""

from __future__ import annotations

import time
from collections.abc import Sequence
from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector
from typing import Any

import psycopg
from psycopg.errors import OperationalError, ProgrammingError, error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

from taskhub_postgres.url import Url

Parameters = Sequence[bytes | None]

_OLDEST = 13
_SETTINGS = {
    "default_transaction_isolation": "'read committed'",
    "synchronous_commit": ("coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on')"),
    "lock_timeout": "'0'",
    # A queue's size swings too fast for statistics, so the planner is left no plan but the indexes.
    "plan_cache_mode": "'force_generic_plan'",
    "enable_seqscan": "'off'",
    "enable_bitmapscan": "'off'",
    "enable_sort": "'off'",
    "enable_hashjoin": "'off'",
    "enable_mergejoin": "'off'",
    "max_parallel_workers_per_gather": "'0'",
    "jit": "'off'",
}


class Link:
    """Used by one thread at a time. After any error it must be closed.

    A direct connection is set up once, and prepares its statements. Through a pooler, the next
    transaction may be on another of the server's connections, so each brings its own settings and
    leaves nothing behind.
    """

    def __init__(self, url: Url, options: dict[str, Any], deadline: float) -> None:
        self._connection = psycopg.connect(autocommit=True, **options)
        self._pq = self._connection.pgconn
        self._selector = DefaultSelector()
        self._prepared: dict[bytes, bytes] = {}
        try:
            self._selector.register(self._pq.socket, EVENT_READ)
            self._check_server()
            # A pooler makes up the process id that it gives its clients.
            pid = self.script("SELECT pg_backend_pid()", deadline).get_value(0, 0)
            self.pooled = url.pooled or pid != b"%d" % self._pq.backend_pid
            self._set_up = _settings(url.timeout, local=self.pooled).encode()
            if not self.pooled:
                self.script(self._set_up.decode(), deadline)
        except BaseException:
            self.close()
            raise

    def query(self, sql: bytes, parameters: Parameters, deadline: float) -> PGresult:
        """Run one statement, with parameters and results in binary."""
        pq, binary = self._pq, [1] * len(parameters)
        parameters = list(parameters)  # psycopg 3.2 takes no other sequence
        if self.pooled:
            pq.enter_pipeline_mode()
            pq.send_query_params(b"BEGIN ISOLATION LEVEL READ COMMITTED", None)
            pq.send_query_params(self._set_up, None)
            pq.send_query_params(sql, parameters, None, binary, 1)
            pq.send_query_params(b"COMMIT", None)
            pq.pipeline_sync()
            results = [self._answer(deadline) for _ in range(4)]
            self._next_result(deadline)  # the end of the pipeline
            pq.exit_pipeline_mode()
            return results[2]
        if (name := self._prepared.get(sql)) is None:
            name = self._prepared[sql] = b"taskhub%d" % len(self._prepared)
            pq.send_prepare(name, sql)
            self._answer(deadline)
        pq.send_query_prepared(name, parameters, binary, 1)
        return self._answer(deadline)

    def script(self, sql: str, deadline: float) -> PGresult:
        """Run statements as they are, and return the last one's result, in text."""
        self._pq.send_query(sql.encode())
        return self._answer(deadline)

    def notifications(self, timeout: float) -> list[str]:
        """The payloads that have come, after waiting up to `timeout` for the first."""
        heard = list(iter(self._pq.notifies, None))
        if not heard and self._selector.select(timeout):
            self._pq.consume_input()
            heard = list(iter(self._pq.notifies, None))
        return [each.extra.decode(errors="replace") for each in heard]

    def is_open(self) -> bool:
        """Whether the server has not hung up since the last statement. It waits for nothing."""
        try:
            self._pq.consume_input()  # its farewell, if it sent one
            self._pq.consume_input()
        except OperationalError:
            return False
        return True

    def close(self) -> None:
        """Close the socket, without waiting for the server."""
        self._selector.close()
        self._connection.close()

    def _check_server(self) -> None:
        if self._pq.server_version < _OLDEST * 10_000:
            raise ProgrammingError(f"taskhub needs PostgreSQL {_OLDEST} or newer")
        encoding = (self._pq.parameter_status(b"server_encoding") or b"UTF8").decode()
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise ProgrammingError(f"the database's encoding is {encoding}, and taskhub needs UTF8")

    def _answer(self, deadline: float) -> PGresult:
        """The last result of what was sent, once the server has nothing more to say of it."""
        results = []
        while (result := self._next_result(deadline)) is not None:
            if result.status == ExecStatus.FATAL_ERROR:
                raise error_from_result(result)
            results.append(result)
        return results[-1]

    def _next_result(self, deadline: float) -> PGresult | None:
        pq = self._pq
        if pq.flush():
            self._selector.modify(pq.socket, EVENT_READ | EVENT_WRITE)
            while pq.flush():
                self._wait(deadline)
            self._selector.modify(pq.socket, EVENT_READ)
        while pq.is_busy():
            self._wait(deadline)
        return pq.get_result()

    def _wait(self, deadline: float) -> None:
        if not self._selector.select(deadline - time.monotonic()):
            raise OperationalError("the server did not answer in time")
        # libpq reads a few kilobytes at a time, and each wait in between would give up the GIL.
        for _ in range(32):
            self._pq.consume_input()
            if not self._pq.is_busy():
                break


def _settings(timeout: float, local: bool) -> str:
    """A statement that overrides the defaults of the role, the database and the server."""
    settings = _SETTINGS | {"statement_timeout": f"'{1000 * timeout:.0f}'"}
    if not local:  # frees the locks of a client that has stopped reading its answer
        settings["tcp_user_timeout"] = settings["statement_timeout"]
    calls = (f"set_config('{name}', {value}, {local})" for name, value in settings.items())
    return f"SELECT {', '.join(calls)}"
