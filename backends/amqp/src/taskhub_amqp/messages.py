"""Records as AMQP messages, and back. This is stored format.

A task's job is its packed record, marked by the `type` property. A plain message has its own body
and content type, for other programs to read, and the rest of its record in the header `taskhub`.
Anything else is another program's message, which keeps its properties when it is stored again.
"""

from __future__ import annotations

import re
import struct
from contextlib import suppress
from copy import copy
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Struct, msgpack
from msgspec.structs import replace
from pika import BasicProperties, data
from pika.exceptions import AMQPError

from taskhub.backend import (
    FORMAT,
    MAX_NAME,
    PRIORITIES,
    Record,
    State,
    check_format,
    new_id,
    pack,
    unpack,
)
from taskhub_amqp.channel import Delivery
from taskhub_amqp.url import Url

_QUEUED = State.QUEUED  # on Python 3.11, naming an enum's member is as slow as a call
_TYPES = {"json": "application/json", "msgpack": "application/msgpack"}
_JOB = re.compile(r"taskhub\.job\.(\d{1,9})")

# Headers that apply to one delivery. Sent again, they would drop, copy or misroute the message.
_SPENT = re.compile(r"taskhub($|-)|x-(first-|last-)?death|x-(delivery|acquired)-count|B?CC$")

# All properties must fit in one frame, which a server may limit to 4 kB.
_HEADER_ROOM = 2000
_FRAMING = 20
"""Bytes of that frame that are not properties."""


class Job(Struct, gc=False):
    """A delivery, decoded."""

    record: Record
    reply: str
    """The queue for its reports, if anyone follows it."""
    delivery: Delivery
    details: dict[str, Any] | None = None
    """What the consumer of a plain message is told about the delivery."""


class Origin(Struct, frozen=True, array_like=True):
    """How a plain message first arrived."""

    exchange: str
    routing_key: str


class Extra(Struct, array_like=True):
    """The header `taskhub`."""

    format: int
    reply: str = ""
    record: bytes = b""
    """The record without its body. Empty if that is too big: the body is then the record."""
    origin: Origin | None = None


def _encode(properties: BasicProperties) -> bytes:
    return b"".join(properties.encode())


STORED = _encode(BasicProperties(delivery_mode=2))


def encode(
    record: Record,
    reply: str,
    headers: dict[str, Any] | None,
    source: Delivery | None,
    frame_max: int,
    split: bool = False,
    packed: bytes = b"",
) -> tuple[bytes, bytes]:
    """The properties and the body. Reports go to `reply`; `source` is how the job was delivered.

    With `split`, a task's job takes the form of a plain message, whose body is a little smaller.
    `packed` is the result of `pack(record)`, if the caller has that already.
    """
    if record.task and not split:
        return _job(reply, tuple(headers.items()) if headers else ()), packed or pack(record)
    extra, body = Extra(FORMAT, reply, _for_header(record)), record.body
    if len(extra.record) > _HEADER_ROOM:
        extra.record, body = b"", pack(record)
    fresh = BasicProperties(_TYPES.get(record.codec, "application/octet-stream"))
    properties = fresh
    if source and not _JOB.fullmatch(str(_properties(source.properties).type)):
        properties = copy(_properties(source.properties))
        before = _extra(properties)
        extra.origin = before.origin if before else _origin(source)
        properties.expiration = properties.user_id = None
    ours = {**(headers or {}), "taskhub": msgpack.encode(extra)}
    for each, theirs in (properties, _their_headers(properties)), (fresh, {}):
        each.delivery_mode, each.message_id, each.headers = 2, record.id, theirs | ours
        # Another program's headers are dropped if they cannot be encoded again, or do not fit.
        with suppress(ValueError, TypeError, AMQPError):
            if len(encoded := _encode(each)) < min(frame_max - _FRAMING, 2**16):
                break
    return encoded, body


