"""One value's journey, guided by its annotation."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import msgspec

from taskhub.backend import MAX_MESSAGE
from taskhub.errors import Invalid
from taskhub.values.codecs import Codec
from taskhub.values.fidelity import MAX_NESTING, change, too_deep

_SCALARS = frozenset({int, float, str, bytes, bool, NoneType})
_BYTES = (bytes,)


class Shape:
    """A parameter, a result or a plain message: what it is called, and its annotation."""

    def __init__(self, name: str, annotation: Any = Any) -> None:
        self.name = name
        self.annotation = Any if annotation is object else annotation
        self.scalars = _SCALARS
        """The types that need no conversion."""
        if self.annotation is not Any:
            self.scalars = frozenset(s for s in _SCALARS if s in alternatives(annotation))

    def encode(self, value: Any, codec: Codec) -> bytes:
        return encode(self.name, self.lower(value, codec), codec)

    def decode(self, data: bytes, codec: Codec) -> Any:
        return self.lift(codec.decode(data), codec)

    def lower(self, value: Any, codec: Codec) -> Any:
        """Turn a value into plain data, or refuse it if it would not come back the same."""
        if type(value) in self.scalars and type(value) in codec.exact:
            return value
        try:
            plain = msgspec.to_builtins(
                value,
                builtin_types=_BYTES if codec.binary else None,
                str_keys=not codec.binary,
                enc_hook=_lower_custom,
            )
            if too_deep(plain):
                raise RecursionError
            problem = change(value, self.decode(encode(self.name, plain, codec), codec))
        except Invalid:
            raise
        except RecursionError:
            problem = f"it is nested deeper than the limit of {MAX_NESTING} levels"
        except Exception as error:
            problem = str(error)
        if problem is None:
            return plain
        hint = "; an annotation may let it through" if self.annotation is Any else ""
        raise Invalid(f"{self.name} cannot be sent: {problem}{hint}")

    def lift(self, plain: Any, codec: Codec) -> Any:
        """Turn plain data into what the annotation asks for."""
        if self.annotation is Any or type(plain) in self.scalars:
            return plain
        return msgspec.convert(
            plain,
            self.annotation,
            builtin_types=_BYTES if codec.binary else None,
            str_keys=not codec.binary,
            dec_hook=_lift_custom,
        )


def encode(name: str, plain: Any, codec: Codec) -> bytes:
    try:
        data = codec.encode(plain)
    except Exception as error:
        raise Invalid(f"{name} cannot be sent: {error}") from None
    if len(data) > MAX_MESSAGE:
        raise Invalid(
            f"{name} cannot be sent: {len(data):,} bytes is too large, past the message size "
            f"limit of {MAX_MESSAGE // 2**20} MiB; store the data elsewhere and send its name"
        )
    return data


def alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = get_origin(annotation) in (Union, UnionType)
    return get_args(annotation) if is_union else (annotation,)


def without(annotation: Any, unwanted: Callable[[type], bool]) -> Any:
    """The annotation, less those of its alternatives that are unwanted classes."""
    kept = tuple(
        option
        for option in alternatives(annotation)
        if not (isinstance(kind := get_origin(option) or option, type) and unwanted(kind))
    )
    return Union[kept] if kept else Any  # noqa: UP007


def _lower_custom(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, round_trip=True)
    if isinstance(value, PurePath):
        return str(value)
    raise TypeError(f"{type(value).__name__} is not a type that can be encoded")


def _lift_custom(kind: Any, plain: Any) -> Any:
    if hasattr(kind, "model_validate_json"):
        return kind.model_validate_json(msgspec.json.encode(plain))
    if isinstance(kind, type) and issubclass(kind, PurePath):
        return kind(plain)
    return plain
