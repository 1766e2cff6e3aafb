"""Connections to single servers."""

from __future__ import annotations

import time
from operator import length_hint
from typing import Any

import hiredis
import redis

from taskhub_redis.url import Address, Url

BRIEF = 2.0
"""Seconds to wait for an answer when there is another server, or connection, to try."""

_TRUSTED_IDLE = 1.0

FEW = 160
"""A request is bounded by bytes, so only one with few arguments is searched for large ones."""

_MOST_COPIED = 2**16


class Link:
    """One of redis-py's connections, without its client, which would double the cost of a call."""

    def __init__(self, url: Url, address: Address, seed: bool = False) -> None:
        """A `seed` is a Sentinel or a cluster's node that is only asked about the other servers."""
        options, (host, port) = url.options, address
        sentinel, brief = seed and url.kind == "sentinel", min(BRIEF, options.socket_timeout)
        settings: dict[str, Any] = {
            "db": 0 if sentinel else options.db,
            "username": options.sentinel_username if sentinel else options.username,
            "password": options.sentinel_password if sentinel else options.password,
            "socket_timeout": brief if seed else options.socket_timeout,
            "socket_connect_timeout": options.socket_connect_timeout or brief,
            "protocol": 2,
        }
        kind: Any = redis.SSLConnection if url.tls else redis.Connection
        if url.tls:
            names = options.__struct_fields__
            settings |= {name: getattr(options, name) for name in names if name.startswith("ssl_")}
            settings["ssl_check_hostname"] &= options.ssl_cert_reqs != "none"
        if port:
            self._connection = kind(host=host, port=port, **settings)
        else:
            kind = redis.UnixDomainSocketConnection
            self._connection = kind(path=host, **settings)
        # No CLIENT SETINFO, which costs round trips. No one argument says so in every version.
        self._connection.driver_info = None
        self._connection.lib_name = self._connection.lib_version = None
        self._used = 0.0

    def send(self, *command: Any) -> None:
        """Send a command, connecting first if need be."""
        self._connection.send_packed_command(_pieces(command), False)

    def read(self) -> Any:
        """Wait for the next reply."""
        reply = self._connection.read_response()
        self._used = time.monotonic()
        return reply

    def read_all(self, count: int) -> list[Any]:
        """Wait for so many replies. An error that the server answers with is one of them."""
        replies = []
        for _ in range(count):
            try:
                replies.append(self._connection.read_response(disconnect_on_error=False))
            except (redis.ResponseError, redis.BusyLoadingError) as error:
                replies.append(error)
        self._used = time.monotonic()
        return replies

    def call(self, *command: Any) -> Any:
        """Send a command and return its reply."""
        self.send(*command)
        return self.read()

    def readable(self, timeout: float) -> bool:
        """Whether a reply arrives within so many seconds."""
        return bool(self._connection.can_read(timeout))

    def alive(self) -> bool:
        """Whether it still works. Ask first, since a command whose reply is lost is not resent."""
        try:
            if self.readable(0):
                return False
            if time.monotonic() - self._used < _TRUSTED_IDLE:
                return True
            self.send("PING")  # a firewall drops an idle connection without telling either end
            return self.readable(BRIEF) and bool(self.read())
        except redis.RedisError:
            return False

    def close(self) -> None:
        """Disconnect."""
        self._connection.disconnect()


def _pieces(command: tuple[Any, ...]) -> list[bytes]:
    """A command as it is sent. A large argument is a piece of its own, so it is never copied."""
    if len(command) > FEW or max(map(length_hint, command)) <= _MOST_COPIED:
        return [hiredis.pack_command(command)]
    large = [
        at for at, each in enumerate(command) if type(each) is bytes and len(each) > _MOST_COPIED
    ]
    pieces, start = [b"*%d\r\n" % len(command)], 0
    for at in [*large, len(command)]:
        if start < at:  # packed as a command, less the line that counts its arguments
            pieces[-1] += hiredis.pack_command(command[start:at]).partition(b"\n")[2]
        if at < len(command):
            pieces[-1] += b"$%d\r\n" % len(command[at])
            pieces += command[at], b"\r\n"
        start = at + 1
    return pieces
