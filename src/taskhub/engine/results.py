"""Reading a result: one task's, a group's, or the failure that a `catch` is given."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import repeat
from typing import Any, get_args, get_origin

from msgspec import msgpack

from taskhub.backend import Change
from taskhub.backend.record import Failure, Value
from taskhub.engine.app import App
from taskhub.engine.connection import Connection
from taskhub.errors import JobNotFound
from taskhub.rules.steps import FAILURE
from taskhub.values.codecs import codec_named
from taskhub.values.fitting import may_fit
from taskhub.values.shape import Shape, without

Part = Value | Failure | None
"""One member's place in its group's result."""

GROUP = "~group"
STASH = "~stash"
PIECE = 2**20

_ANY = Shape("the result")
_parts = msgpack.Decoder(list[Part]).decode


def read(app: App, value: Value | None, shape: Shape = _ANY, task: str = "") -> Any:
    """Decode by the reader's annotation or, lacking one, by that of the task that returned it."""
    if value is None:
        return None
    if value.codec == FAILURE:
        return msgpack.decode(value.data, type=Failure)
    if value.codec in (GROUP, STASH):
        parts = _parts(inline(app.connection, value).data if value.codec == STASH else value.data)
        if not may_fit(list, shape.annotation):
            raise ValueError(f"{shape.name} cannot hold a group's list of results")
        container, shapes = _members(shape.annotation, len(parts))
        return container(
            part if isinstance(part, Failure) else read(app, part, member)
            for part, member in zip(parts, shapes, strict=False)
        )
    if shape.annotation is Any and (source := app.tasks.get(value.task or task)):
        shape = source.signature.result
    return shape.decode(value.data, codec_named(value.codec))


def stash(connection: Connection, value: Value, prefix: str, expires: float | None) -> Value:
    """Put a group's result in the table, in pieces, and return a reference to it."""
    pieces = range(0, len(value.data), PIECE)
    connection.swap(
        [Change(f"{prefix}{at:012x}", None, value.data[at : at + PIECE], expires) for at in pieces]
    )
    return Value(prefix.encode(), STASH)


def inline(connection: Connection, reference: Value) -> Value:
    data = b"".join(piece for _, piece in connection.scan(reference.data.decode(), page=8))
    if not data:
        raise JobNotFound("the group's results are no longer kept")
    return Value(data, GROUP)


def _members(annotation: Any, count: int) -> tuple[Any, Iterable[Shape]]:
    """The container that an annotation asks for, and the shape of each member in it."""
    origin, args = get_origin(annotation) or annotation, get_args(annotation)
    shapes = [Shape("a result", without(arg, lambda kind: kind is Failure)) for arg in args]
    container = origin if origin in (tuple, set, frozenset) else list
    if origin is tuple and Ellipsis not in args and len(args) == count:
        return container, shapes
    return container, repeat(shapes[0] if len(args) == 1 or Ellipsis in args else _ANY)
