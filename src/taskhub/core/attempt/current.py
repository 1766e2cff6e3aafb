"""The running job, as its own code and the middleware see it."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from datetime import datetime
from types import CodeType
from typing import Any, ParamSpec, TypeVar, overload

from taskhub.backend import Record
from taskhub.core.attempt.reports import printable
from taskhub.core.attempt.steps import Child, Steps
from taskhub.core.feature import Features
from taskhub.core.rules.units import Duration
from taskhub.errors import Invalid, InvalidStep, TaskhubError

P = ParamSpec("P")
T = TypeVar("T")

Note = Callable[[str | tuple[float, str] | None], object]
"""Takes a piece of the job's log, its progress, or None if it has got past its earlier crashes."""


class RunningJob:
    """The job that is being run. `args` and `kwargs` are its decoded arguments."""

    __slots__ = (
        "_delivery",
        "_features",
        "_items",
        "_note",
        "_record",
        "_steps",
        "_token",
        "args",
        "kwargs",
    )

    _features: Features
    _items: list[Any]
    """Set only for a batch."""
    args: list[Any]
    kwargs: dict[str, Any]

    def __init__(
        self, record: Record, delivery: dict[str, Any] | None, note: Note, token: str = ""
    ) -> None:
        """`token` is that of its lease. A task that is called directly has none."""
        self._record, self._delivery, self._note = record, delivery, note
        self._token = token
        self._steps: Steps | None = None

    @property
    def id(self) -> str:
        """The job's id."""
        return self._record.id

    @property
    def task(self) -> str:
        """The task's name, or for a plain message, an empty one."""
        return self._record.task

    @property
    def queue(self) -> str:
        """The queue that it was claimed from."""
        return self._record.queue

    @property
    def priority(self) -> int:
        """Its priority, from -10 to 10."""
        return self._record.priority

    @property
    def attempt(self) -> int:
        """The number of this attempt, which is 1 the first time."""
        return self._record.attempts + 1

    @property
    def headers(self) -> dict[str, str]:
        """The headers that it was enqueued with."""
        return self._record.headers or {}

    @property
    def delivery(self) -> dict[str, Any]:
        """Its queue and whether it was redelivered, and whatever else the transport knows."""
        return delivery_of(self._record, self._delivery)

    @property
    def group(self) -> str | None:
        """The id of the job whose group this one is a member of."""
        return self._features.describe(self._record).get("group") if self._record.extra else None

    def progress(self, fraction: float, message: str = "") -> None:
        """Tell whoever asks for `job.info()` how far along it is, from 0 to 1."""
        if not 0 <= fraction <= 1:
            raise Invalid(f"progress must be from 0 to 1, not {fraction!r}")
        self._note((float(fraction), printable(str(message)[:500])))

    @property
    def snoozes(self) -> int:
        """How often it has raised `Snooze`."""
        return self._open_steps().snoozes

    @property
    def step_key(self) -> str:
        """Inside a step: a key that is the same each time this step runs, and no other step's."""
        return self._open_steps().key()

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the function and store its result. A later run of the job only gets that result."""
        value: T = self._open_steps().step(name, function, args, kwargs)
        return value

    @overload
    async def astep(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def astep(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    async def astep(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Like `step`, in an async task. A sync function is called on a thread."""
        return await self._open_steps().astep(name, function, args, kwargs)

    def sleep(self, name: str, until: Duration | datetime) -> None:
        """Suspend the job for a time, counted from when it first came here, or until an instant."""
        self._open_steps().sleep(name, until)

    async def asleep(self, name: str, until: Duration | datetime) -> None:
        """Like `sleep`, in an async task."""
        await self._open_steps().asleep(name, until)

    @overload
    def receive(self, name: str, timeout: Duration | None = None, *, type: type[T]) -> T: ...
    @overload
    def receive(self, name: str, timeout: Duration | None = None, *, type: Any = Any) -> Any: ...
    def receive(self, name: str, timeout: Duration | None = None, *, type: Any = Any) -> Any:
        """Take the next signal of this name, as a `type`. The job is suspended until there is one.

        Raises `WaitTimeout` if none has been sent by `timeout`.
        """
        return self._open_steps().receive(name, timeout, type)

    @overload
    async def areceive(self, name: str, timeout: Duration | None = None, *, type: type[T]) -> T: ...
    @overload
    async def areceive(
        self, name: str, timeout: Duration | None = None, *, type: Any = Any
    ) -> Any: ...
    async def areceive(self, name: str, timeout: Duration | None = None, *, type: Any = Any) -> Any:
        """Like `receive`, in an async task."""
        return await self._open_steps().areceive(name, timeout, type)

    def child(self, name: str, work: Child[T]) -> T:
        """Enqueue a call, a chain or a group, once, and suspend the job until that has ended.

        Returns its result, or raises `JobFailed`.
        """
        value: T = self._open_steps().child(name, work)
        return value

    async def achild(self, name: str, work: Child[T]) -> T:
        """Like `child`, in an async task. Children that are gathered run side by side."""
        value: T = await self._open_steps().achild(name, work)
        return value

    def _open_steps(self) -> Steps:
        if hasattr(self, "_items"):
            raise InvalidStep(
                "a batch cannot take durable steps, since a retry may have other items"
            )
        with _opening:  # since a task may take steps on several threads
            self._steps = self._steps or self._features.having("steps_of")[0].steps_of(self)
            return self._steps

    def __repr__(self) -> str:
        return f"<RunningJob {self.id} {self.task or self.queue}>"


_opening = threading.RLock()

running: ContextVar[RunningJob | None] = ContextVar("taskhub job", default=None)


PASSING_THROUGH: set[CodeType] = {RunningJob.step.__code__}
"""Functions of ours that only call the job's own code, so that an interrupt may land in them."""

SHIELDED: set[CodeType] = {RunningJob._open_steps.__code__}
"""Functions that those call on the way, and in which an interrupt must not land."""


def current_job() -> RunningJob:
    """The job that this thread or coroutine is running."""
    if (job := running.get()) is None:
        raise TaskhubError("current_job() was called outside a job")
    return job


def delivery_of(record: Record, details: dict[str, Any] | None) -> dict[str, Any]:
    """What a task or a holder is told of how its job was delivered."""
    return {"queue": record.queue, **(details or {}), "redelivered": record.strikes > 0}
