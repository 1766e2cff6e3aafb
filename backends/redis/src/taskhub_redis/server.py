"""Running scripts on the right server, through restarts and failovers."""

from __future__ import annotations

import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import redis

from taskhub.backend import Unavailable
from taskhub_redis import scripts
from taskhub_redis.connections import Link
from taskhub_redis.errors import is_passing, translate
from taskhub_redis.replicas import Replicas, Wait
from taskhub_redis.server_checks import check_server, read_info, risks
from taskhub_redis.topology import Topology
from taskhub_redis.url import Address, Url

_PATIENCE = 6.0
_UNANSWERED = re.compile("closed by server|reading from")


class Server:
    """The server behind a URL, which may be several, with a pool of connections to each.

    A script is tried again only if it surely did not run, so none ever runs twice.
    """

    def __init__(self, url: Url) -> None:
        self.url = url
        self._topology = Topology(url)
        self.replicas = Replicas(url, self._topology)
        self._idle: defaultdict[Address, deque[Link]] = defaultdict(deque)

    def run(self, script: str, keys: Sequence[bytes], *args: Any, wait: Wait | None = None) -> Any:
        """Run a script and, with `wait`, wait for the replicas that such a write needs."""
        return self.request(keys[0], partial(scripts.evaluate, script, keys, args), wait)

    def request(self, key: bytes, ask: Callable[[Link], Any], wait: Wait | None = None) -> Any:
        """The same for any exchange with the primary that holds `key`."""
        deadline, pause = time.monotonic() + _PATIENCE, 0.001
        while True:
            link, ran = None, False
            try:
                address, link = self._borrow(key)
                reply = ask(link)
                ran = True
                if wait:
                    self.replicas.confirm(link, address, wait)
                self._idle[address].append(link)
                return reply
            except redis.RedisError as error:
                failure = translate(error, self.url)
                again = is_passing(error) or (not link and self._topology.fails_over)
            except BaseException:
                if link:  # a reply may yet come, which the next caller must not get
                    link.close()
                raise
            if link:
                link.close()
            self._topology.forget()
            if (
                ran
                or not again
                or not isinstance(failure, Unavailable)
                or time.monotonic() > deadline
            ):
                raise failure  # out here, so that the driver's error is not chained to it
            time.sleep(pause := min(2 * pause, 0.2))

    def connect(self, key: bytes) -> Link:
        """A connection of the caller's own to the primary that holds `key`."""
        self._topology.forget()
        return self._open(self._topology.locate(key))

    def warnings(self) -> list[str]:
        """The risks of those primaries that answer. Other calls report the ones that do not."""
        found: list[str] = []
        with suppress(redis.RedisError):
            for address in self._topology.primaries():
                with suppress(redis.RedisError), closing(Link(self.url, address)) as link:
                    found += risks(read_info(link), self.url)
        return list(dict.fromkeys(found))

    def close(self) -> None:
        """Close the idle connections."""
        for links in list(self._idle.values()):
            _close_all(links)

    def _borrow(self, key: bytes) -> tuple[Address, Link]:
        address = self._topology.locate(key)
        links = self._idle[address]
        try:
            link = links.pop()
        except IndexError:
            return address, self._open(address)
        if link.alive():
            return address, link
        # A primary that was replaced, and has restarted, takes writes for a while and loses them.
        self._topology.forget()
        link.close()
        _close_all(links)  # which have been idle for longer still
        address = self._topology.locate(key)
        return address, self._open(address)

    def _open(self, address: Address) -> Link:
        link = Link(self.url, address)
        try:
            check_server(read_info(link), self.url)
        except BaseException as error:
            link.close()
            # A port that expects TLS takes the connection, and then drops it or says nothing.
            if not self.url.tls and address[1] and _UNANSWERED.search(str(error)):
                raise redis.ConnectionError(f"{error} (if it expects TLS, use rediss://)") from None
            raise
        return link


def _close_all(links: deque[Link]) -> None:
    with suppress(IndexError):
        while True:
            links.pop().close()
