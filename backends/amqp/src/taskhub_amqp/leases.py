"""Leases, which are deliveries that have not been acknowledged.

A holder that dies loses them with its connection, and one that freezes, with its heartbeat. One
that merely runs out of time gives them up itself, from the thread here.
"""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from msgspec import Struct

from taskhub.backend import ConfigError, FormatError, Hold, Record, State, Unavailable
from taskhub_amqp.channel import Delivery, Message
from taskhub_amqp.channels import Channels
from taskhub_amqp.errors import TooLarge
from taskhub_amqp.layout import Part
from taskhub_amqp.long_jobs import LongJobs
from taskhub_amqp.messages import Job, decode
from taskhub_amqp.news import News
from taskhub_amqp.reports import Report, Reports
from taskhub_amqp.running import RunningCounts
from taskhub_amqp.storing import Outgoing, return_to_front
from taskhub_amqp.topology import Topology

ERRORS = (Unavailable, ConfigError, FormatError)

_KEEP = 0.1
"""Seconds that a listener's message waits for a claim."""

_FRESH = 0.005
"""Seconds for which such a message is as good as the reply to a claim, if it was next in line."""

_REST = 0.02
"""Seconds between rounds of upkeep, so that fast jobs pay for none."""

_HEAD_START = 0.002
"""Seconds of that rest that come after a change, so that upkeep does not delay the job's start."""

# On Python 3.11, naming an enum's member is as slow as a call.
_RUNNING, _FAILED = State.RUNNING, State.FAILED

Key = tuple[str, str, str]
"""A queue, a token and a job's id."""


class Lease(Struct, gc=False, eq=False):
    """One held job."""

    key: Key
    delivery: Delivery
    reply: str
    place: tuple[int, float] | None
    """The priority and `due` that it was claimed with. None for a failed job."""
    lapses: int
    until: float
    delivered: float
    is_long: bool = False
    """Whether its delivery is now from `LongJobs`."""


