"""How an attempt went."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime

from msgspec import Struct

from taskhub.backend.record import Value
from taskhub.core.attempt.tracebacks import describe, own_frames
from taskhub.core.rules.options import class_name
from taskhub.core.rules.units import instant, seconds
from taskhub.errors import Abort, Failure, Invalid, Retry, Snooze, Suspended
from taskhub.values.steps import Step

_MAX_TEXT = 2**14


class Report(Struct, omit_defaults=True, gc=False, tag=0):
    """How one attempt went, as told by the process that made it."""

    ticket: int = 0
    duration: float = 0.0
    result: Value | None = None
    more: list[Step] | None = None
    """What the task returned to continue the job."""
    failure: Failure | None = None
    kinds: list[str] | None = None
    """The classes of the exception and its members, for `retry_on`. None for a `Retry`."""
    delay: float | None = None
    final: bool = False
    """Whether another attempt would be pointless."""
    interrupted: bool = False
    unknown: bool = False
    unstarted: bool = False
    """Whether its input could not be fetched, for an outage."""
    until: float | None = None
    """Set if the job is suspended: it runs again at this time, and no sooner than `delay`."""
    blocked: bool = False
    """Whether a feature may wake it before then."""
    fields: dict[str, bytes] | None = None
    """The features' fields that the attempt has set."""
    items: list[Report] | None = None
    """For a batch whose items fared differently, the report of each."""


def failure_of(error: BaseException) -> Report:
    """In an exception group, an `Abort` decides, or else a `Retry`, or else any of its members."""
    frames, errors = own_frames(error), list(_with_members(error))
    if is_suspension(error):
        try:
            return _snoozed([each for each in errors if isinstance(each, Snooze)])
        except Invalid as invalid:
            return failure_of(invalid.with_traceback(frames))
    aborts = [each for each in errors if isinstance(each, Abort)]
    retries = [each for each in errors if isinstance(each, Retry)]
    cause = [*aborts, *retries, error][0]
    whole = describe(error, frames)
    part = whole if cause is error else describe(cause, None)
    failure = Failure(
        type(cause).__name__,
        clip(str(part)),
        clip("".join(whole.format())),
        kind=class_name(type(cause)),
    )
    if retries and not aborts:
        try:
            delays = [seconds("delay", each.delay) for each in retries if each.delay is not None]
        except Invalid as invalid:
            return failure_of(invalid.with_traceback(frames))
        return Report(failure=failure, delay=max(delays, default=None))
    kinds = dict.fromkeys(kind for each in errors for kind in type(each).__mro__)
    return Report(failure=failure, kinds=[*map(class_name, kinds)], final=bool(aborts))


def is_suspension(error: BaseException) -> bool:
    """Whether it is a `Suspended`, or an exception group that has nothing else."""
    return all(isinstance(each, Suspended | BaseExceptionGroup) for each in _with_members(error))


def _snoozed(snoozes: list[Snooze]) -> Report:
    whens = [snooze.delay for snooze in snoozes]
    instants = [instant("a snooze's end", when) for when in whens if isinstance(when, datetime)]
    delays = [seconds("a snooze", when) for when in whens if not isinstance(when, datetime)]
    return Report(until=max(instants, default=0.0), delay=max(delays, default=0.0))


def _with_members(error: BaseException) -> Iterator[BaseException]:
    yield error
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _with_members(member)


def clip(text: str) -> str:
    """Both ends of a long text, since a traceback has its cause first and its error last."""
    if len(text) > _MAX_TEXT:
        text = f"{text[: _MAX_TEXT // 2]}\n[...]\n{text[-_MAX_TEXT // 2 :]}"
    return printable(text)


def printable(text: str) -> str:
    """Text that can be stored, which lone surrogates cannot."""
    return text.encode(errors="backslashreplace").decode()


def refusal(error: str, message: str) -> Report:
    """The report of a job that another attempt would not help."""
    return Report(failure=Failure(error, clip(message)), final=True)
