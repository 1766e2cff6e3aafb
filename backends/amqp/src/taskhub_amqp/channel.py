"""An AMQP channel on which any thread can pipeline calls, publishes and acknowledgements."""

from __future__ import annotations

import struct
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count, takewhile
from typing import Any, Protocol

from msgspec import Struct
from pika import frame, spec
from pika.amqp_object import Method

from taskhub.backend import ConfigError, Unavailable
from taskhub_amqp.errors import refusal, size_limit
from taskhub_amqp.url import Url

UNLIMITED = 65535
"""The largest prefetch. To a quorum queue 0, which should mean no limit, means 2,000."""

# The frames that every job needs are packed here, as pika's objects cost more than the job does.
_HEADER = struct.Struct(">BHIHxxQ")
_BODY = struct.Struct(">BHI")
_TAG = struct.Struct(">QB").unpack_from
"""Reads a delivery tag, and the flags that follow it."""
_SETTLE = struct.Struct(">BHIIQBB")
_DELIVER = spec.Basic.Deliver.INDEX.to_bytes(4)
_CONFIRMS = {spec.Basic.Ack.INDEX.to_bytes(4): False, spec.Basic.Nack.INDEX.to_bytes(4): True}
"""Whether each of the answers to a publish is a refusal."""
_GET_OK = spec.Basic.GetOk.INDEX.to_bytes(4)

_LARGE = 2**15
"""A body of more bytes than this is sent from where it is, rather than copied among its frames."""

_consumer_tags = count()


class Message(Struct, frozen=True, gc=False):
    """A message to publish, with its properties already encoded."""

    exchange: str
    routing_key: str
    properties: bytes
    body: bytes


class Delivery(Struct, gc=False):
    """A message that has been received."""

    channel: int
    tag: int
    redelivered: bool
    route: bytes
    """The exchange and the routing key, still encoded."""
    properties: bytes
    body: bytes

    @property
    def size(self) -> int:
        """Its bytes."""
        return len(self.properties) + len(self.body)


class Receipt(Struct, gc=False):
    """What the server has said so far about a batch of publishes."""

    awaited: int
    first: int
    """The channel's number for the first of them."""
    refused: list[int] = []
    """The positions in the batch of the messages that the server has refused."""


class Carrier(Protocol):
    """What a channel and its users need of the `Connection` that carries it."""

    url: Url
    lock: threading.RLock
    error: Exception | None
    blocked: str
    blocked_since: float
    frame_max: int
    size_accepted: int
    size_limit: int

    @property
    def backlog(self) -> int:
        """The bytes that wait to be sent."""

    @property
    def alive(self) -> bool:
        """Whether it has not failed."""

    def write(self, *chunks: bytes | memoryview) -> None:
        """Send without blocking."""

    def wait(self, done: Callable[[], object], timeout: float | None) -> None:
        """Wait until `done()`, a failure or the timeout."""

    def complaint(self) -> Unavailable:
        """Make the error to raise when the server has not answered in time."""

    def block(self, reason: str) -> None:
        """Note why the server has stopped reading, or with "", that it reads again."""

    def fail(self, why: Exception | str) -> None:
        """End the connection."""


