"""Reading all of a queue's messages and leaving them there, one process at a time."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from pika import spec

from taskhub.backend import ConfigError, Unavailable
from taskhub_amqp.channel import UNLIMITED, Channel, Delivery, Message
from taskhub_amqp.connection import PATIENCE
from taskhub_amqp.errors import Locked
from taskhub_amqp.server import Server


class Turn:
    """The messages of a queue, which nobody else can read meanwhile."""

    def __init__(self, server: Server, channel: Channel, queue: str, inbox: list[Delivery]) -> None:
        self._server, self._channel, self._queue = server, channel, queue
        self.messages = list(inbox)

    def remove(self, messages: Sequence[Delivery]) -> None:
        """Take these out of the queue."""
        tags = {message.tag for message in messages}
        self._channel.ack(tags)
        self.messages = [message for message in self.messages if message.tag not in tags]

    def replace(self, contents: Sequence[tuple[bytes, bytes]]) -> None:
        """Swap all the messages for these properties and bodies, if the server takes them now."""
        with suppress(Unavailable, ConfigError):
            # Sent during an alarm, they would be stored when it ends, beside the old ones.
            self._server.check_publishing()
            if not self._server.publish([Message("", self._queue, *each) for each in contents]):
                self.remove(self.messages)


@contextmanager
def take_turn(
    server: Server, queue: str, least: int = 0, patience: float = PATIENCE
) -> Iterator[Turn]:
    """Wait for our turn at a queue that was declared `IN_TURN`, and holds `least` messages or more.

    A quorum queue counts each read as a delivery, and a `delivery-limit` policy drops a message
    after a few of those. So there the messages are left as fresh copies.
    """
    with closing(server.control.get().channel()) as channel:
        turn = Turn(server, channel, queue, _receive_all(channel, queue, least, patience))
        try:
            yield turn
        finally:
            if server.url.quorum and turn.messages:
                turn.replace([(message.properties, message.body) for message in turn.messages])


def _receive_all(channel: Channel, queue: str, least: int, patience: float) -> list[Delivery]:
    """Wait for the queue's other readers, and then hold all of its messages.

    Only a delivery shows whose turn it is, since a quorum queue does not count the consumers that
    are waiting. So no consumer is added until there is something to deliver.
    """
    inbox: list[Delivery] = []
    measure, url = spec.Queue.Declare(queue=queue, passive=True), channel.connection.url
    deadline = time.monotonic() + patience

    def check_deadline() -> None:
        if time.monotonic() > deadline:
            raise Locked(f"the queue {queue} at {url} is held by another process")

    while True:
        [before] = channel.call(measure)
        if least or before.message_count:
            break
        if not before.consumer_count:
            return []
        check_deadline()
        time.sleep(0.005)
    least = max(least, 1)
    channel.consume(queue, inbox.append, UNLIMITED)
    while True:
        is_ours = channel.wait(lambda: len(inbox) >= least, 0.05)
        size, _ = channel.call(measure, spec.Channel.Flow(True))
        if is_ours and (not size.message_count or len(inbox) == UNLIMITED):
            break
        check_deadline()
    if url.quorum:  # which may answer before its deliveries have arrived
        channel.wait(lambda: len(inbox) >= before.message_count, 0.25)
    return inbox
