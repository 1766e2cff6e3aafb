"""Giving a long job a fresh delivery, through a queue that is out of reach of other workers.

What is left in that queue, when its holder dies or lets go, passes on to the front of the job's
lane. The queues are numbered, and each connection takes the first that is free.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count

from pika import spec

from taskhub.backend import new_id
from taskhub_amqp.channel import UNLIMITED, Delivery, Message
from taskhub_amqp.channels import Channels, Consumer
from taskhub_amqp.errors import Locked
from taskhub_amqp.layout import DUE, IN_TURN, exclusive
from taskhub_amqp.messages import header
from taskhub_amqp.storing import Outgoing
from taskhub_amqp.topology import Topology

_TICKET = "taskhub-ticket"

# An expiring queue drops its messages, so it must outlast any outage of the server.
_ARGUMENTS = IN_TURN | {"x-expires": 7 * 86_400_000}


class LongJobs:
    """The queue for the long jobs of one connection."""

    def __init__(self, topology: Topology, channels: Channels) -> None:
        self._topology, self._channels = topology, channels
        self._name = ""
        self._consumer: Consumer | None = None
        self._expected: dict[str, Callable[[Delivery], None]] = {}

    def redeliver(self, job: Outgoing, on_arrival: Callable[[Delivery], None]) -> None:
        """Send a copy. A quorum queue delivers it only once it is safely stored."""
        topology, server, home = self._topology, self._topology.server, (job.record.queue, job.part)
        content = job.content(server, server.frame_max(), {_TICKET: (ticket := new_id())})
        topology.ensure([home])
        if not (self._consumer and self._consumer.active):
            names = (topology.layout.shared(f"held.{number}") for number in count())
            self._name = next(filter(self._take, names))
        self._expected[ticket] = on_arrival
        server.tell([Message(self._name, topology.layout.name(*home), *content)], wait=False)

    def release(self, deliveries: Sequence[Delivery]) -> None:
        """Pass these on to their lanes."""
        self._channels.nack(deliveries, requeue=False)

    def _take(self, name: str) -> bool:
        """Become this queue's only consumer, if it has none."""
        server = self._topology.server
        [before] = self._topology.declare(self._topology.layout.timed(name, 250, DUE, _ARGUMENTS))
        if before.consumer_count:
            return False
        # A quorum queue counts only its active consumer, so two that came at once would each seem
        # to be alone. This lock decides between them, and lasts as long as the connection.
        try:
            self._channels.connection.call(exclusive(f"{name}.holder"))
        except Locked:
            return False
        exchange = spec.Exchange.Declare(0, name, "fanout", durable=True, auto_delete=True)
        server.call(exchange, spec.Queue.Bind(0, name, name))
        self._consumer = self._channels.consume(name, self._receive, UNLIMITED)
        self._consumer.channel.sync()
        return True

    def _receive(self, delivery: Delivery) -> None:
        if on_arrival := self._expected.pop(header(delivery, _TICKET), None):
            on_arrival(delivery)
        else:
            self.release([delivery])
