"""Importing the parts of taskhub whose dependencies are optional."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from taskhub.errors import ConfigError


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ConfigError(
            f"this needs taskhub's extra {extra!r} (in a clone: pip install '.[{extra}]'): {error}"
        ) from None
