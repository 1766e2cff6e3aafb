"""Whether a value that has been encoded and decoded is still the value that was sent."""

from __future__ import annotations

import gc
import marshal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from enum import Enum
from functools import lru_cache
from itertools import repeat
from types import NoneType
from typing import Any
from uuid import UUID

from taskhub.values import zones
from taskhub.values.annotations import is_model
from taskhub.values.mismatch import ANNOTATE, REGISTER, Mismatch, annotate_or_register
from taskhub.values.registry import registered

MAX_NESTING = 100
SCALARS: frozenset[type] = frozenset({int, float, str, bytes, bool, NoneType})
ARRAYS = list, tuple, set, frozenset
_SIMPLE = SCALARS | {date, timedelta, UUID}


def too_deep(plain: object) -> bool:
    """Whether plain data nests past the limit. Goes level by level, at the speed of C."""
    level = [plain]
    return all(level := gc.get_referents(*level) for _ in range(MAX_NESTING + 1))


def is_plain(value: Any) -> bool:
    """Whether it is made of exact built-in types: `==` cannot tell an IntEnum from an int."""
    try:
        marshal.dumps(value)
    except ValueError:
        return False
    return True


def compare(sent: Any, arrived: Any, tagged: bool) -> None:
    """Raise `Mismatch` at the first part that would change.

    Without tags, each part must keep its class, since tags might keep it. With them, a part may
    arrive as another class, such as its base, if the two are equal.
    """
    if not (is_plain(sent) and is_plain(arrived) and (sent == arrived) is True):
        _compare(sent, arrived, tagged)


def _compare(sent: Any, arrived: Any, tagged: bool) -> None:
    kind = type(sent)
    if kind in registered:
        if not (tagged and kind is type(arrived)) or _known_to_differ(sent, arrived):
            raise _changed(sent, arrived, "make its registered decode undo its encode")
    elif kind is not type(arrived) and not _may_become(sent, arrived, tagged):
        subclass = isinstance(sent, type(arrived))
        raise _changed(sent, arrived, annotate_or_register(kind) if subclass else ANNOTATE)
    elif isinstance(sent, datetime | time):
        if not _same_moment(sent, arrived) or not (tagged or sent.fold == arrived.fold):
            raise _changed(sent, arrived, "convert it with astimezone() to UTC")
    elif names := field_names(type(arrived)):
        if is_model(kind):
            _compare_model(sent, arrived, tagged)
        else:
            ours, theirs = (map(getattr, repeat(it), names, repeat(None)) for it in (sent, arrived))
            _compare_each(names, ours, theirs, tagged, attributes=True)
        if not tagged and _known_to_differ(sent, arrived):  # as when a tuple in it became a list
            raise _changed(sent, arrived, REGISTER)
    elif isinstance(sent, list | tuple) and len(sent) == len(arrived):
        _compare_each(range(len(sent)), sent, arrived, tagged)
    elif isinstance(sent, dict | set | frozenset) and len(sent) == len(arrived):
        twins = {key: key for key in arrived}
        _compare_each(sent, sent, [twins.get(key) for key in sent], tagged)
        if isinstance(sent, dict):
            _compare_each(sent, dict.values(sent), [arrived[key] for key in sent], tagged)
    elif not (sent == arrived or (sent != sent and arrived != arrived)):
        raise _changed(sent, arrived, REGISTER)


def _compare_each(
    keys: Iterable[Any],
    sent: Iterable[Any],
    arrived: Iterable[Any],
    tagged: bool,
    attributes: bool = False,
) -> None:
    simple = SCALARS if registered else _SIMPLE
    for key, ours, theirs in zip(keys, sent, arrived):  # noqa: B905
        if (kind := type(ours)) not in simple or kind is not type(theirs) or ours != theirs:
            try:
                _compare(ours, theirs, tagged)
            except Mismatch as mismatch:
                raise mismatch.under(key, attributes) from None


