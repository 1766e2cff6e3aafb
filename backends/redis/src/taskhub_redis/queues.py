"""The queues of one namespace: their names, keys and channels."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from taskhub.backend import ENDINGS, Record, Unavailable
from taskhub_redis import large, pipelining, rows, scripts
from taskhub_redis.layout import namespace_key, queue_keys
from taskhub_redis.replicas import Wait
from taskhub_redis.server import Server

_PATIENCE = 10.0


class Queues:
    """Runs scripts on the queues of one namespace."""

    def __init__(self, server: Server, namespace: str) -> None:
        self._server, self._namespace = server, namespace
        self._directory = [namespace_key(namespace, "queues")]
        # Pub/sub ignores database numbers.
        self._channels = f"taskhub:{server.url.options.db}:{namespace}:"
        self._endings = self.channel(ENDINGS)
        self._sweeping = threading.Lock()
        self._unswept: list[str] = []
        self._next_sweep = time.monotonic() + 1

    def keys(self, queue: str) -> tuple[bytes, ...]:
        """The keys of a queue, in the order that scripts take them."""
        return queue_keys(self._namespace, queue)

    def channel(self, topic: str) -> bytes:
        """The pub/sub channel on which a topic is signalled."""
        return f"{self._channels}{topic}".encode()

    def signals(self, queue: str) -> tuple[bytes, bytes]:
        """The channels that a script which stores jobs takes first."""
        return self.channel(queue), self._endings

    def names(self) -> list[str]:
        """Every queue that has ever had a job, in order."""
        names: set[bytes] = set()
        cursor = None
        while cursor != b"0":
            cursor, some = self._server.run("directory", self._directory, cursor or 0)
            names.update(some)
        return sorted(name.decode() for name in names)

    def run(self, script: str, queue: str, *args: Any, wait: Wait | None = None) -> Any:
        """Run a script on the keys of one queue."""
        keys = queue_keys(self._namespace, queue)
        return self._server.run(script, keys, *args, wait=wait)

    def run_reclaiming(self, script: str, queue: str, *args: Any) -> Any:
        """Run a script that first returns expired leases, as often as that takes."""
        deadline = time.monotonic() + _PATIENCE
        while (reply := self.run(script, queue, *args)) is None:
            if time.monotonic() > deadline:
                raise Unavailable(f"the expired leases of {queue!r} are still being returned")
        return reply

    def store(self, script: str, queue: str, args: list[Any], wait: Wait | None = None) -> Any:
        """Run a script that stores jobs, and so signals listeners."""
        keys, args = self.keys(queue), [*self.signals(queue), *args]
        # In a move, an entry follows the name of the move and not its id.
        run = scripts.evaluate if script == "arrive" else large.write
        return self._server.request(keys[0], partial(run, script, keys, args), wait)

    def read_claimed(self, queue: str, ids: list[bytes], token: str) -> list[bytes | None]:
        """The large entries that a claim left out, or None for each whose lease has been lost."""
        keys = self.keys(queue)
        return list(self._server.request(keys[0], partial(large.read, keys, ids, token)))

    def add(self, script: str, queue: str, args: list[Any]) -> None:
        """Run a script that brings in jobs, which it does only once the queue can be found.

        The queue itself remembers that, and not this process, which may outlive the data.
        """
        wait = _wait(script)
        while not self.store(script, queue, args, wait=wait):
            self._server.run("register", self._directory, queue, wait=wait)
            self.run("open", queue)

    def put(self, script: str, queue: str, records: Sequence[Record]) -> None:
        """Store new jobs, in as many scripts as that takes."""
        left: Iterable[list[Any]]
        if len(records) > pipelining.PART:
            keys = self.keys(queue)
            send = partial(pipelining.send, script, keys, self.signals(queue), records)
            left = self._server.request(keys[0], send, _wait(script))
        else:
            left = map(rows.flat, rows.pages(rows.to_put(records)))
        for args in left:
            self.add(script, queue, args)

    def sweep(self) -> None:
        """Forget ended jobs, in one queue a second, since nobody may be claiming from it."""
        if time.monotonic() < self._next_sweep or not self._sweeping.acquire(blocking=False):
            return
        try:
            self._unswept = self._unswept or self.names()
            if self._unswept and not self.run("sweep", self._unswept[-1]):
                self._unswept.pop()
            self._next_sweep = time.monotonic() + 1
        except Unavailable:  # a node that is down must seldom hold up the queues of the others
            self._unswept, self._next_sweep = self._unswept[:-1], time.monotonic() + 60
        finally:
            self._sweeping.release()


def _wait(script: str) -> Wait:
    return Wait.ENQUEUE if script == "put" else Wait.STEP
