"""Calls, chains and groups: work that is described and not yet enqueued."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack, overload

from taskhub.backend.record import Step
from taskhub.client.enqueue import aenqueue, enqueue
from taskhub.client.job import Job
from taskhub.client.twins import twin
from taskhub.engine.app import App
from taskhub.engine.current import running
from taskhub.engine.tasks import Recipe
from taskhub.errors import Invalid
from taskhub.rules.options import Options, merge
from taskhub.rules.steps import MAX_GROUP
from taskhub.values.signature import Plan

if TYPE_CHECKING:
    from taskhub.client.task import Task

R = TypeVar("R", covariant=True)
T = TypeVar("T")


class Flow(Plan, Generic[R]):
    """A call, a chain or a group, whose job will have a result of type `R`."""

    __slots__ = ("_app",)
    _app: App

    @overload
    def then(self, step: Task[..., T] | Flow[T], *, pass_result: bool = True) -> Flow[T]: ...
    @overload
    def then(self, step: str, *, pass_result: bool = True) -> Flow[Any]: ...
    def then(self, step: Any, *, pass_result: bool = True) -> Flow[Any]:
        """Run `step` next, with this one's result as its first argument."""
        return self._followed_by(as_flow(self._app, step)._steps(pass_result))

    def catch(self, handler: Task[..., Any] | Flow[Any] | str) -> Flow[R]:
        """If any step so far fails for good, run `handler` with the `Failure` as a new job."""
        return self._followed_by([Step(handler=as_flow(self._app, handler)._steps(piped=True))])

    def check(self) -> None:
        """Raise `Invalid` now for arguments that `enqueue` would refuse. Nothing is stored."""
        self._guarded()

    def enqueue(self) -> Job[R]:
        return enqueue(self._app, [self._guarded()])[0]

    async def aenqueue(self) -> Job[R]:
        return (await aenqueue(self._app, [self._guarded()]))[0]

    def _followed_by(self, steps: list[Step]) -> Flow[Any]:
        return Chain(self._app, self, steps)

    def _guarded(self) -> list[Step]:
        """Its steps, unless they would have the running job enqueue its own task."""
        if running.get():
            for recipe in self._openers():
                guard(recipe)
        return self._steps()

    def _openers(self) -> Iterable[Recipe]:
        """The calls that start at once."""
        raise NotImplementedError


class Call(Flow[R]):
    __slots__ = ("_args", "_kwargs", "_recipe", "_step")

    def __init__(
        self, app: App, recipe: Recipe, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._app, self._recipe, self._args, self._kwargs = app, recipe, args, kwargs
        # The arguments are encoded now, as they are now. If they do not fit, they may yet
        # do so after a first argument from an earlier step.
        try:
            self._step: Step | None = recipe.step(args, kwargs)
        except Invalid:
            self._step = None

    def using(self, **options: Unpack[Options]) -> Call[R]:
        """The same call with other options."""
        return Call(self._app, refine(self._app, self._recipe, options), self._args, self._kwargs)

    def __repr__(self) -> str:
        return f"<Call {self._recipe.definition.name}>"

    def _steps(self, piped: bool = False) -> list[Step]:
        if self._step and not piped:
            return [self._step]
        return [self._recipe.step(self._args, self._kwargs, piped)]

    def _openers(self) -> Iterable[Recipe]:
        return [self._recipe]


class Chain(Flow[R]):
    __slots__ = ("_first", "_rest")

    def __init__(self, app: App, first: Flow[Any], rest: list[Step]) -> None:
        self._app, self._first, self._rest = app, first, rest

    def _followed_by(self, steps: list[Step]) -> Flow[Any]:
        return Chain(self._app, self._first, self._rest + steps)

    def _steps(self, piped: bool = False) -> list[Step]:
        return self._first._steps(piped) + self._rest

    def _openers(self) -> Iterable[Recipe]:
        return self._first._openers()


class Group(Flow[list[T]]):
    """Members that run side by side. Its result is the list of theirs, in order.

    In a `with` block, `then` and `catch` add to the group itself, which is enqueued on leaving.
    """

    def __init__(self, app: App, members: Iterable[Flow[T]], allow_failures: bool) -> None:
        self._app, self._allow_failures = app, allow_failures
        self._members: list[Flow[T]] = []
        self._rest: list[Step] = []
        self._in_block = False
        self._job: Job[Any] | None = None
        for member in members:
            self.add(member)

    def add(self, member: Flow[T]) -> None:
        if self._job:
            raise Invalid("the group has been enqueued, so nothing can be added to it")
        if len(self._members) >= MAX_GROUP:
            raise Invalid(f"a group has at most {MAX_GROUP:,} members")
        self._members.append(as_flow(self._app, member))

    @property
    def job(self) -> Job[Any]:
        """The job that the `with` block enqueued."""
        if self._job is None:
            raise Invalid("the group has no job until its `with` block has ended")
        return self._job

    def __enter__(self) -> Self:
        self._in_block = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._in_block = False
        if kind is None:
            self._job = self.enqueue()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await twin(self.__exit__)(kind)

    def _followed_by(self, steps: list[Step]) -> Flow[Any]:
        if not self._in_block:
            return super()._followed_by(steps)
        self._rest += steps
        return self

    def _steps(self, piped: bool = False) -> list[Step]:
        members = [member._steps(piped) for member in self._members]
        return [Step(members=members, allow_failures=self._allow_failures), *self._rest]

    def _openers(self) -> Iterable[Recipe]:
        return {recipe for member in self._members for recipe in member._openers()}


def as_flow(app: App, thing: Any) -> Flow[Any]:
    """A flow itself, or the call without arguments of a task or a task's name."""
    if isinstance(thing, Flow):
        return thing
    if isinstance(thing, str):
        return Call(app, app.recipe_named(thing), (), {})
    if isinstance(recipe := getattr(thing, "_recipe", None), Recipe):
        return Call(app, recipe, (), {})
    raise Invalid(f"expected a task, a call such as task.call(1), or a group, not {thing!r:.100}")


def refine(app: App, recipe: Recipe, options: Mapping[str, Any]) -> Recipe:
    return Recipe(recipe.definition, app.defaults, merge(recipe.overrides, app.check(options)))


def guard(recipe: Recipe) -> None:
    job, name = running.get(), recipe.definition.name
    if job and name and job.task == name and not recipe.recursive:
        raise Invalid(f"{name} is enqueueing itself; if that is meant, give it recursive=True")
