"""The few things that every backend would otherwise write for itself."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

from taskhub.backend.protocols import BATCH, PAGE_BYTES
from taskhub.backend.record import FORMAT, MAX_RECORD
from taskhub.errors import FormatError

T = TypeVar("T")

_HOST = r"(?:[\w.-]++|\[[\w:.%]++\])(?::\d{1,5}+)?+"
_WITHOUT_USER = re.compile(
    rf"(?i)https?://{_HOST}[/?#]|sqlite:///|[\w+.-]+://{_HOST}(?:,{_HOST})*/[^:@?]*\?[\w.-]+="
)
"""The starts of URLs in which a later `@` ends no password. A server's password may have a raw `/`
or `?`, so of its URL only a path with a query counts."""
_WEB_USER = re.compile(rf"(?i)^(https?://[^:/?#]*:)[^/?#]*@(?={_HOST}[/?#])")
_SECRET = re.compile(
    r"(?i)([?&;,](?:\w*+[.-])*+(?=\w*?(?:password|secret|token|properties))\w*+=)[^&]*"
)


def check_format(found: int, url: str) -> None:
    """Refuse data that a newer taskhub wrote."""
    if found > FORMAT:
        raise FormatError(
            f"the data at {redact(url)} is in format {found}, and this taskhub reads up to "
            f"format {FORMAT}: upgrade taskhub"
        )


def redact(url: str) -> str:
    """Hide a URL's passwords, even where the URL is malformed."""
    url = _SECRET.sub(r"\1***", url)
    if _WITHOUT_USER.match(url):
        return url
    if _WEB_USER.match(url):
        return _WEB_USER.sub(r"\1***@", url)
    return re.sub(r"(?s)^((?:[\w+.-]+://)?+[^:]*:).*@", r"\1***@", url)


def group_by(items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    """Split a batch, say by queue, keeping the order within each part."""
    groups: dict[str, list[T]] = {}
    for name, run in groupby(items, key):
        groups.setdefault(name, []).extend(run)
    return groups


def batches(
    items: Sequence[T], weigh: Callable[[T], int] | None = None, most: int = BATCH
) -> Iterator[Sequence[T]]:
    """Cut a list into parts of at most so many items and, by `weigh`, `MAX_RECORD` bytes."""
    for start in range(0, len(items), most):
        part = items[start : start + most]
        if weigh and len(part) > 1 and sum(map(weigh, part)) > MAX_RECORD:
            yield from batches(part, weigh, most=(len(part) + 1) // 2)
        else:
            yield part


def one_page(items: Iterable[T], weigh: Callable[[T], int], most: int = PAGE_BYTES) -> list[T]:
    """Take items, up to and including the one that brings their weight to `most` bytes."""
    page = []
    for item in items:
        page.append(item)
        if (most := most - weigh(item)) <= 0:
            break
    return page
