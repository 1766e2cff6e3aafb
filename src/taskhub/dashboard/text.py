"""Values as people read them. The templates escape all of it."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import UTC, datetime
from pprint import pformat

from taskhub import JobInfo

_LONGEST = 100_000
_INDENTED = 10_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PASSWORD = re.compile(r"(://[^\s:/@]*:)[^\s/]*@")
_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def plain(text: object, limit: int = _LONGEST) -> str:
    """A job's own text, less terminal colours and the passwords in any URLs."""
    clean = _PASSWORD.sub(r"\1***@", _COLOUR.sub("", str(text)[: limit + 1000]))
    return clean if len(clean) <= limit else f"{clean[:limit]}…"


def pretty(value: object) -> str:
    """As Python would write it, and indented unless it is too long for that to be quick."""
    text = repr(value)
    return plain(pformat(value, width=90, sort_dicts=False) if len(text) < _INDENTED else text)


def arguments(job: JobInfo) -> str:
    """The arguments, one after another."""
    return plain("\n".join(_each_argument(job, pretty)))


def call(job: JobInfo) -> str:
    """The arguments, on one line."""
    if len(job.body) > _INDENTED:
        return f"{len(job.body):,} bytes"
    return plain(", ".join(_each_argument(job, repr)), 120)


def _each_argument(job: JobInfo, show: Callable[[object], str]) -> list[str]:
    args, kwargs = job.arguments()
    return [*map(show, args), *(f"{name}={show(value)}" for name, value in kwargs.items())]


def number(value: float) -> str:
    return f"{value:,.0f}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else "1 s"
    unit, size = next((unit, size) for unit, size in _UNITS if seconds >= size)
    amount = seconds / size
    return f"{round(amount, 1):g} {unit}" if amount < 10 else f"{amount:,.0f} {unit}"


def relative(moment: datetime) -> str:
    seconds = round((datetime.now(UTC) - moment).total_seconds())
    if seconds == 0:
        return "now"
    return f"{duration(seconds)} ago" if seconds > 0 else f"in {duration(-seconds)}"
