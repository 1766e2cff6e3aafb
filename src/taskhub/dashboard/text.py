"""Values as people read them. The templates escape all of it."""

from __future__ import annotations

import re
from pprint import pformat

from taskhub import JobInfo
from taskhub.api.passwords import redacted
from taskhub.api.wording import each_argument

_LONGEST = 100_000
_INDENTED = 10_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def plain(text: object, limit: int = _LONGEST) -> str:
    """A job's own text, without terminal colours or the passwords in any URLs."""
    clean = redacted(_COLOUR.sub("", str(text)[: limit + 1000]), prose=True)
    return clean if len(clean) <= limit else f"{clean[:limit]}…"


def beginning(text: str) -> str:
    """Like `plain`, for a message that may have been cut off, perhaps within a password."""
    return redacted(plain(text, 500), prose=True, cut_off=True)


def pretty(value: object) -> str:
    """A value as Python would write it, indented unless it is too long to indent quickly."""
    text = repr(value)
    # Indenting breaks long bytes anywhere, and `plain` would not know half a password.
    if len(text) < _INDENTED and redacted(text, prose=True) == text:
        text = pformat(value, width=90, sort_dicts=False)
    return plain(text)


def brief(value: object) -> str:
    """A value as Python would write it, cut to a line or two."""
    return plain(repr(value), 300)


def arguments(job: JobInfo) -> str:
    """A job's arguments, each starting on a new line."""
    return plain("\n".join(each_argument(job, pretty)))


def call(job: JobInfo) -> str:
    """A job's arguments on one short line, or their size if they are large."""
    if len(job.body) > _INDENTED:
        return f"{len(job.body):,} bytes"
    return plain(", ".join(each_argument(job, repr)), 120)


def number(value: float) -> str:
    """A whole number, with commas between the thousands."""
    return f"{value:,.0f}"
