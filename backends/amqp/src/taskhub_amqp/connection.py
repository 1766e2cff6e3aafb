"""One AMQP connection: callers write to it directly, and a thread reads it and sends heartbeats.

pika encodes the protocol. Its adapters are not used, since they allow a channel one call at a time
and pass each through their loop, while a claim here asks about several queues in one round trip.
"""

from __future__ import annotations

import mmap
import select
import socket
import ssl
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from pika import frame, spec
from pika.amqp_object import Method

from taskhub.backend import ConfigError, Unavailable
from taskhub_amqp.channel import Channel
from taskhub_amqp.errors import distrust
from taskhub_amqp.url import Url

PATIENCE = 10.0
"""Seconds that the server has to answer."""

SMALL = 4096
"""Bytes in a message that any server is taken to accept."""

_FRAME = struct.Struct(">BHI")
_HEARTBEAT = spec.FRAME_HEARTBEAT
_ROOM = 2**18
"""The bytes to ask the socket for."""
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_CAPABILITIES = ("authentication_failure_close", "connection.blocked", "consumer_cancel_notify")


class Connection:
    """A connection to one node. It never reconnects: after a failure, make another."""

    def __init__(self, url: Url, host: tuple[str, int], heartbeat: int, timeout: float) -> None:
        self.url, self.frame_max = url, spec.FRAME_MAX_SIZE
        self.lock = threading.RLock()
        self.error: Exception | None = None
        self.blocked, self.blocked_since = "", 0.0
        """Why the server has stopped reading this connection, if it has."""
        self.size_accepted, self.size_limit = SMALL, 0
        """The largest message known to be accepted, and `max_message_size` once that is known."""
        self.backlog = 0
        """The bytes that wait to be sent."""
        self._unsent: deque[bytes | memoryview] = deque()
        self._received, self._filled = _buffer(2 * _ROOM), 0
        self._heartbeat = heartbeat
        self._last_sent = self._last_heard = time.monotonic()
        self._channels = {0: Channel(self, 0)}
        self._spare: list[Channel] = []
        self._waiters: dict[threading.Lock, Callable[[], object]] = {}
        deadline = time.monotonic() + timeout
        self._socket = url.dial(host, timeout)
        self._socket.setblocking(False)
        self._wakeups, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="taskhub-amqp", daemon=True)
        try:
            self._greet(deadline)
        except BaseException:
            self.fail("was left while connecting")
            raise

    @classmethod
    def open(cls, url: Url, heartbeat: int) -> Connection:
        """Connect to the first host that accepts, and try that one first next time."""
        hosts, failures = list(url.hosts), []
        for at, host in enumerate(hosts):
            try:
                connection = cls(url, host, heartbeat, min(5.0, PATIENCE / len(hosts)))
            except UnicodeError as error:
                raise ConfigError(f"cannot name the host of {url}: {error}") from None
            except OSError as error:
                if lasting := distrust(url, error):
                    raise lasting from None
                failures.append(str(error).removeprefix(f"RabbitMQ at {url} "))
            else:
                url.hosts = hosts[at:] + hosts[:at]
                return connection
        raise Unavailable(f"cannot reach RabbitMQ at {url}: {'; '.join(failures)}")

    @property
    def alive(self) -> bool:
        """Whether it can still be used."""
        # After this process was frozen, the server may have closed the connection without our
        # having read that yet.
        if time.monotonic() - self._last_sent > 2 * self._heartbeat:
            self.fail("has had no heartbeat from this process, which was frozen")
        return not self.error

    def channel(self, confirms: bool = False) -> Channel:
        """Open a channel."""
        with self.lock:
            number = next(n for n in count(1) if n not in self._channels or self._channels[n].error)
            if number > self._channel_max:  # or the server would end the whole connection
                raise Unavailable(f"RabbitMQ at {self.url} allows no more channels at once")
            channel = self._channels[number] = Channel(self, number)
        channel.call(spec.Channel.Open(), *([spec.Confirm.Select()] if confirms else []))
        return channel

    def call(self, *methods: Method) -> list[Any]:
        """Make calls on a channel of their own, since the server refuses one by closing that."""
        with self.lock:
            spare = self._spare.pop() if self._spare else None
        channel = spare or self.channel()
        replies = channel.call(*methods)
        self._spare.append(channel)
        return replies

    def write(self, *chunks: bytes | memoryview) -> None:
        """Never blocks: what the socket cannot take now, the thread sends later."""
        with self.lock:
            behind = bool(self._unsent)
            try:
                self._unsent += chunks
                self.backlog += sum(map(len, chunks))
                if not behind:
                    self._flush()
                    if self._unsent:
                        self._wake_thread()
            except BaseException:  # such as a task's timeout, after which what was sent is unknown
                self.fail("was left in the middle of a write")
                raise

    def wait(self, done: Callable[[], object], timeout: float | None) -> None:
        """Wait for `done()`, which is tested after each read, or for the connection to fail."""
        waiter = threading.Lock()
        waiter.acquire()
        with self.lock:
            if self.error or done():
                return
            self._waiters[waiter] = done
        if not waiter.acquire(timeout=PATIENCE if timeout is None else max(timeout, 0)):
            with self.lock:
                if self._waiters.pop(waiter, None) and timeout is None:
                    self.fail(self.complaint())

    def block(self, reason: str) -> None:
        """Note why the server has stopped reading or, with no reason, that it reads again."""
        self.blocked, self.blocked_since = reason, time.monotonic()

    def complaint(self) -> Unavailable:
        """Make the error to raise when the server has not answered in time."""
        why = f"has blocked publishers: {self.blocked}" if self.blocked else "does not answer"
        return Unavailable(f"RabbitMQ at {self.url} {why}")

    def fail(self, why: Exception | str) -> None:
        """End the connection, and with it every call that is waiting."""
        with self.lock:
            if not self.error:
                lost = Unavailable(f"RabbitMQ at {self.url} {why}")
                self.error = lost if isinstance(why, str) else why
                self._wake()
                self._wake_thread()

    def close(self) -> None:
        """Close the connection in an orderly way, and wait for the thread to end."""
        with suppress(Unavailable, ConfigError):
            goodbye = spec.Connection.Close(200, "", 0, 0)
            self._ask(goodbye, spec.Connection.CloseOk.INDEX, time.monotonic() + 1)
        self.fail("was disconnected")
        self._thread.join()

    def _greet(self, deadline: float) -> None:
        zero = self._channels[0]
        greeting = zero.expect(spec.Connection.Start.INDEX)
        self._thread.start()
        self.write(frame.ProtocolHeader().marshal())
        start = self._await(greeting, deadline)
        self.version = str(start.server_properties.get("version", ""))
        if "PLAIN" not in (ways := start.mechanisms.decode()).split():
            raise ConfigError(f"RabbitMQ at {self.url} takes no PLAIN login, only {ways}")
        about = {"product": "taskhub", "capabilities": dict.fromkeys(_CAPABILITIES, True)}
        login = spec.Connection.StartOk(about, "PLAIN", f"\0{self.url.user}\0{self.url.password}")
        tune = self._ask(login, spec.Connection.Tune.INDEX, deadline)
        self.frame_max = min(tune.frame_max or self.frame_max, self.frame_max)
        self._channel_max: int = tune.channel_max or 65535
        zero.send(spec.Connection.TuneOk(tune.channel_max, self.frame_max, self._heartbeat))
        self._ask(spec.Connection.Open(self.url.vhost), spec.Connection.OpenOk.INDEX, deadline)

    def _ask(self, method: Method, index: int, deadline: float) -> Any:
        zero = self._channels[0]
        with self.lock:
            reply = zero.expect(index)
            zero.send(method)
        return self._await(reply, deadline)

    def _await(self, reply: list[Any], deadline: float) -> Any:
        if not self._channels[0].wait(lambda: reply, deadline - time.monotonic()):
            raise self.complaint()
        return reply[0]

    def _run(self) -> None:
        poll = select.poll()
        poll.register(self._wakeups, select.POLLIN)
        beat = self._heartbeat / 4
        with self._socket, self._wakeups, self._waker:
            try:
                while self.alive:
                    poll.register(self._socket, select.POLLIN | select.POLLOUT * bool(self.backlog))
                    if self._wakeups.fileno() in dict(poll.poll(1000 * beat)):
                        self._wakeups.recv(4096)
                    with self.lock:
                        if self.alive:
                            if not self._unsent and time.monotonic() - self._last_sent >= beat:
                                self.write(frame.Heartbeat().marshal())
                            self._flush()
                            self._read()
                            self._wake()
            except Exception as error:
                # Under TLS 1.3 the verdict on our certificate comes after the handshake.
                self.fail(distrust(self.url, error) or f"dropped the connection ({error})")

    def _read(self) -> None:
        received, channels, size = self._received, self._channels, self._filled
        with suppress(*_WOULD_BLOCK):
            # TLS gives one record a call, which is less than `_ROOM`, so none is left half read.
            size += (got := self._socket.recv_into(memoryview(received)[size:]))
            self._last_heard = time.monotonic()
            if not got:
                self.fail("closed the connection")
        # A machine that vanishes does not close its socket, so only its silence reveals it.
        if time.monotonic() - self._last_heard > max(2 * self._heartbeat, PATIENCE):
            self.fail("has stopped sending heartbeats")
        at = 0
        while size - at > 7:
            kind, number, length = _FRAME.unpack_from(received, at)
            if kind > _HEARTBEAT:
                raise ValueError("it does not speak AMQP 0-9-1, or expects TLS, which is amqps://")
            if (end := at + 8 + length) > size:
                break
            if kind != _HEARTBEAT:
                channels[number].receive(kind, received[at + 7 : end - 1])
            at = end
        self._filled = size - at
        if self._filled + _ROOM > len(received):  # a stranger's properties may pass `frame_max`
            self._received = _buffer(2 * len(received))
        if at or self._received is not received:
            self._received[: self._filled] = received[at:size]

    def _flush(self) -> None:
        if not (unsent := self._unsent):
            return
        self._last_sent = time.monotonic()
        # If the socket is broken, the next read reports that, and any reason the server gave.
        with suppress(OSError):
            while unsent:
                self.backlog -= (sent := self._socket.send(unsent[0]))
                if sent < len(unsent[0]):
                    unsent[0] = memoryview(unsent[0])[sent:]
                else:
                    unsent.popleft()

    def _wake(self) -> None:
        for waiter in [w for w, done in self._waiters.items() if self.error or done()]:
            del self._waiters[waiter]
            waiter.release()

    def _wake_thread(self) -> None:
        with suppress(OSError):
            self._waker.send(b"!")


def _buffer(size: int) -> mmap.mmap:
    """Unlike a bytearray, this gives a slice as bytes in one copy."""
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