class Channel:
    """One AMQP channel.

    Its state is guarded by the connection's lock, and consumers are called with that lock held.
    """

    def __init__(self, connection: Carrier, number: int) -> None:
        self.connection, self.number = connection, number
        self.error: Exception | None = None
        self._acknowledges = True
        self._retired = self._closing = False
        self.consumers: dict[str, Callable[[Delivery], None]] = {}
        self._replies: defaultdict[tuple[int, str], deque[list[Any]]] = defaultdict(deque)
        self._gets: deque[list[Delivery | None]] = deque()
        self.unacked: set[int] = set()
        self._last_of: dict[int, str] = {}
        self._published = 0
        self._unconfirmed: OrderedDict[int, Receipt] = OrderedDict()
        self._returned: set[Message] = set()
        self._method = self._properties = b""
        self._fragments: list[bytes] = []
        self._missing = 0
        self.received = 0
        """The bytes of all the bodies that have come."""

    @property
    def alive(self) -> bool:
        """Whether it may be given new work."""
        return not (self.error or self._retired) and self.connection.alive

    def check(self) -> None:
        """Raise the error that ended it, if one has."""
        if error := self.error or self.connection.error:
            raise type(error)(*error.args)

    def wait(self, done: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until `done()`. Without a timeout of its own, silence ends the connection."""
        self.connection.wait(lambda: done() or self.error, timeout)
        if not done():
            self.check()
        return bool(done())

    def send(self, *methods: Method) -> None:
        """Send without waiting for any reply."""
        self._write([frame.Method(self.number, method).marshal() for method in methods])

    def expect(self, index: int, consumer: str = "") -> list[Any]:
        """A list that will be given the next method with this index."""
        reply: list[Any] = []
        self._replies[index, consumer].append(reply)
        return reply

    def ask(self, *methods: Any) -> list[list[Any]]:
        """Send all, and return for each a list that will be given its reply."""
        with self.connection.lock:
            replies = [self.expect(m.INDEX + 1, getattr(m, "consumer_tag", "")) for m in methods]
            self.send(*methods)
        return replies

    def call(self, *methods: Any) -> list[Any]:
        """Send all, then wait for all of their replies: one round trip."""
        replies = self.ask(*methods)
        self.wait(lambda: all(reversed(replies)))
        return [reply[0] for reply in replies]

    def sync(self) -> None:
        """Return once the server has read all that was sent, and so still has this channel."""
        self.call(spec.Channel.Flow(True))

    def consume(
        self, queue: str, consumer: Callable[[Delivery], None], prefetch: int, no_ack: bool = False
    ) -> str:
        """Add a consumer without waiting for the server's answer, and return its tag."""
        with self.connection.lock:
            tag = f"c{next(_consumer_tags)}"  # the server uses bare numbers for `get`
            self.consumers[tag] = consumer
            self._acknowledges = not no_ack
            self.send(
                spec.Basic.Qos(prefetch_count=prefetch),
                spec.Basic.Consume(queue=queue, consumer_tag=tag, no_ack=no_ack, nowait=True),
            )
        return tag

    def cancel(self, tag: str, wait: bool = False) -> None:
        """The consumer is still called for what the server sent before it heard of this."""
        (self.call if wait else self.send)(spec.Basic.Cancel(tag))

    def cancel_after(self, tag: str, delivery: Delivery) -> None:
        """Cancel a consumer with a prefetch of 1 just before its delivery is settled."""
        self._last_of[delivery.tag] = tag

    def get(self, queue: str, number: int) -> list[Delivery]:
        """Up to this many messages, with no consumer."""
        replies: list[Delivery | None] = []
        try:
            with self.connection.lock:
                self._gets.extend([replies] * number)
                self.send(*[spec.Basic.Get(queue=queue)] * number)
            self.wait(lambda: len(replies) == number)
        except BaseException:  # only this returns the messages that are still to come
            self.connection.fail("was left in the middle of a claim")
            raise
        return [delivery for delivery in replies if delivery]

    def ack(self, tags: Collection[int]) -> None:
        """Remove these messages from their queues."""
        self._settle(spec.Basic.Ack.INDEX, tags, 0)

    def nack(self, tags: Collection[int], requeue: bool = True) -> None:
        """Return these messages to their queues or, without `requeue`, dead-letter them."""
        self._settle(spec.Basic.Nack.INDEX, tags, 2 * requeue)

    def publish(self, messages: Sequence[Message], mandatory: bool = False) -> Receipt:
        """Send on a channel in confirm mode, without waiting."""
        number, step, pieces = self.number, self.connection.frame_max - 8, []
        chunks: list[bytes | memoryview] = []
        for message in messages:
            properties, body = message.properties, message.body
            pieces += [
                _publish(number, message.exchange, message.routing_key, mandatory),
                _HEADER.pack(2, number, 12 + len(properties), spec.Basic.INDEX, len(body)),
                properties,
                b"\xce",
            ]
            for start in range(0, len(body), step):
                size = min(step, len(body) - start)
                pieces.append(_BODY.pack(3, number, size))
                if size > _LARGE:
                    chunks += [b"".join(pieces), memoryview(body)[start : start + size]]
                    pieces = [b"\xce"]
                else:
                    pieces += [body[start : start + size], b"\xce"]
        with self.connection.lock:
            receipt = Receipt(len(messages), first := self._published + 1)
            self._unconfirmed.update(dict.fromkeys(range(first, first + len(messages)), receipt))
            # The count is raised before the write. If an interrupt comes between the two, confirms
            # are then seen late, but never too soon.
            self._published += len(messages)
            self._write(pieces, chunks)
        return receipt

    def unrouted(self, messages: Sequence[Message]) -> list[Message]:
        """Those of these confirmed, mandatory messages that reached no queue."""
        with self.connection.lock:
            returned = [m for m in messages if m in self._returned] if self._returned else []
            self._returned.difference_update(returned)
        return returned

    def close(self) -> None:
        """Requeue all that is unacknowledged."""
        with suppress(Unavailable, ConfigError):  # an error means that it is already closed
            self.send(spec.Channel.Close(200, "", 0, 0))
            self.wait(lambda: self.error or self.connection.blocked)

    def retire(self) -> None:
        """Take no new work, and close once every publish on this channel is confirmed."""
        with self.connection.lock, suppress(Unavailable, ConfigError):
            self._retired = True
            if not (self._unconfirmed or self._closing):
                self._closing = True
                self.send(spec.Channel.Close(200, "", 0, 0))

    def delete(self, queue: str, patience: float = 1.0) -> None:
        """Remove a queue of our own, and wait only if that is quick. At worst it will expire."""
        with suppress(Unavailable, ConfigError):
            [deleted] = self.ask(spec.Queue.Delete(queue=queue))
            self.wait(lambda: deleted, patience)

    def receive(self, kind: int, payload: bytes) -> None:
        """Take one frame: a method, or the header or a fragment of a message."""
        if kind == 1:
            self._method, index = payload, payload[:4]
            if index in _CONFIRMS:
                self._on_confirm(_CONFIRMS[index], *_TAG(payload, 4))
            elif index not in (_DELIVER, _GET_OK):
                self._on_method(_decode(payload))
            return
        if kind == 2:
            self._missing, self._properties = _TAG(payload, 4)[0], payload[12:]
        else:
            self._fragments.append(payload)
            self._missing -= len(payload)
            self.received += len(payload)
        if not self._missing:
            body = b"".join(self._fragments)
            self._fragments.clear()
            self._on_message(self._method, self._properties, body)

    def _write(self, pieces: list[bytes], before: Sequence[bytes | memoryview] = ()) -> None:
        with self.connection.lock:
            self.check()
            self.connection.write(*before, b"".join(pieces))

    def _settle(self, index: int, tags: Collection[int], flags: int) -> None:
        """Ack or nack these. One frame covers all that precede the oldest delivery still held."""
        if not tags:
            return
        with self.connection.lock:
            for tag in self._last_of.keys() & tags if self._last_of else ():
                self.cancel(self._last_of.pop(tag))
            self.unacked.difference_update(tags)
            oldest = min(self.unacked, default=2**64)
            settled = [(tag, flags) for tag in tags if tag > oldest]
            if len(settled) < len(tags):
                settled.append((max(tag for tag in tags if tag < oldest), flags | 1))
            self._write([_SETTLE.pack(1, self.number, 13, index, *s, 0xCE) for s in settled])

    def _on_message(self, method: bytes, properties: bytes, body: bytes) -> None:
        if (index := method[:4]) == _GET_OK:
            tag, again = _TAG(method, 4)
            self.unacked.add(tag)
            delivery = Delivery(self.number, tag, again > 0, method[13:], properties, body)
            self._gets.popleft().append(delivery)
            return
        if index != _DELIVER:
            returned = _decode(method)
            self._returned.add(Message(returned.exchange, returned.routing_key, properties, body))
            return
        tag, again = _TAG(method, at := 5 + method[4])
        if self._acknowledges:
            self.unacked.add(tag)
        if consumer := self.consumers.get(method[5:at].decode()):
            consumer(Delivery(self.number, tag, again > 0, method[at + 9 :], properties, body))
        elif self._acknowledges:
            self.nack([tag])

    def _on_method(self, method: Any) -> None:
        url, consumer = self.connection.url, getattr(method, "consumer_tag", "")
        match method:
            case spec.Basic.GetEmpty():
                self._gets.popleft().append(None)
            case spec.Basic.Cancel() | spec.Basic.CancelOk():
                self.consumers.pop(consumer, None)
            case spec.Channel.Close():
                self.send(spec.Channel.CloseOk())  # type: ignore[no-untyped-call]
                self.error = refusal(url, method)
                if limit := size_limit(method):
                    self.connection.size_accepted = self.connection.size_limit = limit
            case spec.Channel.CloseOk():
                self.error = Unavailable(f"a channel to {url} was closed")
            case spec.Connection.Close():
                self.send(spec.Connection.CloseOk())  # type: ignore[no-untyped-call]
                self.connection.fail(refusal(url, method))
            case spec.Connection.Blocked():
                self.connection.block(str(method.reason))
            case spec.Connection.Unblocked():
                self.connection.block("")
        if waiting := self._replies.get((method.INDEX, consumer)):
            waiting.popleft().append(method)
            if not waiting:
                del self._replies[method.INDEX, consumer]

    def _on_confirm(self, refused: bool, last: int, flags: int) -> None:
        covered = takewhile(last.__ge__, self._unconfirmed) if flags & 1 else [last]
        for number in list(covered):
            receipt = self._unconfirmed.pop(number)
            receipt.awaited -= 1
            if refused:
                receipt.refused.append(number - receipt.first)
        if self._retired:
            self.retire()


@lru_cache(4096)
def _publish(channel: int, exchange: str, routing_key: str, mandatory: bool) -> bytes:
    return frame.Method(channel, spec.Basic.Publish(0, exchange, routing_key, mandatory)).marshal()


def _decode(payload: bytes) -> Any:
    method: Any = spec.methods[int.from_bytes(payload[:4])]()
    return method.decode(payload, 4)
