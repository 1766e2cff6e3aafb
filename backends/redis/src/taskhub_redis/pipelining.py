"""Sending a batch of new jobs in parts, so that the server stores one while the next is encoded."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import redis

from taskhub.backend import Record
from taskhub_redis import large, rows, scripts
from taskhub_redis.connections import Link
from taskhub_redis.errors import is_passing

PART = 200
"""Jobs in one part."""


def send(
    script: str,
    keys: Sequence[bytes],
    signals: Sequence[bytes],
    records: Sequence[Record],
    link: Link,
) -> Iterable[list[Any]]:
    """Send the parts without waiting for replies. Return the arguments of those not yet stored.

    These surely did not run, so they are safe to send again. An error that calls for another try of
    the whole is raised only if no part has run.
    """
    head = "EVALSHA", scripts.load(script)[1], len(keys), *keys, *signals
    parts = (
        rows.flat(page)
        for start in range(0, len(records), PART)
        for page in rows.pages(rows.to_put(records[start : start + PART]))
    )
    sent, unsent = [], []
    for args in parts:
        if large.find(args):
            unsent.append(args)
            break
        link.send(*head, *args)
        sent.append(args)

    replies = link.read_all(len(sent))
    for error in (reply for reply in replies if isinstance(reply, redis.RedisError)):
        if not is_passing(error) and not isinstance(error, redis.exceptions.NoScriptError):
            raise error
    left = [args for args, reply in zip(sent, replies, strict=True) if reply != 1] + unsent
    # With nothing stored, this may no longer be the primary, which an ordinary write finds out.
    if 1 not in replies and large.write(script, keys, [*signals, *left[0]], link):
        del left[0]
    return chain(left, parts)
