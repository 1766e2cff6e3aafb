"""One run of a job with durable steps: replaying those that are stored, and taking the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeAlias

from msgspec import msgpack
from msgspec.structs import replace

from taskhub.core.app import App
from taskhub.core.attempt import results
from taskhub.core.attempt.current import RunningJob
from taskhub.core.attempt.reports import Report
from taskhub.core.rules.units import Duration, instant, label, seconds
from taskhub.errors import (
    Failure,
    Invalid,
    InvalidStep,
    JobFailed,
    LeaseLost,
    Suspended,
    WaitTimeout,
)
from taskhub.features.durable import children, signals, values
from taskhub.features.durable.failures import Failures
from taskhub.features.durable.functions import acall, call, current_key, refuse_nesting, within
from taskhub.features.durable.journal import Journal
from taskhub.features.durable.layout import CALL, SNOOZES, WAIT, Entry, Wait
from taskhub.features.durable.requests import Requests, aperform, perform
from taskhub.values.shape import Shape

if TYPE_CHECKING:
    import asyncio

_Waiter: TypeAlias = Callable[[Journal, str, str], Requests[Entry | Wait]]
"""Takes a step's key and name. Returns its entry if it is over, and else what it waits for."""

_QUIET_TURNS = 10
"""Turns of the event loop in which a coroutine gets from the end of one step to its next."""


