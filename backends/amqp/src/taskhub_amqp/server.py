"""The connections of one broker object, each made on first use and again after a failure."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any
from weakref import WeakSet

from msgspec import Struct
from pika import spec
from pika.amqp_object import Method

from taskhub.backend import MAX_RECORD, Unavailable
from taskhub_amqp.channel import Carrier, Channel, Delivery, Message
from taskhub_amqp.connection import SMALL, Connection
from taskhub_amqp.errors import Gone, TooLarge
from taskhub_amqp.reconnecting import Reconnecting
from taskhub_amqp.url import Url

ELECTION = 3.0
"""Seconds that a quorum queue may take to have a leader again."""

_HEARTBEAT = 10
_ALARM_PATIENCE = 3.0


class Size(Struct, frozen=True, gc=False):
    """What is in a queue. It is false for a queue that is empty and has no consumer."""

    messages: int
    consumers: int

    def __bool__(self) -> bool:
        return bool(self.messages or self.consumers)


class Server:
    """The connections to a server.

    A resource alarm blocks a connection that publishes, so everything else uses another one.
    """

    def __init__(self, url: Url) -> None:
        self.url = url
        self.control = Reconnecting(self.connect)
        self.probing = Reconnecting(self.connect)
        """For calls that hang, or end their connection, if a quorum queue has no leader."""
        self._publishing = Reconnecting(self.connect)
        self._confirming = Reconnecting(self.publisher)
        self._lock, self._closed = threading.Lock(), False
        self._connections: WeakSet[Connection] = WeakSet()

    def check(self) -> None:
        """Raise `Unavailable` after `close`."""
        if self._closed:
            raise Unavailable(f"this client of RabbitMQ at {self.url} has been closed")

    def connect(self, heartbeat: int = _HEARTBEAT) -> Connection:
        """Every connection is made here, so that none outlives `close`."""
        self.check()
        connection = Connection.open(self.url, heartbeat)
        with self._lock:
            if not (late := self._closed):
                self._connections.add(connection)
        if late:
            connection.close()
        self.check()
        return connection

    def call(self, *methods: Method) -> list[Any]:
        """Send declarations and the like in one round trip, and return their replies."""
        return self.control.get().call(*methods)

    def size(self, queue: str) -> Size | None:
        """What is in this queue, or None if there is no such queue."""
        try:
            [found] = self.call(spec.Queue.Declare(queue=queue, passive=True))
        except Gone:
            return None
        return Size(found.message_count, found.consumer_count)

    def room(self, size: int) -> int:
        """Return `size`, or the server's `max_message_size` if that is less.

        The server tells its limit only by closing the channel of a message that is over it. So a
        size that is new is first tried on a channel of its own, with a message that goes nowhere.
        """
        if size <= SMALL:
            return size
        connection = self._publishing.get()
        if size > connection.size_accepted and not connection.size_limit:
            tried = max(size, min(2 ** size.bit_length(), MAX_RECORD))
            try:
                self._send_nowhere(tried)
            except Unavailable:
                if not connection.size_limit:
                    raise
            else:
                connection.size_accepted = max(connection.size_accepted, tried)
        return min(size, connection.size_limit or size)

    def check_size(self, size: int) -> None:
        """Raise `TooLarge` if the server would refuse a message of this size."""
        if size > (limit := self.room(size)):
            raise TooLarge(
                f"this needs a message of {size:,} bytes, and the max_message_size of RabbitMQ at "
                f"{self.url} is {limit:,}: send less, or raise that setting"
            )

    def check_publishing(self) -> None:
        """Raise `Unavailable` during an alarm. The server tells only those who publish."""
        self._send_nowhere(0)

    def frame_max(self) -> int:
        """The largest frame that may be published. A larger one ends the connection."""
        return self._publishing.get().frame_max

    def publisher(self) -> Channel:
        """Open a channel in confirm mode."""
        connection = self._publishing.get()
        _sit_out_alarm(connection)
        return connection.channel(confirms=True)

    def publish(self, messages: Sequence[Message]) -> list[Message]:
        """Wait for the server to confirm them all, and return those that reached no queue."""
        self.check_size(max([len(message.body) for message in messages], default=0))
        deadline, unrouted = time.monotonic() + ELECTION * self.url.quorum, []
        while True:
            channel = self._confirming.get()
            refused = _offer(channel, messages)
            unrouted += channel.unrouted(messages)
            if not refused:
                return unrouted
            # If a channel first used a queue during an election, the server goes on sending its
            # messages to the old leader. So the channel is replaced.
            channel.retire()
            if time.monotonic() >= deadline:
                raise _refusal(self.url)
            # Send only the refused ones again. A caller would repeat them all, and make copies.
            messages = refused
            time.sleep(0.1)

    def tell(self, messages: Sequence[Message], wait: bool) -> list[Message]:
        """Publish where perhaps nobody listens. Through an alarm the messages wait in memory.

        With `wait`, return those that are known to have reached no queue.
        """
        if not messages:
            return []
        channel = self._confirming.get()
        connection = channel.connection
        if connection.blocked and connection.backlog >= 4 * MAX_RECORD:
            return []
        wait = wait and not connection.blocked
        receipt = channel.publish(messages, mandatory=wait)
        if not wait:
            return []
        channel.wait(lambda: not receipt.awaited or connection.blocked)
        return channel.unrouted(messages) + [messages[at] for at in receipt.refused]

    def close(self) -> None:
        """Close every connection, and make no more."""
        with self._lock:
            self._closed = True
        for connection in list(self._connections):
            connection.close()

    def _send_nowhere(self, size: int) -> None:
        with closing(self.publisher()) as channel:
            _offer(channel, [Message("", "taskhub:nowhere", b"\0\0", bytes(size))], mandatory=False)


def ask_leader(channel: Channel, queue: str) -> tuple[Size, Delivery | None]:
    """Measure a quorum queue that the server has called empty, as it does when it has no leader.

    Only a leader can hand out a message, so one is asked for. The channel then holds it.
    """
    taken = next(iter(channel.get(queue, 1)), None)
    [found] = channel.call(spec.Queue.Declare(queue=queue, passive=True))
    return Size(found.message_count + bool(taken), found.consumer_count), taken


def store(channel: Channel, messages: Sequence[Message]) -> None:
    """Publish and wait for the confirms."""
    if _offer(channel, messages):
        raise _refusal(channel.connection.url)


def _offer(channel: Channel, messages: Sequence[Message], mandatory: bool = True) -> list[Message]:
    """Publish, wait for the answers, and return the messages that were refused."""
    connection = channel.connection
    _sit_out_alarm(connection)
    receipt = channel.publish(messages, mandatory)
    while receipt.awaited:
        channel.wait(lambda: not receipt.awaited or connection.blocked)
        if receipt.awaited:
            _sit_out_alarm(connection)
    return [messages[at] for at in sorted(receipt.refused)]


def _refusal(url: Url) -> Unavailable:
    return Unavailable(f"RabbitMQ at {url} refused a message: its queue is full, or has no leader")


def _sit_out_alarm(connection: Carrier) -> None:
    """Wait briefly for an alarm to end, and then raise.

    Later calls fail at once, so that they send nothing that might be stored after the alarm.
    """
    if connection.blocked:
        left = connection.blocked_since + _ALARM_PATIENCE - time.monotonic()
        connection.wait(lambda: not connection.blocked, left)
    if connection.blocked:
        raise connection.complaint()
