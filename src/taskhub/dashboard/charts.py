"""Workers' activity, summed into the columns that the templates draw."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Iterable

from taskhub import Activity
from taskhub.core.events import Tally

COLUMNS = 60
MINUTES, HOUR = 600, 3600


class Column(Tally):
    """The attempts that ended in one step of a chart, and the seconds that they had waited."""

    @property
    def attempts(self) -> int:
        """How many attempts ended, in either way."""
        return self.succeeded + self.failed

    @property
    def wait(self) -> float:
        """The mean wait of an attempt, in seconds."""
        return self.waited / self.attempts if self.attempts else 0.0


class History:
    """The last `span` seconds, in columns of `step` seconds."""

    def __init__(self, activity: Iterable[Activity], span: int) -> None:
        self.span, self.step = span, span // COLUMNS
        first = int(time.time()) // self.step - COLUMNS + 1
        self.queues: dict[str, list[Column]] = defaultdict(_blank)
        self._all = _blank()
        for bucket in activity:
            # The server's clock may be ahead of ours.
            if (index := min(int(bucket.start.timestamp()) // self.step - first, COLUMNS - 1)) < 0:
                continue
            for queue, tally in bucket.queues.items():
                for column in (self.queues[queue][index], self._all[index]):
                    column.add(tally)

    def columns(self, queue: str | None) -> list[Column]:
        """The columns of one queue, or of all queues together, with the oldest first."""
        return self._all if queue is None else self.queues[queue]


def ceiling(value: float) -> float:
    """A round number for the top of an axis."""
    if value <= 0:
        return 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10) if step * unit >= value)


def _blank() -> list[Column]:
    return [Column() for _ in range(COLUMNS)]
