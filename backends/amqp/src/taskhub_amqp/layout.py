"""Which AMQP queues make up a taskhub queue, and how each is declared. This is stored format.

A *part* is one of them, named by a suffix:

- a *lane* of ready jobs for each priority in use (`0`, `5`, `-3`), since a quorum queue has no
  strict priorities of its own, and before each lane its *front* (`5.front`), for jobs handed back;
- the *rungs* of a ladder (`delay.0` and up), each of which holds a message twice as long as the one
  below, and then passes it down;
- `failed`;
- two *gauges* (`running.1`, `running.32`), which stay empty. Their consumers stand for held jobs,
  since AMQP does not tell how many messages are unacknowledged.
"""

from __future__ import annotations

import math
from typing import Any

from pika import spec
from pika.amqp_object import Method

from taskhub.backend import PRIORITIES

PLAIN = "0"
FAILED = "failed"
LANES = [lane for priority in PRIORITIES for lane in (f"{priority}.front", str(priority))]
"""In the order they are served."""
GAUGES = {"running.32": 32, "running.1": 1}
RUNGS = [f"delay.{height}" for height in range(41)]

DUE = "taskhub:due"
"""The exchange that ends a wait: each lane and `failed` is bound to it by name."""

# No TTL may pass ten years, so the top rungs are all alike. Together they reach past `NEVER`.
_MILLISECONDS = [125 * 2 ** min(height, 31) for height in range(len(RUNGS))]

# RabbitMQ 4 drops a message at its 20th delivery. On 3.10 a limit keeps a requeued one's place.
_QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}


class Layout:
    def __init__(self, namespace: str, quorum: bool) -> None:
        self._namespace, self.quorum = namespace, quorum

    def name(self, queue: str, part: str = PLAIN) -> str:
        if part != PLAIN:
            return f"{self.shared(part)}:{queue}"
        if self._namespace == "taskhub" and not queue.startswith(("amq.", "taskhub:", "~")):
            return queue
        return f"taskhub:{self._namespace}:{queue}"

    def shared(self, purpose: str) -> str:
        """The name of something that belongs to the whole namespace."""
        return f"taskhub:{self._namespace}/{purpose}"

    def durable(self, name: str, arguments: dict[str, Any] | None = None) -> Method:
        arguments = (_QUORUM if self.quorum else {"x-queue-type": "classic"}) | (arguments or {})
        return spec.Queue.Declare(queue=name, durable=True, arguments=arguments)

    def decoy(self, name: str) -> Method:
        """A quorum queue that may be deleted at once, unlike a `timed` one."""
        return self.durable(name, _QUORUM | {"x-expires": 60_000})

    def timed(self, name: str, milliseconds: int, then: str, **more: int) -> Method:
        """A queue that passes its messages on. Only a quorum queue does that without loss.

        Never delete one that is new. The server's process for it then crashes as it starts, again
        and again, until the node gives up on all such queues, other programs' too.
        """
        arguments = {
            "x-message-ttl": milliseconds,
            "x-dead-letter-exchange": then,
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
        }
        return self.durable(name, _QUORUM | arguments | {f"x-{k}": v for k, v in more.items()})

    def companions(self, part: str) -> list[str]:
        """The parts to declare along with this one.

        RabbitMQ can botch a quorum queue that is declared as a node dies or while it is down, so
        those that a lane will need, not least after such a loss, are not left until then.
        """
        front = f"{part}.front"
        return [front, FAILED, *GAUGES] if self.quorum and front in LANES else []

    def declarations(self, queue: str, part: str) -> list[Method]:
        name = self.name(queue, part)
        if part in GAUGES:
            return [self.durable(name)]
        if part not in RUNGS:
            due = spec.Exchange.Declare(exchange=DUE, durable=True)
            return [due, self.durable(name), spec.Queue.Bind(0, name, DUE, name)]
        # A rung's exchange gives it the messages that ask for it, and the rest to the one below.
        height = RUNGS.index(part)
        exchange, below = f"taskhub:{part}", f"taskhub:{RUNGS[height - 1]}" if height else DUE
        onward = {"alternate-exchange": below}
        wanted = {"x-match": "all", f"taskhub-{part}": True, "taskhub-queue": self.name(queue)}
        return [
            spec.Exchange.Declare(0, exchange, "headers", durable=True, arguments=onward),
            self.timed(name, _MILLISECONDS[height], below),
            spec.Queue.Bind(0, name, exchange, arguments=wanted),
        ]

    def descent(self, queue: str, delay: float) -> tuple[str, dict[str, Any]]:
        """The exchange and the headers that send a message through rungs adding up to `delay`."""
        # The server's clock is read in whole milliseconds, so each rung may be short by one.
        rungs = ladder(delay)
        left = math.ceil((1000 * delay + len(rungs)) / 125) * 125
        headers: dict[str, Any] = {"taskhub-queue": self.name(queue)}
        for height in reversed(range(len(rungs))):
            if left >= _MILLISECONDS[height]:
                left -= _MILLISECONDS[height]
                headers[f"taskhub-{rungs[height]}"] = True
        return f"taskhub:{rungs[-1]}", headers


def ladder(delay: float) -> list[str]:
    """The lowest rungs that are enough for this delay, and so for any shorter one."""
    reach = 0
    for height, milliseconds in enumerate(_MILLISECONDS):
        if (reach := reach + milliseconds) >= 1000 * delay + height + 1:
            break
    return RUNGS[: height + 1]
