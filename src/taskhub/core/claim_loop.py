"""The one loop that claims from queues, and sleeps until one of them may have work."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing

from taskhub.core.claim import Batch
from taskhub.storage.connection import Connection


def claim_loop(
    connection: Connection,
    queues: Sequence[str],
    claim: Callable[[list[str]], Batch | None],
    idle: Callable[[], float],
    strict: bool = False,
) -> Generator[None, None, None]:
    """Claim or sleep, again and again, and yield after each turn so that the caller can stop.

    `claim` is given the queues that may have a ready job, the most deserving first, and claims from
    at most one. `idle` is called when no queue may, and says how long to sleep at the most.
    With `strict` the queues keep their order, and otherwise they take turns.
    """
    look_at = dict.fromkeys(queues, 0.0)
    # Signals can be lost, so each queue is also polled, at a cost that many do not multiply.
    poll = max(1.0, len(queues) / 20)
    with closing(connection.backend.listen(queues)) as listener:
        while True:
            now, sleep = time.monotonic(), 0.0
            if not (due := [queue for queue, at in look_at.items() if at <= now]):
                sleep = min(idle(), min(look_at.values()) - now)
            elif batch := claim(due):
                if batch.is_empty:
                    wait = connection.clock.until(batch.next_due, min(poll, batch.look_within))
                    look_at[batch.queue] = time.monotonic() + wait
                if not strict:
                    look_at[batch.queue] = look_at.pop(batch.queue)
            yield
            for queue in listener.wait(sleep):
                if queue in look_at:
                    look_at[queue] = 0.0
