"""The metrics of workers and queues, for Prometheus to scrape."""

from __future__ import annotations

import sys
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC, datetime
from typing import Generic, TypeVar
from wsgiref.simple_server import WSGIServer

from prometheus_client import CollectorRegistry, Counter, Histogram, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from taskhub import (
    Backlog,
    ConfigError,
    Event,
    Hub,
    JobInfo,
    Outcome,
    State,
    TaskhubError,
    Unsupported,
)

T = TypeVar("T")

MAX_NAMES = 200
"""Queues, and pairs of a queue and a task, that get series of their own."""
OTHER = "~other"
"""The label of the rest. No queue can have this name."""

_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600)
_STATES = (State.QUEUED, State.SCHEDULED, State.RUNNING, State.FAILED)
_PATIENCE = 3.0
"""How long a scrape waits for the backend: well within Prometheus's default limit of 10 s."""
_SEARCHED = 10_000
"""How far down the line to look for the oldest job, since a server pays for what it skips."""


def serve(hub: Hub, port: int, host: str = "127.0.0.1") -> WSGIServer:
    """Serve the metrics of the workers that this process goes on to run, from a thread."""
    registry = CollectorRegistry()
    registry.register(_Queues(hub))
    registry.register(_Outbox(hub._outboxes.last_backlog))
    outcomes = _Outcomes(registry)
    server = _listen(registry, port, host)
    hub.on_event(outcomes.count)
    return server


def serve_queues(hub: Hub, port: int, host: str = "127.0.0.1") -> WSGIServer:
    """Serve what the queues and the outbox hold, from a thread. This needs no worker."""
    return _listen(queue_registry(hub), port, host)


def queue_registry(hub: Hub) -> CollectorRegistry:
    """A registry of what the queues and the outbox hold, which each scrape reads anew."""
    registry = CollectorRegistry()
    registry.register(_Queues(hub))
    registry.register(_Outbox(_Patient(hub.outbox).read))
    return registry


def _listen(registry: CollectorRegistry, port: int, host: str) -> WSGIServer:
    try:
        return start_http_server(port, host, registry)[0]
    except (OSError, OverflowError, UnicodeError) as error:
        raise ConfigError(f"cannot serve metrics on {host}:{port}: {error}") from None


class _Patient(Generic[T]):
    """Reads on another thread, so that an outage cannot hang a scrape."""

    def __init__(self, read: Callable[[], T]) -> None:
        self._read, self._lock = read, threading.Lock()
        self._reading: Future[T] | None = None

    def read(self) -> T | None:
        """The answer, or None if the server gives none in time."""
        with self._lock:
            if self._reading is None or self._reading.done():
                self._reading = Future()
                threading.Thread(target=self._run, args=[self._reading], daemon=True).start()
            reading = self._reading
        with suppress(TaskhubError, TimeoutError):
            return reading.result(_PATIENCE)
        return None

    def _run(self, reading: Future[T]) -> None:
        try:
            reading.set_result(self._read())
        except Exception as error:
            reading.set_exception(error)


class _Names:
    """Admits the first names that it meets, since any producer can invent more."""

    def __init__(self) -> None:
        self._admitted: set[object] = set()

    def admit(self, name: object) -> bool:
        if len(self._admitted) < MAX_NAMES:
            self._admitted.add(name)
        return name in self._admitted


class _Outcomes:
    """What this worker has done."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, ["queue", "task"], registry=registry, buckets=_BUCKETS)

        self._names = _Names()
        self._total = Counter(
            "taskhub_outcomes",
            "How attempts ended.",
            ["queue", "task", "outcome"],
            registry=registry,
        )
        self._ran = histogram("taskhub_run_seconds", "How long attempts ran.")
        self._waited = histogram("taskhub_wait_seconds", "How long ready jobs waited to start.")

    def count(self, event: Event) -> None:
        if not event.queue:  # a group, whose members have been counted
            return
        unknown = event.error and event.error.error == "UnknownTask"
        labels = event.queue, OTHER if unknown else event.task
        if not self._names.admit(labels):
            labels = OTHER, OTHER
        self._total.labels(*labels, event.outcome.value).inc()
        if event.duration:
            self._ran.labels(*labels).observe(event.duration)
            if event.outcome in (Outcome.SUCCEEDED, Outcome.FAILED, Outcome.TIMEOUT):
                self._waited.labels(*labels).observe(event.waited)


class _Outbox(Collector):
    """What waits there. A worker goes on counting that while the backend is down."""

    def __init__(self, read: Callable[[], Backlog | None]) -> None:
        self._read = read

    def collect(self) -> Iterator[GaugeMetricFamily]:
        if backlog := self._read():
            for name, meaning, value in (
                ("jobs", "Committed jobs that are not yet relayed.", backlog.depth),
                ("oldest_job_seconds", "The age of the oldest of them.", backlog.age),
                ("refused_jobs", "Jobs that the backend would not take.", backlog.refused),
            ):
                yield GaugeMetricFamily(f"taskhub_outbox_{name}", meaning, value)


class _Queues(Collector):
    """What the backend holds."""

    def __init__(self, hub: Hub) -> None:
        self._hub, self._names, self._patient = hub, _Names(), _Patient(self._gauges)
        self._series: set[tuple[str, str]] = set()
        """A queue that has drained stays at zero, so that an autoscaler is not left without it."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        gauges = self._patient.read() or []
        yield GaugeMetricFamily("taskhub_up", "Whether the backend answered.", bool(gauges))
        yield from gauges

    def _gauges(self) -> list[GaugeMetricFamily]:
        depths = dict.fromkeys(sorted(self._series), 0)
        ages = GaugeMetricFamily(
            "taskhub_oldest_job_seconds", "The longest wait of a ready job.", labels=["queue"]
        )
        stats = self._hub.stats()
        for queue, counts in stats.items():
            label = queue if self._names.admit(queue) else OTHER
            for state in _STATES:
                depths[label, state] = depths.get((label, state), 0) + getattr(counts, state)
            if label != OTHER:
                with suppress(Unsupported):  # a broker without a store cannot show what waits
                    ages.add_metric([queue], _longest_wait(self._hub, queue, counts.queued))
        jobs = GaugeMetricFamily("taskhub_jobs", "Jobs in the backend.", labels=["queue", "state"])
        for labels, depth in depths.items():
            jobs.add_metric(labels, depth)
        groups = GaugeMetricFamily("taskhub_failed_groups", "Failed groups.", stats.failed_groups)
        meaning = "Ticks of schedules, and other work of taskhub's own, that wait for any worker."
        chores = GaugeMetricFamily("taskhub_ready_chores", meaning, stats.ready_chores)
        self._series.update(depths)
        return [jobs, groups, chores, ages]


def _longest_wait(hub: Hub, queue: str, queued: int) -> float:
    """The line is in order of priority, so the oldest job is the first of one of its priorities."""

    def at(place: int) -> JobInfo | None:
        return next(iter(hub.jobs(State.QUEUED, queue, offset=place, limit=1)), None)

    def rank(place: int) -> int:
        return -job.priority if (job := at(place)) else sys.maxsize

    places, place, longest = range(max(min(queued, _SEARCHED), 1)), 0, 0.0
    while place in places and (first := at(place)) and first.ready_at:
        longest = max(longest, (datetime.now(UTC) - first.ready_at).total_seconds())
        if rank(places[-1]) == -first.priority:
            break
        place = bisect_right(places, -first.priority, lo=place + 1, key=rank)
    return longest
