"""The filters by which operators choose jobs, and the test of one job against them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypedDict

from taskhub.api.info import JobInfo, arguments_of, title_of
from taskhub.backend import Record, State
from taskhub.core.feature import Features
from taskhub.core.rules import history
from taskhub.core.rules.options import refuse_unknown
from taskhub.errors import Invalid
from taskhub.features.tags import check_tag
from taskhub.features.tags.index import tags_of
from taskhub.storage.failed import error_of
from taskhub.values.plain import plain_value


class Filters(TypedDict, total=False):
    """Which jobs a call is about. A job must match all that are given, and None stands for any."""

    task: str | None
    """A job's `title`."""
    tag: str | None
    error_name: str | None
    """The whole name of its last error, such as "KeyError"."""
    error: str | None
    """Any part of its last error."""
    search: str | None
    """Any part of its arguments, or of the errors of its attempts, in any case."""
    ids: Sequence[str] | None
    where: Callable[[JobInfo], bool] | None


_PARTS = ("error", "search")
"""The filters that, if they were empty, would match every job."""


def check(filters: Filters) -> Filters:
    """Refuse what is wrong, and return the filters that are not None."""
    refuse_unknown(filters, Filters.__annotations__)
    given: Any = {name: value for name, value in filters.items() if value is not None}
    for name, value in given.items():
        if name == "tag":
            check_tag(name, value)
        elif name == "ids":
            ids = list(value) if isinstance(value, Iterable) else [None]
            if isinstance(value, str) or not all(isinstance(id, str) for id in ids):
                raise Invalid(f"ids must be a list of jobs' ids, not {value!r:.200}")
            given[name] = list(dict.fromkeys(ids))
        elif name == "where":
            if not callable(value):
                raise Invalid(f"where must be a function of a JobInfo, not {value!r:.200}")
        elif not isinstance(value, str) or (name in _PARTS and not value):
            raise Invalid(f"{name} must be some text, not {value!r:.200}")
    checked: Filters = given
    return checked


def matcher(filters: Filters, features: Features) -> Callable[[Record, State], bool]:
    """Make the test of a record that is in a state. Its id is not looked at."""
    task, tag, where = filters.get("task"), filters.get("tag"), filters.get("where")
    name, error = filters.get("error_name"), filters.get("error")
    has_text = _finder(text.casefold()) if (text := filters.get("search")) else None

    def match(record: Record, state: State) -> bool:
        return (
            (task in (None, record.task) or task == title_of(record.task, record.queue))
            and (tag is None or tag in tags_of(record))
            and (name is None or _has_error(record, name))
            and (error is None or error in str(record.error or ""))
            and (has_text is None or has_text(record))
            and (where is None or where(JobInfo.of(record, state, features)))
        )

    return match


def _has_error(record: Record, name: str) -> bool:
    return bool(record.error or record.state is State.FAILED) and error_of(record) == name


def _finder(text: str) -> Callable[[Record], bool]:
    """Make the test for text in a job. Decoding is slow, so plain JSON is read as it is stored."""
    # JSON writes None and the exponents of floats in its own way, and all else as it is shown.
    is_as_stored = not (text in "none" or re.fullmatch(r"-?[\d.]*e[+-]\d*", text))
    may_be_syntax = text in "kwargs null" or re.search(r'[][{}",:]', text)

    def has_text(record: Record) -> bool:
        decode = True
        if is_as_stored and record.codec == "json" and b"\\" not in record.body:
            decode = text in record.body.decode(errors="replace").casefold()
            if decode and not may_be_syntax:
                return True
        return any(text in part.casefold() for part in _texts(record, with_arguments=decode))

    return has_text


def _texts(record: Record, with_arguments: bool) -> Iterator[str]:
    """A job's arguments and errors, as an operator is shown them: with no secrets or escapes."""
    if with_arguments:
        yield from _leaves(arguments_of(record))
    if record.input:
        yield from _leaves(plain_value(record.input))
    if record.error:
        yield str(record.error)
    if record.history:
        yield from (str(entry.failure) for entry in history.attempts(record) if entry.failure)


def _leaves(value: object) -> Iterator[str]:
    parts = [value]
    for part in parts:
        if isinstance(part, dict):
            parts += [*part, *part.values()]
        elif isinstance(part, list | tuple | set | frozenset):
            parts += part
        else:
            yield part.decode(errors="replace") if isinstance(part, bytes) else str(part)
