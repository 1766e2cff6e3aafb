"""The connections of one broker object, each made on first use and again after a failure."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from taskhub.backend import MAX_RECORD, Unavailable
from taskhub_amqp.channel import Channel, Message
from taskhub_amqp.connection import Connection
from taskhub_amqp.url import Url

ELECTION = 3.0
"""Seconds that a quorum queue may take to have a leader again."""

_HEARTBEAT = 10
_ALARM_PATIENCE = 3.0


class Mortal(Protocol):
    @property
    def alive(self) -> bool: ...

    def close(self) -> None: ...


T = TypeVar("T", bound=Mortal)


class Renewed(Generic[T]):
    """Holds one thing, and makes another when it is asked for after that has died."""

    def __init__(self, make: Callable[[], T]) -> None:
        self.current: T | None = None
        self._make, self._lock = make, threading.Lock()
        self._failure = (0.0, "")

    def get(self) -> T:
        if (current := self.current) and current.alive:
            return current
        asked = time.monotonic()
        with self._lock:
            if self._failure[0] > asked:  # or each thread in line would wait out its own attempt
                raise Unavailable(self._failure[1])
            if not (self.current and self.current.alive):
                try:
                    self.current = self._make()
                except Unavailable as error:
                    self._failure = (time.monotonic(), str(error))
                    raise
            return self.current

    def close(self) -> None:
        if self.current:
            self.current.close()


class Server:
    """A resource alarm stops a connection that publishes, so all else uses another one."""

    def __init__(self, url: Url) -> None:
        self.url = url
        self.control = Renewed(lambda: Connection.open(url, _HEARTBEAT))
        self._publishing = Renewed(lambda: Connection.open(url, _HEARTBEAT))
        self._confirming = Renewed(self.publisher)

    def publisher(self) -> Channel:
        connection = self._publishing.get()
        _sit_out_alarm(connection)
        return connection.channel(confirms=True)

    def publish(self, messages: Sequence[Message]) -> list[Message]:
        """Wait for the server to confirm them all, and return those that reached no queue."""
        deadline, unrouted = time.monotonic() + ELECTION * self.url.quorum, []
        while True:
            channel = self._confirming.get()
            refused = _offer(channel, messages)
            unrouted += channel.unrouted(messages)
            if not refused:
                return unrouted
            # A channel that first met a queue in an election asks its lost leader ever after.
            channel.retire()
            if time.monotonic() >= deadline:
                raise _refusal(self.url)
            # Only these go again. The caller could only repeat them all, and so copy the others.
            messages = refused
            time.sleep(0.1)

    def tell(self, messages: Sequence[Message], wait: bool) -> None:
        """Publish where perhaps nobody listens. Through an alarm the messages wait in memory."""
        if not messages:
            return
        channel = self._confirming.get()
        connection = channel.connection
        if len(connection.unsent) < 4 * MAX_RECORD or not connection.blocked:
            receipt = channel.publish(messages)
            if wait:
                channel.wait(lambda: not receipt.awaited or connection.blocked)

    def close(self) -> None:
        self._publishing.close()
        self.control.close()


def store(channel: Channel, messages: Sequence[Message]) -> None:
    """Publish and wait for the confirms."""
    if _offer(channel, messages):
        raise _refusal(channel.connection.url)


def _offer(channel: Channel, messages: Sequence[Message]) -> list[Message]:
    """Publish, wait for the answers, and return the messages that were refused."""
    connection = channel.connection
    _sit_out_alarm(connection)
    receipt = channel.publish(messages, mandatory=True)
    while receipt.awaited:
        channel.wait(lambda: not receipt.awaited or connection.blocked)
        if receipt.awaited:
            _sit_out_alarm(connection)
    return [messages[at] for at in sorted(receipt.refused)]


def _refusal(url: Url) -> Unavailable:
    return Unavailable(f"RabbitMQ at {url} refused a message: its queue is full, or has no leader")


def _sit_out_alarm(connection: Connection) -> None:
    """Only a brief one: after that calls fail at once, and send nothing that might land later."""
    if connection.blocked:
        left = connection.blocked_since + _ALARM_PATIENCE - time.monotonic()
        connection.wait(lambda: not connection.blocked, left)
    if connection.blocked:
        raise connection.complaint()
