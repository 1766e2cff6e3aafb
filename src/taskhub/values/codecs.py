"""Codecs: plain data to bytes and back."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from types import NoneType
from typing import Any

import msgspec

from taskhub.backend.record import TAGGED
from taskhub.errors import Invalid
from taskhub.plugins import load


class Codec(msgspec.Struct, frozen=True):
    """Turns plain data into bytes and back.

    To add one, register an instance under the entry point group `taskhub.codecs`. `encode` is given
    only dicts, lists, tuples, text, numbers, booleans and None; and bytes too, if it is `binary`,
    in which case dicts may also have keys other than text.
    """

    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]
    binary: bool = False
    exact: frozenset[type] = frozenset()
    """Types whose every value it either keeps or refuses, so that none needs trying out."""


class TaggedCodec(Codec, frozen=True):
    """A codec as it reads a body that has tags in it."""


class TaggedBody(bytes):
    """A body that has tags in it. It is stored with `TAGGED` after its codec's name.

    Only a body so marked is searched for tags, so no other program's dict is mistaken for one.
    """


def _only_bytes(value: Any) -> bytes:
    match value:
        case bytes(data) | [bytes(data)]:
            return data
    raise TypeError("the raw codec carries one bytes value and nothing else")


_SCALARS: frozenset[type] = frozenset({int, str, bool, NoneType})
_BUILT_IN = {
    "json": Codec(msgspec.json.Encoder().encode, msgspec.json.Decoder().decode, exact=_SCALARS),
    "msgpack": Codec(
        msgspec.msgpack.Encoder().encode,
        msgspec.msgpack.Decoder().decode,
        binary=True,
        exact=_SCALARS | {float, bytes},
    ),
    "raw": Codec(_only_bytes, bytes, binary=True, exact=frozenset({bytes})),
}
_BUILT_IN["bytes"] = _BUILT_IN["raw"]


@cache
def codec_named(name: str) -> Codec:
    """A built-in codec or a plugin's, by the name that an option or a record gives."""
    if name.endswith(TAGGED):
        return TaggedCodec(*msgspec.structs.astuple(codec_named(name.removesuffix(TAGGED))))
    codec: Codec | None = _BUILT_IN.get(name) or load("taskhub.codecs", name)
    if codec is None:
        raise Invalid(f"unknown codec {name!r}: use json, msgpack, raw or an installed plugin's")
    return codec
