"""Getting exactly as many messages as were asked for, from a server that is built to push them."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from heapq import nsmallest
from itertools import islice
from operator import attrgetter

from taskhub.backend import (
    BATCH,
    MAX_RECORD,
    FormatError,
    Hold,
    Record,
    State,
    Unavailable,
    new_id,
)
from taskhub_amqp.channel import Channel, Delivery
from taskhub_amqp.connection import PATIENCE
from taskhub_amqp.layout import FAILED
from taskhub_amqp.leases import Leases
from taskhub_amqp.messages import Job
from taskhub_amqp.topology import Part, Topology

_FIRST_FETCH = 16
"""Messages to ask of a part before their size is known."""

_GETS = 64
"""Messages to get from a quorum queue in one round trip. Each costs the server a commit."""

_SHARE = 0.1
"""The share of a lease that a claim on quorum queues may take, once it has `_GETS` messages.

A worker hands back a claim that took most of its lease, and would then ask for as many again.
"""

_SORTED = 10_000
"""Failed jobs to read and sort for a page, on a quorum queue: it reorders what is put back."""


class Claims:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._fitting: dict[Part, int] = {}

    def claim(
        self, leases: Leases, queue: str, limit: int, token: str, seconds: float
    ) -> list[Hold]:
        leases.expire()
        patience = _SHARE * seconds if self._topology.layout.quorum else math.inf
        while True:
            with _undone_on_error(leases.channel) as deliveries:
                deadline = time.monotonic() + patience
                for lane, size in self._topology.lanes([queue]).items():
                    if not _enough(deliveries, deadline):
                        deliveries += leases.kept(lane, limit - len(deliveries))
                        wanted = min(size.messages, limit - len(deliveries))
                        self._fetch(leases.channel, lane, wanted, deliveries, deadline)
                jobs = _readable(leases, queue, deliveries)
            if not _store_lapses(leases, jobs):
                return leases.grant(_told_apart(jobs), token, seconds) if jobs else []

    def browse(self, leases: Leases, queue: str, offset: int, limit: int) -> list[Record]:
        end, quorum = offset + limit, self._topology.layout.quorum
        span = max(end, _SORTED) if quorum else end
        with self._failed(leases, queue, span, set()) as jobs:
            records = (job.record for job in islice(jobs, span))
            first = nsmallest(end, records, key=attrgetter("due", "id")) if quorum else records
            return list(islice(first, offset, end))

    def take(
        self, leases: Leases, queue: str, ids: Sequence[str], token: str, seconds: float
    ) -> list[Hold]:
        wanted, found, taken = set(ids), dict[str, Job](), set[int]()
        with self._failed(leases, queue, len(wanted), taken) as jobs:
            while len(found) < len(wanted) and (job := next(jobs, None)):
                if job.record.id in wanted:
                    found.setdefault(job.record.id, job)
            taken.update(job.delivery.tag for job in found.values())
            return leases.grant(
                [found[id] for id in dict.fromkeys(ids) if id in found], token, seconds
            )

    @contextmanager
    def _failed(
        self, leases: Leases, queue: str, expected: int, taken: set[int]
    ) -> Iterator[Iterator[Job]]:
        """Read failed jobs, and put back those not `taken`. Readers take turns, to see them all."""
        topology, part, tags = self._topology, (queue, FAILED), list[int]()
        deadline = time.monotonic() + PATIENCE

        def read() -> Iterator[Job]:
            while ready := self._ready(part):
                if time.monotonic() > deadline:
                    raise Unavailable(f"{queue!r} has too many failed jobs to search")
                wanted = min(ready, BATCH, expected - len(tags) if len(tags) < expected else BATCH)
                with _undone_on_error(leases.channel) as deliveries:
                    self._fetch(leases.channel, part, wanted, deliveries)
                tags.extend(delivery.tag for delivery in deliveries)
                for delivery in deliveries:
                    job = leases.read(delivery, queue)
                    job.record.state = State.FAILED
                    yield job

        leases.expire()
        if FAILED not in topology.refresh().get(queue, ()):
            yield iter(())
            return
        with topology.turn():
            try:
                yield read()
            finally:
                self._put_back(leases.channel, part, [tag for tag in tags if tag not in taken])

    def _put_back(self, channel: Channel, part: Part, tags: list[int]) -> None:
        """Wait to see them back, as the server may answer the next reader before it sees a nack."""
        try:
            restored = self._ready(part) + len(tags)
        finally:
            channel.nack(tags)
        deadline = time.monotonic() + 2
        while self._ready(part) < restored and time.monotonic() < deadline:
            time.sleep(0.002)

    def _ready(self, part: Part) -> int:
        return self._topology.sizes([part])[part].messages

    def _fetch(
        self,
        channel: Channel,
        part: Part,
        wanted: int,
        inbox: list[Delivery],
        deadline: float = math.inf,
    ) -> None:
        """Add `wanted` messages to the inbox, or fewer if they are big, slow or taken by others."""
        goal = len(inbox) + wanted
        while len(inbox) < goal and not _enough(inbox, deadline):
            before = len(inbox)
            number = min(goal - before, self._fitting.get(part, _FIRST_FETCH))
            if self._topology.layout.quorum and part[1] != FAILED:
                # Slower, but a quorum queue keeps the messages of a cancelled consumer for as long
                # as that consumer's node is down.
                number = min(number, _GETS)
                inbox += channel.get(self._topology.layout.name(*part), number)
            else:
                self._consume(channel, part, number, inbox)
            if got := inbox[before:]:
                self._fitting[part] = 1 + MAX_RECORD * len(got) // (1 + _bytes(got))
            if len(got) < number:
                return

    def _consume(self, channel: Channel, part: Part, number: int, inbox: list[Delivery]) -> None:
        topology, goal = self._topology, len(inbox) + number
        # A quorum queue takes back a message that is still on its way at the cancel.
        lull = 0.05 if topology.layout.quorum else 0.003
        tag = channel.consume(topology.layout.name(*part), inbox.append, number)
        try:
            while True:
                before = len(inbox)
                if channel.wait(lambda: len(inbox) == goal, lull):
                    channel.cancel(tag)  # its prefetch is used up, so no more can come
                    return
                if len(inbox) == before and self._dry(channel, part, tag):
                    channel.cancel(tag, wait=True)
                    return
        except BaseException:
            with channel.connection.lock, suppress(Unavailable):
                channel.consumers.pop(tag, None)
                channel.cancel(tag)
            raise

    def _dry(self, channel: Channel, part: Part, tag: str) -> bool:
        channel.sync()
        return tag not in channel.consumers or not self._ready(part)


@contextmanager
def _undone_on_error(channel: Channel) -> Iterator[list[Delivery]]:
    deliveries: list[Delivery] = []
    try:
        yield deliveries
    except BaseException:
        with suppress(Unavailable):
            channel.nack([delivery.tag for delivery in deliveries])
        raise


def _bytes(deliveries: list[Delivery]) -> int:
    return sum([len(delivery.body) for delivery in deliveries])


def _enough(deliveries: list[Delivery], deadline: float) -> bool:
    late = len(deliveries) >= _GETS and time.monotonic() > deadline
    return late or _bytes(deliveries) > MAX_RECORD


def _readable(leases: Leases, queue: str, deliveries: list[Delivery]) -> list[Job]:
    """Messages of a newer format go back, and are an error once they are all that there is."""
    jobs, newer, refusal = [], [], None
    for delivery in deliveries:
        try:
            jobs.append(leases.read(delivery, queue))
        except FormatError as error:
            newer.append(delivery.tag)
            refusal = error
    if refusal and not jobs:
        raise refusal
    leases.channel.nack(newer)
    return jobs


def _store_lapses(leases: Leases, jobs: list[Job]) -> bool:
    """Count each redelivery, and say whether the jobs went back to be claimed again.

    `redelivered` cannot tell one lapse from two, so the count must be stored before the job runs.
    """
    lapsed = [job for job in jobs if job.delivery.redelivered]
    for job in lapsed:
        job.record.lapses += 1
    if lapsed:
        with suppress(Unavailable):  # during an alarm, to go on consuming is what matters
            leases.requeue(jobs)
            return True
    return False


def _told_apart(jobs: list[Job]) -> list[Job]:
    """Strangers need not make their message ids unique."""
    ids = set()
    for job in jobs:
        if job.details is not None:
            if job.record.id in ids and not job.record.enqueued:
                job.record.id = new_id()
            ids.add(job.record.id)
    return jobs
