"""Large entries, which travel by plain commands, since Lua hashes every string that it is given.

A claim leaves them out, and they are read after it. A write is one transaction, in which the script
stores a short stand-in for each, and so decides in its usual way whether the entry is stored. Then:

1. `make_room` removes the stand-in, if it was stored. Otherwise it sees that the field is taken.
2. HSETNX stores the entry, if the field is free.
3. `clear_room` removes what step 1 may have put there to take the field.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from redis.exceptions import NoScriptError, ResponseError

from taskhub_redis import scripts
from taskhub_redis.connections import FEW, Link
from taskhub_redis.layout import HOLDERS, JOBS, LARGE, stand_in, token_of


def read(keys: Sequence[bytes], ids: list[bytes], token: str, link: Link) -> list[bytes | None]:
    """The entries of jobs that were just claimed, or None for each whose lease has been lost."""
    link.send("HMGET", keys[JOBS], *ids)
    link.send("HMGET", keys[HOLDERS], *ids)  # second, so that it vouches for what was read
    entries, holders = link.read(), link.read()
    return [
        entry if holder and token_of(holder) == token.encode() else None
        for entry, holder in zip(entries, holders, strict=True)
    ]


def find(args: Sequence[Any]) -> list[int]:
    """The places of the large entries among a script's arguments."""
    if len(args) > FEW:
        return []
    return [at for at, each in enumerate(args) if type(each) is bytes and len(each) >= LARGE]


def write(script: str, keys: Sequence[bytes], args: Sequence[Any], link: Link) -> Any:
    """Run a script on a queue. Each entry among its arguments must follow its job's id."""
    places = find(args)
    if places and (replies := _transact(link, _commands(script, keys, args, places))):
        reply, *others = replies
        if not isinstance(reply, Exception):
            for other in others:
                if isinstance(other, Exception):  # reworded, so that it is not tried again
                    raise ResponseError(f"a large job was not stored whole: {other}")
            return reply
        if not isinstance(reply, NoScriptError):
            raise reply
    return scripts.evaluate(script, keys, args, link)


def _commands(
    script: str, keys: Sequence[bytes], args: Sequence[Any], places: list[int]
) -> list[tuple[Any, ...]]:
    jobs, short = keys[JOBS], list(args)
    commands: list[tuple[Any, ...]] = []
    for at in places:
        id, entry = args[at - 1], args[at]
        short[at] = stand_in(entry, at)
        commands += [
            ("EVAL", scripts.load("make_room")[0], 1, jobs, id, short[at]),
            ("HSETNX", jobs, id, entry),
            ("EVAL", scripts.load("clear_room")[0], 1, jobs, id),
        ]
    return [("EVALSHA", scripts.load(script)[1], len(keys), *keys, *short), *commands]


def _transact(link: Link, commands: list[tuple[Any, ...]]) -> list[Any] | None:
    """Run commands together. None if the server ran none of them, as when it is full."""
    try:
        link.call("MULTI")  # on its own, since if it is refused, the rest must not be sent
    except ResponseError:
        return None
    for command in (*commands, ("EXEC",)):
        link.send(*command)
    replies = link.read_all(len(commands) + 1)[-1]
    return replies if isinstance(replies, list) else None
