"""Finding the primary that holds a key."""

from __future__ import annotations

import random
import time
from contextlib import closing
from typing import Any

import redis
from redis.crc import key_slot

from taskhub.backend import ConfigError
from taskhub_redis.connections import BRIEF, Link
from taskhub_redis.url import Address, Url


class Topology:
    """Ranges of slots with their primaries. Outside a cluster, one server has them all."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._guides = list(url.addresses)
        self._ranges: list[tuple[range, Address]] = []
        self.fails_over = False
        """Whether another server is known of, that could take the place of a lost one."""

    def locate(self, key: bytes) -> Address:
        if self._url.kind in ("single", "unix"):
            return self._guides[0]
        slot = key_slot(key)
        for slots, address in self._ranges or self._discover():
            if slot in slots:
                return address
        raise redis.ConnectionError(f"no node serves slot {slot}")

    def forget(self) -> None:
        self._ranges = []

    def _discover(self) -> list[tuple[range, Address]]:
        ask = self._ask_sentinel if self._url.kind == "sentinel" else self._ask_node
        deadline = time.monotonic() + 2.5 * BRIEF
        failure: Exception | None = None
        # In a new order each time, or one guide that is cut off from the rest misleads for ever.
        for guide in random.sample(self._guides, len(self._guides)):
            try:
                with closing(Link(self._url, guide, guide=True)) as link:
                    self._ranges = ranges = ask(link, guide)
                self.fails_over = True
                return ranges
            except (redis.RedisError, ConfigError) as error:
                if failure is None or type(failure) is redis.ConnectionError:
                    failure = error  # any answer says more than a guide that is down
            if time.monotonic() > deadline:
                break
        assert failure
        raise failure

    def _ask_sentinel(self, link: Link, guide: Address) -> list[tuple[range, Address]]:
        primary = link.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._url.service)
        if not primary:
            raise ConfigError(f"the Sentinels of {self._url} watch no {self._url.service!r}")
        return [(range(2**14), _address(primary, guide))]

    def _ask_node(self, link: Link, guide: Address) -> list[tuple[range, Address]]:
        shards = link.call("CLUSTER", "SLOTS")
        nodes = {_address(node, guide) for shard in shards for node in shard[2:]}
        self._guides = list(nodes.union(self._url.addresses))
        return [(range(shard[0], shard[1] + 1), _address(shard[2], guide)) for shard in shards]


def _address(reply: list[Any], guide: Address) -> Address:
    # A node that does not know its own address gives none.
    return reply[0].decode() if reply[0] else guide[0], int(reply[1])
