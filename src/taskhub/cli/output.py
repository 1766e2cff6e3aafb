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


def _plain(value: Any) -> object:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else repr(value)
