"""Telling idle workers of a new lane, so that they need not ask for one before every job."""

from __future__ import annotations

import time
from contextlib import suppress

from pika import spec

from taskhub.backend import ConfigError, Unavailable, new_id
from taskhub_amqp.channel import UNLIMITED, Delivery, Message
from taskhub_amqp.channels import Channels, Consumer
from taskhub_amqp.layout import DUE, Layout, exclusive
from taskhub_amqp.messages import STORED

_RETRY = 60.0
"""Seconds between attempts to subscribe. A server may allow no more queues."""


def announcement(layout: Layout) -> Message:
    """The message that tells every subscriber to read the registry again."""
    return Message(DUE, layout.shared("news"), STORED, b"")


class News:
    """One connection's subscription, through a queue that ends with the connection."""

    def __init__(self, layout: Layout, channels: Channels) -> None:
        self._layout, self._channels = layout, channels
        self._name = layout.shared(f"news.{new_id()}")
        self._consumer: Consumer | None = None
        self._heard = 0
        self._retry_at = 0.0

    @property
    def edition(self) -> int | None:
        """A number that changes when a lane is added, or None if that would go unnoticed."""
        return self._heard if self._consumer and self._consumer.active else None

    def subscribe(self) -> None:
        """Start to listen, if the server allows it. Otherwise claims are only slower."""
        if self.edition is None and (now := time.monotonic()) >= self._retry_at:
            self._retry_at = now + _RETRY
            bind = spec.Queue.Bind(0, self._name, DUE, announcement(self._layout).routing_key)
            with suppress(Unavailable, ConfigError):
                self._channels.connection.call(exclusive(self._name), bind)
                self._heard += 1
                self._consumer = self._channels.consume(self._name, self._receive, UNLIMITED)

    def _receive(self, delivery: Delivery) -> None:
        self._heard += 1
        self._channels.ack([delivery])
