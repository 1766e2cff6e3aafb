"""The hub: where tasks are defined, and the way to everything else."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, Unpack, overload

from taskhub.api import batch as batches
from taskhub.api.decorators import BatchTaskOptions, TaskOptions
from taskhub.api.discovery import discover
from taskhub.api.enqueue import aenqueue, enqueue
from taskhub.api.flows import Call, Flow, Group, as_flow, works_of
from taskhub.api.job import Job, gather
from taskhub.api.operations import Operations
from taskhub.api.queue import Queue, QueueOptions
from taskhub.api.registry import decorate, include, module_name, register, route
from taskhub.api.scheduler import HubScheduler
from taskhub.api.task import AsyncTask, Decorator, Task
from taskhub.core.app import App
from taskhub.core.attempt.current import RunningJob, running
from taskhub.core.events import Draft, Event
from taskhub.core.rules.options import flag, refuse_unknown
from taskhub.core.rules.units import Duration, seconds
from taskhub.core.twins import twin
from taskhub.errors import Invalid
from taskhub.features import FEATURES, Options
from taskhub.protocols import Worker
from taskhub.values.callables import describe
from taskhub.values.steps import Step

if TYPE_CHECKING:
    from taskhub.worker.settings import PoolOptions

P = ParamSpec("P")
T = TypeVar("T")
Middleware = TypeVar("Middleware", bound=Callable[[RunningJob], Any])
EnqueueHook = TypeVar("EnqueueHook", bound=Callable[[Draft], object])
EventHook = TypeVar("EventHook", bound=Callable[[Event], object])
StartHook = TypeVar("StartHook", bound=Callable[..., object])


class Hub(Operations):
    """A job queue at one URL, with its tasks.

    It is safe across threads and `fork`, and connects on first use.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        store: str | None = None,
        outbox: str | None = None,
        namespace: str | None = None,
        max_timeout: Duration | None = None,
        **defaults: Unpack[QueueOptions],
    ) -> None:
        self._app = app = App(
            module_name(sys._getframe(1).f_globals.get("__name__", "")),
            None if max_timeout is None else seconds("max_timeout", max_timeout, least=0.001),
            FEATURES,
        )
        refuse_unknown(
            defaults,
            {*app.features.hub_options, "url", "store", "outbox", "namespace", "max_timeout"},
        )
        app.set_defaults(defaults)
        self._app.bind(
            url or os.environ.get("TASKHUB_URL") or "sqlite:///taskhub.db",
            store or os.environ.get("TASKHUB_STORE") or None,
            os.environ.get("TASKHUB_NAMESPACE") or "taskhub" if namespace is None else namespace,
        )
        if outbox := outbox or os.environ.get("TASKHUB_OUTBOX"):
            self._outboxes.use(outbox)
        self.scheduler = HubScheduler(self._app)

    @overload
    def task(self, function: Callable[P, Coroutine[Any, Any, T]], /) -> AsyncTask[P, T]: ...
    @overload
    def task(self, function: Callable[P, T], /) -> Task[P, T]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> Decorator: ...
    def task(self, function: Any = None, /, **options: Any) -> Any:
        """Register any callable as a task: `@hub.task` or `@hub.task(queue="reports")`."""
        return decorate(self._app, partial(register, self._app), function, options)

    @overload
    def batch(self, function: Callable[[list[T]], Any], /) -> batches.BatchTask[T, Any]: ...
    @overload
    def batch(self, /, **options: Unpack[BatchTaskOptions]) -> batches.BatchDecorator: ...
    def batch(self, function: Any = None, /, **options: Any) -> Any:
        """Register a function that takes a list. Each item is enqueued as a job of its own."""
        return decorate(self._app, partial(register, self._app), function, options, is_batch=True)

    @property
    def task_names(self) -> Collection[str]:
        """The names of the tasks that are registered here."""
        return self._app.tasks.keys()

    def include(self, module: str | ModuleType, **options: Unpack[Options]) -> None:
        """Register a module's own public functions, or those in its `__all__`, as tasks."""
        include(self._app, module, options)

    def discover(self, *packages: str) -> None:
        """Import each package's `tasks` modules, and adopt every `@taskhub.task` under it."""
        discover(self._app, packages)

    def route(self, pattern: str, /, **options: Unpack[Options]) -> None:
        """Give options to the tasks whose names match, as in `route("shop.*", queue="shop")`.

        They beat the task's own, and those of earlier routes. A call's options beat them.
        """
        route(self._app, pattern, options)

    def override(
        self, provider: Callable[..., Any], replacement: Callable[..., Any]
    ) -> AbstractContextManager[None]:
        """Inside `with`, `replacement` is called wherever a task would depend on `provider`."""
        users = (task.needs for task in self._app.runnable())
        return self._app.providers.overriding(provider, replacement, users)

    def call(
        self,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        transaction: object = None,
        **options: Unpack[Options],
    ) -> Call[Any]:
        """Describe a call by the task's name, with arguments as plain data."""
        if isinstance(args, str | bytes) or not isinstance(args, Sequence):
            raise Invalid(f"args must be a list, not {args!r:.100}")
        if not isinstance(kwargs or {}, Mapping) or not all(type(k) is str for k in kwargs or ()):
            raise Invalid(f"kwargs must be a dict by name, not {kwargs!r:.100}")
        encoder = self._app.encoder_named(name, options)
        return Call(self._app, encoder, *encoder.typed(args, dict(kwargs or {})), transaction)

    def group(
        self,
        members: Iterable[Flow[T]] = (),
        *,
        allow_failures: bool = False,
        transaction: object = None,
    ) -> Group[T]:
        """Describe a group. With `allow_failures`, a failed member's result is its `Failure`."""
        return Group(self._app, members, flag("allow_failures", allow_failures), transaction)

    def enqueue_many(self, calls: Iterable[Flow[T]], *, transaction: object = None) -> list[Job[T]]:
        """Enqueue in batches. If any call is refused, none is stored."""
        return enqueue(self._app, *self._works(calls, transaction))

    async def aenqueue_many(
        self, calls: Iterable[Flow[T]], *, transaction: object = None
    ) -> list[Job[T]]:
        """Like `enqueue_many`, without blocking the event loop."""
        works, transaction = await twin(self._works)(calls, transaction)
        if transaction is None:
            return await twin(enqueue)(self._app, works)
        return await aenqueue(self._app, works, transaction)

    def results(self, jobs: Iterable[Job[T]], timeout: Duration | None = None) -> list[T]:
        """Like `result()` on each job in turn, with one timeout for all, and far faster."""
        return gather(self._app, list(jobs), timeout)

    def queue(self, name: str, **options: Unpack[QueueOptions]) -> Queue:
        """A queue by name. The options are those of its plain messages."""
        return Queue(self._app, name, options)

    def middleware(self, function: Middleware) -> Middleware:
        """Wrap each run in a generator, sync or async, which yields once to let the job run."""
        self._app.add_middleware(function)
        return function

    def on_enqueue(self, hook: EnqueueHook) -> EnqueueHook:
        """Call `hook` with each job's `Draft`, in the enqueuing process, before any is stored."""
        self._app.enqueue_hooks.append(_sync(hook))
        return hook

    def on_event(self, hook: EventHook) -> EventHook:
        """Call `hook` with each outcome's `Event` once it is stored: in a worker's coordinator."""
        self._app.event_hooks.append(_sync(hook))
        return hook

    def on_process_start(self, hook: StartHook) -> StartHook:
        """Call `hook` in each runner before its first job, with its index if it takes one."""
        self._app.start_hooks.append(_function(hook))
        return hook

    def on_process_stop(self, hook: StartHook) -> StartHook:
        """Call `hook` in each runner after its last job, with its index if it takes one."""
        self._app.stop_hooks.append(_function(hook))
        return hook

    def worker(self, **options: Unpack[PoolOptions]) -> Worker:
        """A worker whose runners are forked from this process, with all that it has defined."""
        from taskhub.worker.coordinator.main import Coordinator
        from taskhub.worker.settings import Pool

        return Coordinator(self._app, Pool.of(self._app, options))

    def run_pending(self, queues: Sequence[str] | None = None) -> int:
        """For tests: run all that is ready on this thread, untimed, and count the attempts."""
        from taskhub.api.pending import run_pending

        return run_pending(self._app, [queues] if isinstance(queues, str) else queues)[0]

    async def arun_pending(self, queues: Sequence[str] | None = None) -> int:
        """Like `run_pending`, with async jobs on the caller's loop and the rest on a thread."""
        from taskhub.api.pending import lending_loop

        return await lending_loop(self.run_pending, queues)

    def close(self) -> None:
        """Drop the connections, and this process's shared values. The next use makes new ones."""
        if not running.get():  # or jobs may be using them
            self._app.providers.shared.close()
        self._outboxes.close()
        self._app.close()

    aresults, aclose = twin(results), twin(close)

    def _works(self, calls: Iterable[Any], transaction: object) -> tuple[list[list[Step]], object]:
        return works_of((as_flow(self._app, call) for call in calls), transaction)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Hub {self.location}>"


def _function(hook: T) -> T:
    if not callable(hook):
        raise Invalid(f"a hook must be a function, not {hook!r:.100}")
    return hook


def _sync(hook: T) -> T:
    if (description := describe(_function(hook))).kind != "plain":
        name = description.namesake.__name__
        raise Invalid(f"the hook {name} must be a plain function, not `async def` or a generator")
    return hook
