"""Plain lines and JSON. Answers go to stdout, and remarks about them to stderr."""

from __future__ import annotations

import re
import sys
from typing import Any

import click
from msgspec import json

from taskhub.api.passwords import redacted
from taskhub.worker.logs.style import inert


def say(text: str, end: str = "\n") -> None:
    """Print text to stdout, with its control characters spelt out."""
    print(inert(text), end=end, flush=True)


def note(text: str) -> None:
    """Print a remark to stderr, without the password of any URL that it quotes."""
    print(inert(redacted(text)), file=sys.stderr, flush=True)


def emit(value: object) -> None:
    """Print a value as one line of JSON, in UTF-8 whatever the locale."""
    click.echo(to_json(value).encode())


def answer(as_json: bool, value: object, text: str) -> None:
    """Print a command's answer: `value` as JSON if that was asked for, and otherwise `text`."""
    if as_json:
        emit(value)
    else:
        say(text)


def to_json(value: object) -> str:
    """Any value as one line of JSON that is safe to show on a terminal."""
    text = json.format(json.encode(value, enc_hook=_plain).decode(), indent=0)
    # JSON lets these control characters through, and some terminals obey them.
    return re.sub(r"[\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", text)


def _plain(value: Any) -> object:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else repr(value)
