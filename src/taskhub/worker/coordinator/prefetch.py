"""How many jobs a lane may hold beyond those that it is running."""

from __future__ import annotations

HORIZON = 0.03
"""A lane is given only jobs that it should start within this time."""

STALE = 0.1
"""Jobs that have waited this long in a lane are taken back, for whoever is free."""

_OVERHEAD = 10e-6


class Prefetch:
    """Measures how long a lane's jobs take."""

    def __init__(self, slots: int, cap: int) -> None:
        self._slots, self._cap = slots, cap
        self._mean = 0.0
        self._proven = 0

    def observe(self, count: int, seconds: float) -> None:
        """`count` jobs ended, having run for `seconds` in all."""
        weight = 1.0 if self._proven == 0 else min(count / 4, 1.0)
        self._mean += (seconds / count - self._mean) * weight
        self._proven += count

    def reset(self) -> None:
        """After a surprise or a lull, the next jobs may be of another kind."""
        self._proven = 0

    def size(self) -> int:
        """How many jobs the lane may hold unstarted."""
        fits = HORIZON / (self._mean / self._slots + _OVERHEAD)
        return min(round(fits), 2 * self._proven, self._cap)