class Leases:
    """The leases of one connection. They are guarded by its lock, and end when it does."""

    def __init__(self, topology: Topology, reports: Reports, heartbeat: int) -> None:
        self._topology, self._reports = topology, reports
        self._connection = topology.server.connect(heartbeat)
        self.lock = self._connection.lock
        self.channels = Channels(self._connection)
        self.running = RunningCounts(topology, self._connection, self._count)
        self.news = News(topology.layout, self.channels)
        self._long_jobs = LongJobs(topology, self.channels)
        self._move_after = min(2 * heartbeat, topology.server.url.consumer_timeout / 2)
        self._held: dict[Key, list[Lease]] = {}  # a fault can put one id in a queue twice
        self._kept: dict[Part, list[tuple[float, Delivery]]] = {}
        self._next_up: dict[str, tuple[float, Part]] = {}
        self._next_expiry = math.inf
        self._changed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="taskhub-amqp-leases", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        """Whether the server still counts these jobs as ours."""
        if error := self.channels.error:
            self._connection.fail(error)
        return self._connection.alive

    def read(self, delivery: Delivery, queue: str) -> Job:
        """Decode a delivery from this queue."""
        return decode(delivery, queue, self._topology.server.url)

    def as_claimed(self, lease: Lease) -> Record:
        """The record that a lease began with."""
        record = self.read(lease.delivery, lease.key[0]).record
        record.id = lease.key[2]
        return record

    def keep(self, lane: Part, delivery: Delivery, is_next: bool) -> None:
        """Keep what a listener received, for the claim that usually follows."""
        now = time.monotonic()
        self._kept.setdefault(lane, []).append((now + _KEEP, delivery))
        if is_next:
            self._next_up[lane[0]] = now + _FRESH, lane
        self._touch()

    def next_up(self, queue: str) -> list[Delivery]:
        """Hand over the message that has just come, if it is known to be the queue's next."""
        with self.lock:
            until, lane = self._next_up.pop(queue, (0.0, (queue, "")))
            is_alone = all(other == lane or other[0] != queue for other in self._kept)
            return self.kept(lane, 1) if is_alone and time.monotonic() < until else []

    def kept(self, lane: Part, limit: int) -> list[Delivery]:
        """Hand over up to `limit` of the messages that `keep` was given."""
        with self.lock:
            self._next_up.pop(lane[0], None)
            waiting = self._kept.pop(lane, [])
            if waiting[limit:]:
                self._kept[lane] = waiting[limit:]
        return [delivery for _, delivery in waiting[:limit]]

    def requeue(self, jobs: Sequence[Job]) -> None:
        """Put jobs back at the front as new messages, since a redelivery stands for a lapse."""
        return_to_front(self._topology, jobs)
        self.channels.ack([job.delivery for job in jobs])

    def put_back(self, name: str, deliveries: Sequence[Delivery]) -> None:
        """Return messages that were only read, unchanged, to the AMQP queue of this name."""
        if not self.swap_for_copies(name, deliveries):
            self.channels.nack(deliveries)

    def swap_for_copies(self, name: str, deliveries: Sequence[Delivery]) -> bool:
        """Put copies at the back of a quorum queue, where a policy may drop what is often returned.

        False, with the deliveries still held, on a classic queue or if the server takes no copies.
        """
        if self._topology.layout.quorum:
            copies = [Message("", name, each.properties, each.body) for each in deliveries]
            with suppress(Unavailable, ConfigError):
                if not self._topology.server.publish(copies):
                    self.channels.ack(deliveries)
                    return True
        return False

    def grant(
        self, jobs: Sequence[Job], token: str, seconds: float, urgent: bool = False
    ) -> list[Hold]:
        """Begin a lease on each of these jobs. If `urgent`, return before reporting that."""
        now, holds, reports = time.monotonic(), [], []
        with self.lock:
            for job in jobs:
                r = job.record
                key = (r.queue, token, r.id)
                place = None if r.state is _FAILED else (r.priority, r.due)
                lease = Lease(key, job.delivery, job.reply, place, r.lapses, now + seconds, now)
                self._held.setdefault(key, []).append(lease)
                holds.append(Hold(r, r.queue, token, job.details))
                if job.reply:
                    reports.append((job.reply, Report(r.id, _RUNNING, None, token, r.lapses)))
            self._touch(now + seconds)
        (self._reports.postpone if urgent else self._reports.send)(reports)
        return holds

    def extend(self, holds: Sequence[Hold], seconds: float) -> list[Lease | None]:
        """Make the live leases of these holds end `seconds` from now, and return them."""
        now = time.monotonic()
        with self.lock:
            leases = [self._find(hold, now) for hold in holds]
            for lease in filter(None, leases):
                lease.until = now + seconds
            self._touch(now + seconds)
        return leases

    def remove(self, holds: Sequence[Hold]) -> list[Lease | None]:
        """Take these holds' live leases for settling, so that the upkeep thread leaves them."""
        now, leases = time.monotonic(), []
        with self.lock:
            for hold in holds:
                leases.append(lease := self._find(hold, now))
                if lease:
                    self._drop(lease)
            self._touch()
        return leases

    def restore(self, leases: Iterable[Lease]) -> None:
        """Undo `remove`."""
        with self.lock:
            for lease in leases:
                self._held.setdefault(lease.key, []).append(lease)
                self._touch(lease.until)

    def expire(self) -> None:
        """Give up the jobs whose leases have run out."""
        now = time.monotonic()
        if now < self._next_expiry:
            return
        with self.lock:
            over = [lease for lease in self._all() if lease.until <= now]
            for lease in over:
                self._drop(lease)
            self._next_expiry = min((lease.until for lease in self._all()), default=math.inf)
        # The reports go first, or they might follow those of the next holder.
        self._reports.send(
            (x.reply, Report(x.key[2], State.QUEUED if x.place else State.FAILED, lapses=x.lapses))
            for x in over
            if x.reply
        )
        self.channels.nack([lease.delivery for lease in over if not lease.is_long])
        self._long_jobs.release([lease.delivery for lease in over if lease.is_long])
        self.channels.sync([lease.delivery for lease in over])

    def close(self) -> None:
        """Give up every job, and end the connection."""
        with suppress(*ERRORS):
            self._give_back(math.inf)
            # The server answers a channel's close only after it has requeued the jobs, which is not
            # so for a connection's.
            self.channels.close()
        self._connection.close()
        self._changed.set()
        self._thread.join()

    def _find(self, hold: Hold, now: float) -> Lease | None:
        for lease in self._held.get((hold.queue, hold.token, hold.record.id), ()):
            if lease.until > now:
                return lease
        return None

    def _drop(self, lease: Lease) -> None:
        twins = self._held[lease.key]
        twins.remove(lease)
        if not twins:
            del self._held[lease.key]

    def _all(self) -> list[Lease]:
        with self.lock:
            return [lease for twins in self._held.values() for lease in twins]

    def _count(self) -> Counter[str]:
        with self.lock:
            kept = (queue for (queue, _), waiting in self._kept.items() for _ in waiting)
            return Counter([lease.key[0] for lease in self._all()]) + Counter(kept)

    def _touch(self, expiry: float = math.inf) -> None:
        self._next_expiry = min(self._next_expiry, expiry)
        if not self._changed.is_set():
            self._changed.set()

    def _run(self) -> None:
        while self.alive:
            time.sleep(_HEAD_START)
            self._changed.clear()
            self._reports.flush()
            with suppress(*ERRORS):
                self.expire()
            with suppress(*ERRORS):
                self._give_back(time.monotonic())
                self._move_old()
            with suppress(*ERRORS):
                if not self.running.follow():
                    self._changed.set()
            time.sleep(_REST - _HEAD_START)
            if not self._kept:
                self._changed.wait(min(self._next_expiry - time.monotonic(), 0.25))

    def _give_back(self, now: float) -> None:
        with self.lock:
            lanes = [lane for lane, waiting in self._kept.items() if waiting[0][0] <= now]
            unwanted = [(lane, d) for lane in lanes for _, d in self._kept.pop(lane)]
        for lane, delivery in unwanted:
            try:
                job = self.read(delivery, lane[0])
                job.record.lapses += delivery.redelivered
                self.requeue([job])
            except ERRORS:
                self.put_back(self._topology.layout.name(*lane), [delivery])

    def _move_old(self) -> None:
        """Swap each old delivery for a new one, before the server's `consumer_timeout` ends it."""
        now = time.monotonic()
        for lease in self._all():
            if lease.delivered + self._move_after <= now:
                record = self.as_claimed(lease)
                record.lapses = lease.lapses + bool(lease.place)
                record.state = State.QUEUED if lease.place else State.FAILED
                copy = Outgoing(record, lease.reply, lease.delivery, returning=True)
                with suppress(TooLarge):  # it then has until the server's timeout
                    self._long_jobs.redeliver(copy, partial(self._swap, lease))
                lease.delivered = now

    def _swap(self, lease: Lease, fresh: Delivery) -> None:
        spare = fresh
        if lease in self._held.get(lease.key, ()):
            spare, lease.delivery, lease.is_long = lease.delivery, fresh, True
        self.channels.ack([spare])