def least_size(record: Record) -> int:
    """The size of the smallest body that `encode` can give this record."""
    fits_header = len(_for_header(record)) <= _HEADER_ROOM
    return len(record.body if fits_header else pack(record))


def _for_header(record: Record) -> bytes:
    """The record without its body and, if that would not fit, without its history too."""
    rest = pack(replace(record, body=b""))
    return rest if len(rest) <= _HEADER_ROOM else pack(replace(record, body=b"", history=b""))


def decode(delivery: Delivery, queue: str, url: Url) -> Job:
    """Read a message as a job that is waiting in `queue`, wherever it was first sent."""
    if job := _read_job(delivery.properties):
        version, reply = job
        check_format(version, str(url))
        record = unpack(delivery.body, "", queue)
        record.id, record.queue, record.state = record.id or new_id(), queue, _QUEUED
        return Job(record, reply, delivery)
    properties = _properties(delivery.properties)
    if extra := _extra(properties):
        check_format(extra.format, str(url))
        record = unpack(extra.record or delivery.body, _id(properties), queue)
        record.queue, record.state = queue, State.QUEUED
        if extra.record:
            record.body = delivery.body
    else:
        priority = min(properties.priority or 0, PRIORITIES[0])
        record = Record(_id(properties), queue, priority, body=delivery.body)
    origin = (extra and extra.origin) or _origin(delivery)
    details = {
        **{name: value for name, value in vars(properties).items() if value is not None},
        **msgspec.structs.asdict(origin),
        "content_type": properties.content_type,
        "headers": _their_headers(properties),
        "redelivered": delivery.redelivered or bool(record.lapses or record.strikes),
    }
    return Job(record, extra.reply if extra else "", delivery, _plain(details))


def routing_key(delivery: Delivery) -> str:
    """The key that it was published with. taskhub uses the name of the queue where it ends up."""
    return _origin(delivery).routing_key


def header(delivery: Delivery, name: str) -> Any:
    """The value of one of its headers, or None."""
    return (_properties(delivery.properties).headers or {}).get(name)


@lru_cache(256)
def _job(reply: str, headers: tuple[tuple[str, Any], ...]) -> bytes:
    properties = BasicProperties(headers=dict(headers) or None, delivery_mode=2)
    properties.type, properties.reply_to = f"taskhub.job.{FORMAT}", reply or None
    return _encode(properties)


@lru_cache(256)
def _read_job(encoded: bytes) -> tuple[int, str] | None:
    properties = _properties(encoded)
    job = _JOB.fullmatch(str(properties.type))
    return (int(job[1]), _plain(properties.reply_to or "")) if job else None


@lru_cache(16)
def _properties(encoded: bytes) -> BasicProperties:
    try:
        return BasicProperties().decode(encoded)
    except (AMQPError, ArithmeticError, ValueError, IndexError, struct.error):
        return BasicProperties()


def _extra(properties: BasicProperties) -> Extra | None:
    try:
        return msgpack.decode((properties.headers or {})["taskhub"], type=Extra)
    except (KeyError, TypeError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def _origin(delivery: Delivery) -> Origin:
    exchange, at = data.decode_short_string(delivery.route, 0)
    return Origin(_plain(exchange), _plain(data.decode_short_string(delivery.route, at)[0]))


def _their_headers(properties: BasicProperties) -> dict[Any, Any]:
    return {k: v for k, v in (properties.headers or {}).items() if not _SPENT.match(str(k))}


def _id(properties: BasicProperties) -> str:
    id = properties.message_id
    if isinstance(id, str) and id.isprintable() and 0 < len(id.encode()) <= MAX_NAME:
        return id
    return new_id()


def _plain(value: Any) -> Any:
    """Make an AMQP field fit for JSON."""
    match value:
        case None | str() | bool() | float():
            return value
        case int():
            return int(value)
        case bytes():
            return value.decode(errors="backslashreplace")
        case list():
            return [_plain(item) for item in value]
        case dict():
            return {_plain(key): _plain(item) for key, item in value.items()}
    return msgspec.to_builtins(value)
