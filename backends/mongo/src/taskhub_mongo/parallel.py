"""Writing a large batch in portions, several at a time.

The server runs a statement on one core, and spends far longer on an update than on the round trip.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import copy_context
from threading import Thread
from typing import TypeVar

from taskhub.backend import BATCH, one_page

T = TypeVar("T")

_AT_ONCE = 4
_FEWEST = 50
"""Fewer items are not worth a statement and a thread of their own."""
_BYTES = 2**19


def portions(
    items: Sequence[T], weigh: Callable[[T], int], most: int = BATCH
) -> Iterator[Sequence[T]]:
    """Cut a batch into as many portions as are written at once, or more if they would be large."""
    start, count = 0, min(max(math.ceil(len(items) / _AT_ONCE), _FEWEST), most)
    while some := one_page(items[start : start + count], weigh, _BYTES):
        yield some
        start += len(some)


def total(write: Callable[[T], int], portions: Iterable[T]) -> int:
    """Write each portion, and add up the counts. An error is raised once no write is under way."""
    left = deque(portions)
    counts: list[int] = []
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                portion = left.popleft()
            except IndexError:
                return
            try:
                counts.append(write(portion))
            except BaseException as error:
                errors.append(error)

    helpers = []
    with suppress(RuntimeError):  # no thread can be started, so this one writes the rest
        for _ in range(min(len(left), _AT_ONCE) - 1):
            # The context holds the call's deadline.
            helper = Thread(target=copy_context().run, args=[work], daemon=True)
            helper.start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:  # an interrupt comes before any failure
        raise min(errors, key=lambda error: isinstance(error, Exception))
    return sum(counts)
