"""Waking idle workers, also for messages from publishers that have never heard of taskhub.

Only a consumer hears of a message, so one is set on each lane of a queue that is empty. It stops at
its first message, which `Leases` keeps briefly. A queue that has jobs is only ever measured.

Those consumers also show that a message is the next in its queue: the lanes before its own have
delivered nothing, and `News` has told of no new lane. Its claim then needs no round trip.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct
from pika import spec

from taskhub.backend import ENDINGS, ConfigError, Unavailable
from taskhub_amqp.channel import Delivery
from taskhub_amqp.channels import Consumer
from taskhub_amqp.layout import PLAIN, Part
from taskhub_amqp.leases import Leases
from taskhub_amqp.reports import Reports
from taskhub_amqp.topology import Topology

_RECHECK = 0.25
"""Seconds between looks for new lanes, lost connections, and jobs that were left unclaimed."""


class _Watch(Struct, frozen=True):
    """The consumer on one empty lane."""

    leases: Leases
    consumer: Consumer
    started: list[Any]
    """Empty until the server has added the consumer."""


class Listener:
    """A subscription to some queues, and perhaps to the endings of jobs."""

    def __init__(
        self,
        topology: Topology,
        reports: Reports,
        leases_of: Callable[[str], Leases],
        topics: Collection[str],
    ) -> None:
        self._topology, self._reports, self._leases_of = topology, reports, leases_of
        self._endings = ENDINGS in topics
        self._due = {topic: 0.0 for topic in topics if topic != ENDINGS}
        """When to look at each queue again."""
        self._consumers: dict[Part, _Watch] = {}
        self._editions: dict[str, tuple[Leases, int | None]] = {}
        """For each queue that was last found empty, the news as of which its lanes are watched."""
        self._is_asleep = False
        self._watched: set[str] = set()
        self._signalled: set[str] = set()
        self._changed = threading.Condition(threading.Lock())
        topology.ensure([(queue, PLAIN) for queue in self._due])
        if self._endings:
            reports.on_ending.add(self._on_ending)

    def wait(self, timeout: float) -> Collection[str]:
        """Return the topics signalled since the last call, waiting for the first."""
        deadline = time.monotonic() + timeout
        self._reports.flush()
        while True:
            if not self._signalled:
                self._look()
            with self._changed:
                now = time.monotonic()
                if not self._signalled and now < deadline:
                    self._sleep(min(deadline, now + _RECHECK, *self._due.values()) - now)
                if self._signalled or time.monotonic() >= deadline:
                    signalled, self._signalled = self._signalled, set()
                    return signalled

    def drained(self, queue: str) -> None:
        """A claim has emptied this queue, so it is worth watching again at once."""
        if self._due.get(queue) and queue not in self._watched:
            with self._changed:
                self._due[queue] = 0
                self._changed.notify()

    def close(self) -> None:
        """Cancel its consumers."""
        self._reports.on_ending.discard(self._on_ending)
        self._reports.flush()
        self._due = {}
        for lane in list(self._consumers):
            with suppress(Unavailable, ConfigError):
                self._stop(lane, wait=True)

    def _sleep(self, seconds: float) -> None:
        self._is_asleep = True
        try:
            self._changed.wait(seconds)
        finally:
            self._is_asleep = False

    def _look(self) -> None:
        self._topology.server.check()
        if self._endings:
            self._reports.resume()
        now = time.monotonic()
        if not (queues := [queue for queue, due in self._due.items() if due <= now]):
            return
        self._due.update(dict.fromkeys(queues, now + _RECHECK))
        # The news is read first, so that a lane which the measure misses changes it afterwards.
        editions = {queue: (each := self._leases_of(queue), each.news.edition) for queue in queues}
        unwatched = self._topology.lanes(queues, skip=self._watches)
        busy = {queue for (queue, _), size in unwatched.items() if size.messages}
        for lane in unwatched:
            if lane[0] in busy:
                self._watched.discard(lane[0])
                self._signal(lane[0])
            else:
                self._start(lane)
        for queue, (leases, edition) in editions.items():
            if queue in busy:
                self._editions.pop(queue, None)
                continue
            self._editions[queue] = leases, edition
            # In a cluster, one quorum queue's delivery can trail far behind another's.
            if edition is None and not self._topology.layout.quorum:
                leases.news.subscribe()
                if leases.news.edition is not None:
                    self._due[queue] = 0

    def _watches(self, lane: Part) -> bool:
        found = self._consumers.get(lane)
        return bool(found and found.leases is self._leases_of(lane[0]) and found.consumer.active)

    def _start(self, lane: Part) -> None:
        self._stop(lane)
        leases, name = self._leases_of(lane[0]), self._topology.layout.name(*lane)
        with leases.channels.with_room() as channel:
            tag = channel.consume(name, partial(self._receive, leases, lane), 1)
            [started] = channel.ask(spec.Channel.Flow(True))
            self._consumers[lane] = _Watch(leases, Consumer(channel, tag), started)
            self._watched.add(lane[0])

    def _stop(self, lane: Part, wait: bool = False) -> None:
        if found := self._consumers.pop(lane, None):
            found.consumer.cancel(wait)

    def _receive(self, leases: Leases, lane: Part, delivery: Delivery) -> None:
        leases.keep(lane, delivery, self._is_asleep and self._is_next(leases, lane))
        self._watched.discard(lane[0])
        self._signal(lane[0])
        found = self._consumers.get(lane)
        if found and found.leases is leases and found.consumer.channel.number == delivery.channel:
            del self._consumers[lane]
            found.consumer.channel.cancel_after(found.consumer.tag, delivery)

    def _is_next(self, leases: Leases, lane: Part) -> bool:
        """Whether a job in any lane before this one would have been delivered by now."""
        edition = leases.news.edition
        if edition is None or self._editions.get(lane[0]) != (leases, edition):
            return False
        for other in self._topology.known_lanes(lane[0]):
            if other == lane:
                return True
            watch = self._consumers.get(other)
            if not (watch and watch.leases is leases and watch.started and watch.consumer.active):
                break
        return False

    def _on_ending(self) -> None:
        self._signal(ENDINGS)

    def _signal(self, topic: str) -> None:
        with self._changed:
            self._signalled.add(topic)
            self._changed.notify()
