"""The broker protocols, put together from the parts in this package."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Collection, Generator, Sequence
from functools import partial
from weakref import WeakSet

from msgspec.structs import replace

from taskhub.backend import PAIRED, Claim, Counts, Hold, Record, State, Unsupported, pack
from taskhub_amqp.claims import Claims
from taskhub_amqp.counting import count
from taskhub_amqp.failed import Failed
from taskhub_amqp.layout import Layout
from taskhub_amqp.leases import Lease, Leases
from taskhub_amqp.listener import Listener
from taskhub_amqp.reconnecting import Reconnecting
from taskhub_amqp.reports import STORED_STATES, Report, Reports
from taskhub_amqp.server import Server
from taskhub_amqp.shortening import fitted
from taskhub_amqp.storing import Outgoing, store_jobs
from taskhub_amqp.table import Table
from taskhub_amqp.topology import Topology
from taskhub_amqp.url import Url

_USUAL_LEASE = 30.0

_SPARE = 1024
"""Bytes that a new job must leave free in its message, for its attempts and a short error."""


class RabbitMQ(Table):
    """A broker with reports and a small table. It is no store: it cannot find a job by its id."""

    def __init__(self, url: str, namespace: str) -> None:
        self._server = Server(Url(url))
        super().__init__(Topology(self._server, Layout(namespace, self._server.url.quorum)))
        self._reports = Reports(self._topology)
        self._claims = Claims(self._topology)
        self._failed = Failed(self._topology)
        self._by_heartbeat: dict[int, Reconnecting[Leases]] = {}
        self._last_lease: dict[str, float] = {}
        self._listeners: WeakSet[Listener] = WeakSet()

    def address(self) -> str:
        """The URL, with its files' paths made absolute."""
        return self._server.url.portable

    def now(self) -> float:
        """This machine's clock, once the server has answered."""
        # The clock is read before the round trip. Otherwise a slow server would put the core's
        # clock ahead, and delay every job.
        now = time.time()
        self._topology.refresh()
        return now

    def warnings(self) -> list[str]:
        """Say if this server's quorum queues can lose jobs."""
        if not self._server.url.quorum:
            return []
        version = self._server.control.get().version
        if [int(number) for number in re.findall(r"\d+", version)[:3]] > [4, 1, 0]:
            return []
        return [
            f"the quorum queues of RabbitMQ {version} can lose jobs if one failover closely "
            "follows another: upgrade to 4.2 or later"
        ]

    def put(self, records: Sequence[Record]) -> None:
        """Store waiting jobs, and follow them. If one is too large for the server, none is sent."""
        self._put(records, _SPARE)

    def put_owed(self, records: Sequence[Record]) -> None:
        """Like `put`, but a job that is too large is stored as failed, so that others can end."""
        self._put([fitted(self._server, record, partial(replace, record)) for record in records], 0)

    def claim(self, queue: str, limit: int, token: str, seconds: float) -> Claim:
        """Lease up to `limit` ready jobs, by priority and then by when they became ready."""
        self._last_lease[queue] = seconds
        holds = self._claims.claim(self._leases(seconds), queue, limit, token, seconds)
        if len(holds) < limit:
            for listener in list(self._listeners):
                listener.drained(queue)
        return Claim(holds)

    def extend(self, holds: Sequence[Hold], seconds: float, save: bool = False) -> list[bool]:
        """Extend the live leases. With `save`, report their records to whoever follows them."""
        extended = [False] * len(holds)
        for leases in self._open_leases():
            if not (found := _matches(leases.extend(holds, seconds))):
                continue
            leases.channels.sync([lease.delivery for _, lease in found])
            reports = []
            for at, lease in found:
                extended[at], record = True, holds[at].record
                if save and lease.reply:
                    report = Report(
                        record.id, State.RUNNING, pack(record), lease.key[1], lease.lapses
                    )
                    reports.append((lease.reply, report))
            self._reports.send(reports)
        return extended

    def settle(self, holds: Sequence[Hold]) -> list[bool]:
        """Store and report each job's outcome, and then acknowledge its delivery."""
        settled = [False] * len(holds)
        for leases in self._open_leases():
            if not (found := _matches(leases.remove(holds))):
                continue
            try:
                self._store_outcomes(leases, [(holds[at].record, lease) for at, lease in found])
            except BaseException:
                leases.restore(lease for _, lease in found)
                raise
            deliveries = [lease.delivery for _, lease in found]
            leases.channels.ack(deliveries)
            leases.channels.sync(deliveries)
            for at, _ in found:
                settled[at] = True
        return settled

    def listen(self, topics: Collection[str]) -> Listener:
        """Subscribe to queues, or to the endings of the jobs that this object has put."""
        self._server.check()

        def leases_of(queue: str) -> Leases:
            return self._leases(self._last_lease.get(queue, _USUAL_LEASE))

        listener = Listener(self._topology, self._reports, leases_of, topics)
        self._listeners.add(listener)
        return listener

    def counts(self) -> dict[str, Counts]:
        """Count the jobs in each queue that has any."""
        for leases in self._open_leases():
            leases.expire()
            leases.running.update()
        return count(self._topology)

    def browse(self, queue: str, state: State, limit: int) -> Generator[list[Record], None, None]:
        """Yield a queue's failed jobs in pages. Other readers of them wait until this is closed."""
        if state is not State.FAILED:
            raise Unsupported.without_store(f"listing {state} jobs")
        return self._failed.browse(self._leases(_USUAL_LEASE), queue, limit)

    def take(self, queue: str, ids: Sequence[str], token: str, seconds: float) -> list[Hold]:
        """Lease those of these jobs that are failed."""
        return self._failed.take(self._leases(seconds), queue, ids, token, seconds)

    def lookup(self, ids: Sequence[str], hint: str | None = None) -> list[Record | None]:
        """The latest news of jobs that this object has put."""
        return self._reports.lookup(ids)

    def close(self) -> None:
        """Give up every lease, and close every connection."""
        for listener in list(self._listeners):
            listener.close()
        for each in list(self._by_heartbeat.values()):
            if each.current:
                each.current.close()
        self._server.close()

    def _put(self, records: Sequence[Record], spare: int) -> None:
        reply = self._reports.queue
        jobs = [Outgoing(r, "" if r.holder == PAIRED else reply, packed=pack(r)) for r in records]
        # Follow the jobs before they are sent, since a report can come sooner than the confirm.
        if followed := [(job.record, job.packed) for job in jobs if job.reply]:
            self._reports.follow(followed)
        store_jobs(self._topology, jobs, spare)

    def _leases(self, seconds: float) -> Leases:
        # The server drops a connection after two to three silent heartbeats.
        heartbeat = min(max(math.ceil(seconds / 2), 1), 65535)
        if heartbeat not in self._by_heartbeat:
            make = partial(Leases, self._topology, self._reports, heartbeat)
            self._by_heartbeat.setdefault(heartbeat, Reconnecting(make))
        return self._by_heartbeat[heartbeat].get()

    def _open_leases(self) -> list[Leases]:
        self._server.check()
        current = (each.current for each in list(self._by_heartbeat.values()))
        return [leases for leases in current if leases and leases.alive]

    def _store_outcomes(self, leases: Leases, outcomes: list[tuple[Record, Lease]]) -> None:
        stored, queued = [], State.QUEUED
        waiting: list[tuple[str, Report]] = []
        ended: list[tuple[str, Report]] = []
        for record, lease in outcomes:
            if record.state in STORED_STATES:
                record = fitted(self._server, record, partial(leases.as_claimed, lease))
                unmoved = (
                    record.queue == lease.key[0] and (record.priority, record.due) == lease.place
                )
                stored.append(Outgoing(record, lease.reply, lease.delivery, returning=unmoved))
            if lease.reply:
                reports = waiting if record.state is queued else ended
                reports.append((lease.reply, Report.of_settled(record)))
        # A waiting job's report must precede its next holder's, and a failed job must be there to
        # be retried by the time that anyone hears of it.
        self._reports.send(waiting)
        store_jobs(self._topology, stored)
        self._reports.send(ended, wait=True)


def _matches(leases: list[Lease | None]) -> list[tuple[int, Lease]]:
    return [(at, lease) for at, lease in enumerate(leases) if lease]
