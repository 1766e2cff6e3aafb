"""`@taskhub.task` and `@taskhub.batch`, for modules and libraries that import no hub."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from taskhub.api import batch as batches
from taskhub.api.discovery import blank_app, declare
from taskhub.api.registry import decorate
from taskhub.api.task import AsyncTask, Decorator, Task
from taskhub.features import Options
from taskhub.features.schedules import ScheduleOptions

P = ParamSpec("P")
T = TypeVar("T")


class TaskOptions(Options, ScheduleOptions, total=False):
    """The options of a task's decorator."""

    name: str


class BatchTaskOptions(Options, batches.BatchOptions, total=False):
    """The options of a batch's decorator."""

    name: str


@overload
def task(function: Callable[P, Coroutine[Any, Any, T]], /) -> AsyncTask[P, T]: ...
@overload
def task(function: Callable[P, T], /) -> Task[P, T]: ...
@overload
def task(**options: Unpack[TaskOptions]) -> Decorator: ...
def task(function: Any = None, /, **options: Any) -> Any:
    """Like `@hub.task`, without a hub. One adopts the task with `hub.discover`."""
    return decorate(blank_app(), declare, function, options)


@overload
def batch(function: Callable[[list[T]], Any], /) -> batches.BatchTask[T, Any]: ...
@overload
def batch(**options: Unpack[BatchTaskOptions]) -> batches.BatchDecorator: ...
def batch(function: Any = None, /, **options: Any) -> Any:
    """Like `@hub.batch`, without a hub. One adopts the task with `hub.discover`."""
    return decorate(blank_app(), declare, function, options, is_batch=True)
