"""The arguments of the scripts that write: a row for each item."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain, compress, groupby
from operator import attrgetter, itemgetter
from typing import Any

from msgspec import json

from taskhub.backend import PAGE_BYTES, Change, Hold, Record, is_kept
from taskhub_redis.layout import encode, ticks

Row = tuple[Any, ...]

_ID, _RECORD = attrgetter("id"), attrgetter("record")


def to_put(records: Sequence[Record]) -> list[Row]:
    """Rows for `adding.lua`."""
    return list(zip(map(_ID, records), encode(records), strict=True))


def to_extend(holds: Sequence[Hold], save: bool = False) -> list[Row]:
    """Rows for `extend.lua` and `check.lua`, once they are `fenced`."""
    return _held(holds, [save] * len(holds))


def to_settle(holds: Sequence[Hold]) -> list[Row]:
    """Rows for `settle.lua`, once they are `fenced`."""
    return _held(holds, [is_kept(hold.record) for hold in holds])


def to_swap(changes: Sequence[Change]) -> list[Row]:
    """Rows for `swap.lua`."""
    return [
        (c.key, "" if c.expires is None else ticks(c.expires), _maybe(c.old), _maybe(c.new))
        for c in changes
    ]


def moving(holds: Sequence[Hold]) -> list[bool]:
    """Whether settling each of these holds touches another queue."""
    return [hold.record.queue != hold.queue and is_kept(hold.record) for hold in holds]


def flat(rows: Sequence[Row]) -> list[Any]:
    """Rows as a script's arguments."""
    return list(chain.from_iterable(rows))


def fenced(rows: Sequence[Row]) -> list[Any]:
    """The same for rows that start with a token, which `fence` takes once for each run of rows."""
    args, width = flat(rows), len(rows[0])
    runs = [(token, len(list(run))) for token, run in groupby(args[::width])]
    del args[::width]
    return [json.encode(runs), *args]


def pages(rows: Sequence[Row], payloads: int = 1) -> list[Sequence[Row]]:
    """Cut rows that end in one payload or two into parts too small to stall the server."""
    if len(rows) < 2:
        return [rows] if rows else []
    if sum(sum(map(len, map(itemgetter(at), rows))) for at in range(-payloads, 0)) <= PAGE_BYTES:
        return [rows]
    return pages(rows[: len(rows) // 2], payloads) + pages(rows[len(rows) // 2 :], payloads)


def verdicts(count: int, refused: Iterable[int]) -> list[bool]:
    """Whether each of so many rows was accepted, from the numbers of those that were not."""
    accepted = [True] * count
    for number in refused:
        accepted[number] = False
    return accepted


def _held(holds: Sequence[Hold], stored: list[bool]) -> list[Row]:
    """Each hold's token and id, and its entry if that is to be stored."""
    entries = iter(encode(map(_RECORD, compress(holds, stored))))
    return [
        (hold.token, hold.record.id, next(entries) if store else b"")
        for hold, store in zip(holds, stored, strict=True)
    ]


def _maybe(value: bytes | None) -> bytes:
    """Tell absence from an empty value, as a script's arguments cannot."""
    return b"" if value is None else b"=" + value
