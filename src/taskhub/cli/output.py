"""Plain lines and JSON. Answers go to stdout, and remarks about them to stderr."""

from __future__ import annotations

import re
import sys
from typing import Any

from msgspec import json

from taskhub.worker.logs import inert


def say(text: str, end: str = "\n") -> None:
    print(inert(text), end=end, flush=True)


def note(text: str) -> None:
    print(inert(text), file=sys.stderr, flush=True)


def emit(value: object) -> None:
    """One line of JSON."""
    print(to_json(value), flush=True)


def answer(as_json: bool, value: object, text: str) -> None:
    if as_json:
        emit(value)
    else:
        say(text)


def to_json(value: object) -> str:
    text = json.format(json.encode(value, enc_hook=_plain).decode(), indent=0)
    # JSON lets these control characters through, and some terminals obey them.
    return re.sub(r"[\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def span(seconds: float) -> str:
    """A length of time, in the largest unit that it has two of."""
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{round(seconds, 2 if seconds < 1 else 1 if seconds < 10 else 0):g} s"


def _plain(value: Any) -> object:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else repr(value)
