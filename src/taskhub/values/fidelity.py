"""Whether a value that has been encoded and decoded is still the value that was sent."""

from __future__ import annotations

import gc
import marshal
from datetime import datetime, time
from typing import Any

MAX_NESTING = 100


def too_deep(plain: object) -> bool:
    """Whether plain data nests past the limit. Goes level by level, at the speed of C."""
    level = [plain]
    return all(level := gc.get_referents(*level) for _ in range(MAX_NESTING + 1))


def change(sent: Any, arrived: Any) -> str | None:
    """Say how the first part that differs would change, or return None if none does."""
    if _plain(sent) and _plain(arrived) and sent == arrived:
        return None
    return _change(sent, arrived)


def fingerprint(value: Any) -> Any:
    """Plain data that is the same for equal values, in any process and any order of keys."""
    if (parts := _parts(value)) is not None:
        return [isinstance(value, dict), *map(fingerprint, parts)]
    text = repr(value)  # a default such as `object()` shows its address, which is no value
    return type(value).__name__ if text == object.__repr__(value) else text


def _plain(value: Any) -> bool:
    """Whether it is made of exact built-in types: `==` cannot tell an IntEnum from an int."""
    try:
        marshal.dumps(value)
    except ValueError:
        return False
    return True


def _change(sent: Any, arrived: Any) -> str | None:
    kinds = type(sent), type(arrived)
    if kinds[0] is not kinds[1] and kinds not in ((tuple, list), (int, float)):
        return (
            f"{sent!r:.60} ({kinds[0].__name__}) would arrive as "
            f"{arrived!r:.60} ({kinds[1].__name__})"
        )
    if isinstance(sent, datetime | time) and getattr(sent.tzinfo, "key", "UTC") != "UTC":
        return f"{sent} would lose its zone, {sent.tzinfo}; send it in UTC, and the zone's name too"
    parts, others = _parts(sent), _parts(arrived)
    if parts is not None and others is not None and len(parts) == len(others):
        return next(filter(None, map(_change, parts, others)), None)
    if sent == arrived or (sent != sent and arrived != arrived):
        return None
    return f"{sent!r:.60} would arrive as {arrived!r:.60}"


def _parts(value: Any) -> list[Any] | None:
    """What a container holds, in an order that its copy shares."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return [part for key in sorted(value, key=repr) for part in (key, value[key])]
    if isinstance(value, set | frozenset):
        return sorted(value, key=lambda item: repr(float(item) if type(item) is int else item))
    if hasattr(value, "model_dump"):
        return [part for _, part in value]
    names = getattr(value, "__struct_fields__", None) or getattr(value, "__dataclass_fields__", ())
    return [getattr(value, name, None) for name in names] or None
