"""Showing how many jobs a connection holds, as consumers that vanish when it does."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping

from taskhub_amqp.channels import Channels, Consumer
from taskhub_amqp.connection import Connection
from taskhub_amqp.layout import RUNNING, Part
from taskhub_amqp.topology import Topology

_MANY = 32
_LAG = 0.25
"""Seconds between updates while `_MANY` jobs or more come and go. Each change costs a consumer."""


class RunningCounts:
    """Keeps the consumers of the `running` queues in step with what `held` returns."""

    def __init__(
        self, topology: Topology, connection: Connection, held: Callable[[], Mapping[str, int]]
    ) -> None:
        self._topology, self._connection, self._held = topology, connection, held
        self._channels: Channels | None = None
        self._consumers: dict[Part, list[Consumer]] = {}
        self._lock = threading.Lock()
        self._seen: Mapping[str, int] = {}
        self._shown: Mapping[str, int] = {}
        self._shown_at = 0.0

    def follow(self) -> bool:
        """Like `update`, but return False instead while large counts are still changing."""
        before, held, shown = self._seen, self._held(), self._shown
        self._seen = held
        differing = [q for q in {*held, *shown} if held.get(q) != shown.get(q)]
        large = all(min(held.get(q, 0), shown.get(q, 0)) >= _MANY for q in differing)
        if large and held != before and time.monotonic() < self._shown_at + _LAG:
            return False
        self.update()
        return True

    def update(self) -> None:
        """Bring the server up to date, and return when it is."""
        with self._lock:
            wanted: dict[Part, int] = dict.fromkeys(self._consumers, 0)
            held = self._held()
            for queue, left in held.items():
                for part, weight in RUNNING.items():
                    number, left = divmod(left, weight)
                    if number:
                        wanted[queue, part] = number
            if wanted:
                self._show(wanted)
            self._shown, self._shown_at = held, time.monotonic()

    def _show(self, wanted: dict[Part, int]) -> None:
        self._topology.ensure(wanted)
        if self._channels and self._channels.error:
            self._channels.close()
            self._channels = None
        channels = self._channels = self._channels or Channels(self._connection)
        changed = False
        for part, number in wanted.items():
            consumers = [each for each in self._consumers.get(part, ()) if each.active]
            self._consumers[part] = consumers
            changed |= len(consumers) != number
            while len(consumers) > number:
                consumers.pop().cancel()
            while len(consumers) < number:
                name = self._topology.layout.name(*part)
                consumers.append(channels.consume(name, lambda _: None, 1))
            if not consumers:
                del self._consumers[part]
        if changed:
            channels.sync()