class Run:
    """Implements `Steps` for a job that has a lease."""

    def __init__(self, app: App, job: RunningJob) -> None:
        self._app, self._job, self._journal = app, job, Journal(app, job)
        self._failures = Failures(job)
        self.snoozes = SNOOZES.get(job._record)
        self._active: dict[str, object] = {}
        """By name, the steps that have begun and not ended."""
        self._waits: dict[str, Wait] = {}
        self._stopped = False
        """Once this is set no further step begins, and the job is suspended whatever it does."""

    def key(self) -> str:
        return current_key()

    def step(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        journal, shape = self._journal, values.returns(function).shape
        with self._taking(name) as key:
            if (entry := self._perform(self._before_step(key, name))).done:
                return self._outcome(key, entry, shape)
            with self._calling(key, entry):
                value = call(self._app, function, args, kwargs)
            entry = self._perform(journal.store(key, self._finished(entry, value, shape)))
            return self._outcome(key, entry, shape)

    async def astep(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        journal, shape = self._journal, values.returns(function).shape
        with self._taking(name) as key:
            if (entry := await self._aperform(self._before_step(key, name))).done:
                return self._outcome(key, entry, shape)
            with self._calling(key, entry):
                value = await acall(self._app, function, args, kwargs)
            entry = await self._aperform(journal.store(key, self._finished(entry, value, shape)))
            return self._outcome(key, entry, shape)

    def sleep(self, name: str, until: Duration | datetime) -> None:
        self._wait(name, _sleeper(until))

    async def asleep(self, name: str, until: Duration | datetime) -> None:
        await self._await(name, _sleeper(until))

    def receive(self, name: str, timeout: Duration | None, kind: Any) -> Any:
        return self._wait(name, _receiver(timeout), Shape("its value", kind))

    async def areceive(self, name: str, timeout: Duration | None, kind: Any) -> Any:
        return await self._await(name, _receiver(timeout), Shape("its value", kind))

    def child(self, name: str, work: object) -> Any:
        return self._wait(name, partial(children.follow, work=work))

    async def achild(self, name: str, work: object) -> Any:
        return await self._await(name, partial(children.follow, work=work))

    def conclude(self, report: Report) -> Report:
        fields: dict[str, object] = {CALL.name: self._journal.call} if self._journal.is_open else {}
        if self._stopped:
            report = Report(until=0.0)
            if waits := list(self._waits.values()):
                fields[WAIT.name] = wait = _first_of(waits)
                report.until, report.blocked = wait.until, bool(wait.keys)
        elif report.until is not None:
            fields |= {SNOOZES.name: self.snoozes + 1, WAIT.name: Wait("the end of its snooze")}
        self._stopped = True  # for any thread or coroutine that the task has left behind
        report.fields = {name: msgpack.encode(value) for name, value in fields.items()}
        return report

    @contextmanager
    def _taking(self, name: str) -> Iterator[str]:
        """Hold a step's name for as long as the step lasts, and yield its key.

        Every step, sleep, wait and child begins here, so this is where one is refused.
        """
        if self._stopped:
            raise self._stop()
        refuse_nesting(name := label("a step's name", name))
        if self._active.setdefault(name, ours := object()) is not ours:
            raise InvalidStep(
                f"two steps named {name!r} are running at once, and a replay could not tell them "
                "apart: give each its own name"
            )
        try:
            yield self._journal.next_key(name)
        finally:
            del self._active[name]

    def _catch_up(self) -> Requests[None]:
        """Read the earlier runs' steps, and store the failures that this run has moved past."""
        if not self._journal.is_open:
            yield from self._journal.open()
        for key, entry in self._failures.passed().items() if self._failures.unstored else ():
            stored = yield from self._journal.store(key, entry := replace(entry, done=True))
            self._failures.unstored.pop(key, None)
            if stored != entry:
                raise LeaseLost("another run has ended the step otherwise")

    def _before_step(self, key: str, name: str) -> Requests[Entry]:
        yield from self._catch_up()
        if entry := self._journal.find(key, "step", name):
            return entry
        entry = self._journal.begin("step", name)
        yield from self._journal.check_lease()
        return entry

    @contextmanager
    def _calling(self, key: str, entry: Entry) -> Iterator[None]:
        try:
            with within(key):
                yield
        except Exception as error:
            self._failures.add(key, replace(entry, error=values.describe(error)))
            raise

    def _finished(self, entry: Entry, value: Any, shape: Shape) -> Entry:
        try:
            return replace(entry, done=True, value=values.encode(value, shape))
        except Invalid as error:
            raise InvalidStep(f"the step {entry.name!r} ran, but {error}") from None

    def _outcome(self, key: str, entry: Entry, shape: Shape) -> Any:
        """Return the value of a step that is over, or raise its error."""
        error: BaseException
        if entry.kind == "signal" and entry.signal is None:
            raise WaitTimeout(f"the signal {entry.name!r} was not sent in time")
        if isinstance(entry.error, Failure):
            if not entry.done:
                self._failures.add(key, entry)
            raise JobFailed(entry.error).with_origin()
        try:
            if entry.error is None:
                if entry.kind == "child":
                    return results.read(self._app, entry.value)
                return values.decode(entry.value, shape)
            error = values.rebuild(entry.error)
        except Exception as why:
            raise InvalidStep(f"the {entry.kind} {entry.name!r} cannot be read: {why}") from why
        raise error

    def _wait(self, name: str, waiter: _Waiter, shape: Shape = values.ANY) -> Any:
        with self._taking(name) as key:
            if isinstance(reached := self._perform(self._reach(waiter, key, name)), Entry):
                return self._outcome(key, reached, shape)
            self._waits[name] = reached
            raise self._stop()

    async def _await(self, name: str, waiter: _Waiter, shape: Shape = values.ANY) -> Any:
        with self._taking(name) as key:
            if isinstance(reached := await self._aperform(self._reach(waiter, key, name)), Entry):
                return self._outcome(key, reached, shape)
            self._waits[name] = reached
            try:
                await self._until_all_wait()
            finally:
                if not self._stopped:  # the coroutine was cancelled, and the job goes on without it
                    del self._waits[name]
            raise self._stop()

    def _reach(self, waiter: _Waiter, key: str, name: str) -> Requests[Entry | Wait]:
        yield from self._catch_up()
        return (yield from waiter(self._journal, key, name))

    async def _until_all_wait(self) -> None:
        """Let the steps beside this one end, or begin to wait too. Then stop the run."""
        import asyncio

        async with self._watching:
            quiet = 0
            while quiet < _QUIET_TURNS and not self._stopped:
                quiet = quiet + 1 if len(self._active) == len(self._waits) else 0
                await asyncio.sleep(0 if quiet else 0.005)
            self._stopped = True

    @cached_property
    def _watching(self) -> asyncio.Lock:
        import asyncio

        return asyncio.Lock()

    def _perform(self, requests: Requests[Any]) -> Any:
        try:
            return perform(requests, self._journal.lease)
        except LeaseLost:
            raise self._give_up() from None

    async def _aperform(self, requests: Requests[Any]) -> Any:
        try:
            return await aperform(requests, self._journal.lease)
        except LeaseLost:
            raise self._give_up() from None

    def _give_up(self) -> Suspended:
        """Should the lease still be good after all, the job runs again at once."""
        self._waits["~backend"] = Wait("the backend")
        return self._stop()

    def _stop(self) -> Suspended:
        self._stopped = True
        return Suspended("the job is suspended, and will run again from the top")


def end_of_sleep(until: Duration | datetime) -> Callable[[float], float]:
    """Check a sleep's length or instant. The function returned gives its end, from its start."""
    if isinstance(until, datetime):
        end = instant("the end of a sleep", until)
        return lambda start: end
    length = seconds("a sleep", until)
    return lambda start: start + length


def _sleeper(until: Duration | datetime) -> _Waiter:
    end = end_of_sleep(until)

    def sleep(journal: Journal, key: str, name: str) -> Requests[Entry | Wait]:
        if (entry := journal.find(key, "sleep", name)) is None:
            entry = journal.begin("sleep", name)
            entry = yield from journal.store(key, replace(entry, until=end(entry.at)))
        if journal.now() >= entry.until:
            return entry
        return Wait(f"the end of its sleep {name!r}", entry.until, sleeps=True)

    return sleep


def _receiver(timeout: Duration | None) -> _Waiter:
    return partial(
        signals.receive, timeout=None if timeout is None else seconds("timeout", timeout)
    )


def _first_of(waits: list[Wait]) -> Wait:
    """The wait that ends when any of these does."""
    more = f", and {len(waits) - 3:,} more" if waits[3:] else ""
    return Wait(
        ", and ".join(wait.reason for wait in waits[:3]) + more,
        min(wait.until for wait in waits),
        [key for wait in waits for key in wait.keys],
        any(wait.sleeps for wait in waits),
    )
