"""Claiming: the lanes of a queue in order, with each lapse counted before its job runs again."""

from __future__ import annotations

import math
import time
from contextlib import suppress

from taskhub.backend import FormatError, Hold, Unavailable, new_id
from taskhub_amqp.channel import Delivery
from taskhub_amqp.errors import TooLarge
from taskhub_amqp.fetching import Fetcher, enough, undone_on_error
from taskhub_amqp.leases import Leases
from taskhub_amqp.messages import Job, routing_key
from taskhub_amqp.topology import Topology

_SHARE = 0.1
"""The share of a lease that a claim on quorum queues may take, once it has made one full fetch.

A worker hands back a claim that took most of its lease, and would then ask for as many again.
"""


class Claims:
    """Makes the claims of one broker object."""

    def __init__(self, topology: Topology) -> None:
        self._topology, self._fetcher = topology, Fetcher(topology)

    def claim(
        self, leases: Leases, queue: str, limit: int, token: str, seconds: float
    ) -> list[Hold]:
        """Lease up to `limit` of the queue's ready jobs."""
        leases.expire()
        patience = _SHARE * seconds if self._topology.layout.quorum else math.inf
        while True:
            arrived = leases.next_up(queue) if limit == 1 else []
            jobs = _readable(leases, queue, arrived or self._fetch(leases, queue, limit, patience))
            if not _store_lapses(leases, jobs):
                break
        return leases.grant(_told_apart(jobs), token, seconds, urgent=bool(arrived)) if jobs else []

    def _fetch(self, leases: Leases, queue: str, limit: int, patience: float) -> list[Delivery]:
        """Measure the queue's lanes, and take from them in order."""
        with undone_on_error(leases.channels) as deliveries:
            deadline = time.monotonic() + patience
            for lane, size in self._topology.lanes([queue]).items():
                if not enough(deliveries, deadline):
                    deliveries += leases.kept(lane, limit - len(deliveries))
                    wanted = min(size.messages, limit - len(deliveries))
                    self._fetcher.fetch(leases.channels, lane, wanted, deliveries, deadline)
        return deliveries


def _readable(leases: Leases, queue: str, deliveries: list[Delivery]) -> list[Job]:
    """Decode the deliveries, and return those of a newer format to the queue.

    If every one is of a newer format, raise `FormatError`.
    """
    jobs, newer, refusal = [], [], None
    for delivery in deliveries:
        try:
            jobs.append(leases.read(delivery, queue))
        except FormatError as error:
            newer.append(delivery)
            refusal = error
    for delivery in newer:
        leases.put_back(routing_key(delivery), [delivery])
    if refusal and not jobs:
        raise refusal
    return jobs


def _store_lapses(leases: Leases, jobs: list[Job]) -> bool:
    """Count each redelivery, and say whether the jobs went back to be claimed again.

    `redelivered` cannot tell one lapse from two, so the count must be stored before the job runs.
    """
    lapsed = [job for job in jobs if job.delivery.redelivered]
    for job in lapsed:
        job.record.lapses += 1
    if lapsed:
        with suppress(Unavailable, TooLarge):  # to go on consuming matters more than the count
            leases.requeue(jobs)
            return True
    return False


def _told_apart(jobs: list[Job]) -> list[Job]:
    """Give new ids to other programs' messages that repeat an id within this claim."""
    ids = set()
    for job in jobs:
        if job.details is not None:
            if job.record.id in ids and not job.record.enqueued:
                job.record.id = new_id()
            ids.add(job.record.id)
    return jobs