def _compare_model(sent: Any, arrived: Any, tagged: bool) -> None:
    names = field_names(type(arrived))
    _compare_each(names, map(vars(sent).get, names), map(vars(arrived).get, names), tagged, True)
    if sent.__pydantic_extra__ or arrived.__pydantic_extra__:
        _compare(sent.__pydantic_extra__, arrived.__pydantic_extra__, tagged)
    if sent.__pydantic_fields_set__ != arrived.__pydantic_fields_set__:
        raise Mismatch("its unset fields would arrive set")
    for name, ours in (sent.__pydantic_private__ or {}).items():
        theirs = arrived.__pydantic_private__.get(name)
        # A lock or a client that the model makes for itself is never equal to another.
        if type(ours) is not type(theirs) or _known_to_differ(ours, theirs):
            raise _changed(ours, theirs, REGISTER).under(name, attribute=True)


def _may_become(sent: Any, arrived: Any, tagged: bool) -> bool:
    if (type(sent), type(arrived)) in ((tuple, list), (int, float)):
        return True
    if tagged and isinstance(sent, datetime) and isinstance(arrived, datetime):
        # In an hour that repeats, `==` is false between any two zone objects.
        return bool(sent == datetime.combine(sent.date(), sent.timetz()))
    if tagged and isinstance(sent, tuple) and isinstance(arrived, list):
        return True
    return tagged and (sent == arrived) is True


def _same_moment(sent: Any, arrived: Any) -> bool:
    if sent.tzinfo is arrived.tzinfo:
        return bool(sent == arrived and sent.utcoffset() == arrived.utcoffset())
    if zones.identify(sent.tzinfo) != zones.identify(arrived.tzinfo):
        return False
    return bool(sent == arrived or (isinstance(sent, datetime) and not sent - arrived))


def _known_to_differ(sent: Any, arrived: Any) -> bool:
    """Whether `==` shows a difference. It cannot for an array, or an object without `__eq__`."""
    if sent.__class__.__eq__ is object.__eq__ and not isinstance(sent, Enum):
        return False
    return (sent == arrived) is False and sent == sent


def _changed(sent: Any, arrived: Any, way_out: str) -> Mismatch:
    ours, theirs = (f"{it!r:.60} ({type(it).__name__})" for it in (sent, arrived))
    return Mismatch(f"{ours} would arrive as {theirs}", way_out)


def _field_names(kind: Any) -> Sequence[str]:
    """The fields of a pydantic model, a dataclass, a struct or an attrs class; else nothing."""
    if is_model(kind):
        return tuple(kind.model_fields)
    if hasattr(kind, "__dataclass_fields__"):
        from dataclasses import fields

        return tuple(field.name for field in fields(kind))
    attributes = getattr(kind, "__attrs_attrs__", ())
    return getattr(kind, "__struct_fields__", None) or tuple(each.name for each in attributes)


field_names: Callable[[Any], Sequence[str]] = lru_cache(1024)(_field_names)


def walk(value: Any) -> Iterator[Any]:
    """A value and everything in it but keys and members of sets, in an order its copy shares."""
    yield value
    if isinstance(value, list | tuple | Mapping):
        parts = value.values() if isinstance(value, Mapping) else value
    else:
        parts = [getattr(value, name, None) for name in field_names(type(value))]
    for part in parts:
        yield from walk(part)


def fingerprint(value: Any) -> Any:
    """Plain data that is the same for equal values, in any process and any order of keys."""
    if (parts := _parts(value)) is not None:
        return [isinstance(value, dict), *map(fingerprint, parts)]
    if hasattr(value, "get_secret_value"):
        return fingerprint(value.get_secret_value())
    if registered and type(value) not in _SIMPLE:
        for base in type(value).__mro__:
            if base in registered:
                return [base.__name__, fingerprint(registered[base].encode(value))]
    text = repr(value)  # a default such as `object()` shows its address, which is no value
    if hasattr(value, "__attrs_attrs__") and ("**********" in text or " at 0x" in text):
        return [fingerprint(getattr(value, name)) for name in field_names(type(value))]
    return type(value).__name__ if text == object.__repr__(value) else text


def alike(ours: Any, theirs: Any) -> bool:
    """Whether two values are equal, if a tuple may stand for a list."""
    parts, others = _parts(ours), _parts(theirs)
    if parts is None or others is None:
        return (ours == theirs) is True
    fits = type(ours) is type(theirs) or (type(ours), type(theirs)) == (tuple, list)
    return fits and len(parts) == len(others) and all(map(alike, parts, others))


def _parts(value: Any) -> list[Any] | None:
    """What a container holds, in an order that an equal one shares."""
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
