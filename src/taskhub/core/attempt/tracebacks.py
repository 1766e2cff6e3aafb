"""Describing an exception. Jobs that fail together mostly do so at one place in the code."""

from __future__ import annotations

from traceback import StackSummary, TracebackException, extract_tb
from types import TracebackType
from typing import Any

from taskhub.errors import Interrupted

_MOST_STACKS = 128
_CALLERS = (
    "taskhub.core.attempt.execution",
    "taskhub.core.dependencies.managers",
    "taskhub.core.dependencies.providers",
    "taskhub.core.dependencies.shared",
    "taskhub.core.loops",
)
"""The modules that call tasks, whose frames would head every traceback."""


class _Stack(StackSummary):
    """Frames that are formatted once, which takes longer than all the rest of a failed attempt."""

    def __init__(self, frames: TracebackType | None) -> None:
        super().__init__(stack := extract_tb(frames))
        self._lines = stack.format()

    def format(self, **options: Any) -> list[str]:
        return self._lines


_stacks: dict[tuple[object, ...], _Stack] = {}


def own_frames(error: BaseException) -> TracebackType | None:
    """Its traceback, without the frames that called the task or that interrupted it."""
    first = error.__traceback__
    while first and first.tb_next and _module(first) in _CALLERS:
        first = first.tb_next
    if first and isinstance(error, Interrupted):
        last = each = first
        while each.tb_next:
            if not _module(each := each.tb_next).startswith("taskhub.worker."):
                last = each
        last.tb_next = None
    return first


def describe(error: BaseException, frames: TracebackType | None) -> TracebackException:
    """The exception with these frames, and with its causes and members."""
    if isinstance(error, BaseExceptionGroup) or any(
        other is not None for other in (error.__cause__, error.__context__)
    ):
        return TracebackException(type(error), error, frames, compact=True)
    if (stack := _stacks.get(key := _places(frames))) is None:
        if len(_stacks) >= _MOST_STACKS:
            _stacks.clear()
        stack = _stacks[key] = _Stack(frames)
    described = TracebackException(type(error), error, frames, limit=0, compact=True)
    described.stack = stack
    return described


def _module(frames: TracebackType) -> str:
    return str(frames.tb_frame.f_globals.get("__name__"))


def _places(frames: TracebackType | None) -> tuple[object, ...]:
    places: list[object] = []
    while frames:
        code = frames.tb_frame.f_code  # equal code can be in different files
        places += code, code.co_filename, frames.tb_lineno, frames.tb_lasti
        frames = frames.tb_next
    return tuple(places)
