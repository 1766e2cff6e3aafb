"""A pool's runners: keeping them alive, and sharing jobs out among them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from taskhub.core import batches, leases
from taskhub.core.app import App, log
from taskhub.core.claimed import ClaimedJob
from taskhub.core.events import Outcome
from taskhub.core.rules import lifecycle
from taskhub.errors import ConfigError
from taskhub.worker import fork_server, messages
from taskhub.worker.coordinator.fork_client import ForkClient
from taskhub.worker.coordinator.isolation import Isolation
from taskhub.worker.coordinator.lane import Lane, kind_of
from taskhub.worker.coordinator.runner_handle import Runner
from taskhub.worker.coordinator.settling import Settler
from taskhub.worker.coordinator.supervisor import Supervisor, describe_exit
from taskhub.worker.messages import ASYNC, SYNC
from taskhub.worker.settings import Pool

_RESTART_PAUSE = 1.0
_QUIT_PATIENCE = 5.0


class RunnerPool:
    """A worker's runners.

    Its methods are called with `changed` held, and never wait for the backend or a runner.
    """

    def __init__(
        self,
        app: App,
        pool: Pool,
        boot: messages.Boot,
        forker: ForkClient,
        wakeup: int,
        settler: Settler,
    ) -> None:
        self._app, self._pool, self._boot = app, pool, boot
        self._forker, self._wakeup, self._settler = forker, wakeup, settler
        self._supervisor = Supervisor(app, pool, settler.name)
        self._numbers = itertools.count()
        self._vacant = dict.fromkeys(range(pool.processes), 0.0)
        """Each index without a runner, and when to start one."""
        self.isolation = Isolation(app.connection.clock)
        self.gatherer = batches.Gatherer()
        self.has_batches = any(task.batch for task in app.runnable())
        self._clock = app.connection.clock
        self.changed = settler.changed
        self.by_number: dict[int, Runner] = {}
        self.has_started = self.closed = self._dozing = False
        self.last_active = 0.0

    def room(self, kind: int, now: float, idle_only: bool) -> int:
        """How many jobs of a kind to claim now. With `idle_only`, one for each idle runner."""
        if self.isolation.holds_up_claims(now):
            return 0
        if idle_only:
            return sum(bool(r.lanes[kind].free()) for r in self._available() if not r.held())
        return sum(min(r.lanes[kind].room(now), r.most(kind)) for r in self._available())

    def dispatch(self, jobs: list[ClaimedJob]) -> list[ClaimedJob]:
        """Give jobs to runners, and return those that there is no room for."""
        now = self.last_active = time.monotonic()
        if suspects := [r for r in jobs if r.record.strikes and lifecycle.is_suspect(r.record)]:
            jobs = [job for job in jobs if not lifecycle.is_suspect(job.record)]
            self.slow_down()
            self._finish(self.isolation.take(suspects, self._available(), now), now)
            messages.wake(self._wakeup)
        if self.has_batches and not self.closed:
            jobs = self.gatherer.add(jobs, self._clock.estimate())
            self.start_batches()
        if not self._boot.coroutines:
            return self._share(jobs, SYNC, now)
        by_kind: tuple[list[ClaimedJob], list[ClaimedJob]] = [], []
        for job in jobs:
            by_kind[kind_of(job)].append(job)
        return self._share(by_kind[SYNC], SYNC, now) + self._share(by_kind[ASYNC], ASYNC, now)

    def start_batches(self, dry: str | None = None) -> None:
        """Give runners the batches that are ready. `dry` is a queue just found to have no job."""
        self.gatherer.start(self._clock.estimate(), dry, self._start_batch)

    def tend(self, now: float) -> None:
        """Collect reports, enforce time limits, and start or dismiss runners."""
        for runner in self.by_number.values():
            for lane in runner.lanes:
                lane.flush()
            # A runner that is told to stop a job is always heard, or it would be killed for it.
            if self._settler.is_full() and not any(w.stop for w in runner.running.values()):
                done = self._supervisor.leave_unread(runner, now)
            else:
                done = self._supervisor.collect(runner, now)
            runner.retiring |= self.closed or (runner.quota <= 0 and not runner.held())
            self._finish(done + self._supervisor.enforce(runner, now), now)
            self.has_started |= runner.ready
            if runner.retiring and runner.pid and not runner.held():
                self._dismiss(runner, now)
        if self.closed and (items := self.gatherer.give_up()):
            self._hand_back(items, now)
        if self.isolation.next_up():
            self.last_active = now
        self._finish(self.isolation.tend(now, settling=bool(self._settler.unsettled())), now)
        for index in [index for index, at in self._vacant.items() if now >= at and not self.closed]:
            del self._vacant[index]
            number, boot = next(self._numbers), replace(self._boot, index=index)
            self.by_number[number] = Runner(number, boot, self._pool, self._forker, self._wakeup)
        self.changed.notify_all()

    def nap(self, now: float) -> float:
        """How long until the next `tend`: short while jobs come and go, and long with none."""
        quiet = now - self.last_active
        self._dozing = quiet > 1 and not any(runner.held() for runner in self.by_number.values())
        return 0.3 if self._dozing else min(max(quiet / 2, 0.002), 0.1)

    def read_notices(self, now: float) -> None:
        """Hear from the fork server which runners have started or exited."""
        for number, pid, code in self._forker.notices():
            if code == fork_server.BORN:
                self.by_number[number].pid = pid
            else:
                self._on_exit(self.by_number.pop(number), code, now)

    def interrupt_all(self, since: float) -> None:
        """Stop every running job, as at the end of the grace period."""
        for runner in self.by_number.values():
            for watched in runner.running.values():
                self._supervisor.stop(watched, Outcome.INTERRUPTED, since)

    def slow_down(self) -> None:
        """Prefetch nothing until the times of new jobs have been measured."""
        for lane in self.lanes():
            lane.prefetch.reset()

    def lanes(self) -> Iterator[Lane]:
        """Every lane of every runner."""
        return (lane for runner in self.by_number.values() for lane in runner.lanes)

    def held(self) -> list[ClaimedJob]:
        """The jobs that are running, or waiting to."""
        jobs = [job for lane in self.lanes() for job in lane.jobs.values()] + self.isolation.held()
        return batches.items_of(jobs) + self.gatherer.held() if self.has_batches else jobs

    def _start_batch(self, batch: ClaimedJob) -> bool:
        now, kind = time.monotonic(), kind_of(batch)
        if not self.room(kind, now, idle_only=False):
            return False
        items = batches.items_of([batch])
        if any(job.lost or leases.is_lapsing(self._app, job, now) for job in items):
            self._hand_back(items, now)  # those that are still ours will be gathered again
            return True
        batches.load(batch)
        self.last_active = now
        return not self._share([batch], kind, now)

    def _available(self) -> list[Runner]:
        return [
            runner
            for runner in self.by_number.values()
            if runner.ready
            and not (runner.retiring or self.closed or self.isolation.reserves(runner))
        ]

    def _share(self, jobs: list[ClaimedJob], kind: int, now: float) -> list[ClaimedJob]:
        """Evenly: first over the free slots, and then over the room to prefetch."""
        runners = self._available()
        measures: list[Callable[[Lane], int]] = [Lane.free, lambda lane: lane.room(now)]
        for measure in measures:
            if not jobs:
                break
            sizes = (min(measure(runner.lanes[kind]), runner.most(kind)) for runner in runners)
            rooms = sorted((size, i) for i, size in enumerate(sizes))
            for place, (room, i) in enumerate(rooms):
                runner, lane = runners[i], runners[i].lanes[kind]
                if count := min(room, len(jobs) // (len(rooms) - place)):
                    runner.give(kind, jobs[:count], now)
                    jobs = jobs[count:]
                    if len(lane.jobs) > 1 or lane.unsent or self._dozing:
                        messages.wake(self._wakeup)  # a lone job's runner wakes us when it is done
        return jobs

    def _dismiss(self, runner: Runner, now: float) -> None:
        if not runner.ready or now >= runner.quit_by:
            runner.kill()
        elif runner.quit_by > now + _QUIT_PATIENCE:
            runner.quit_by = now + _QUIT_PATIENCE
            runner.interrupt(messages.QUIT)

    def _on_exit(self, runner: Runner, code: int, now: float) -> None:
        self._finish(self._supervisor.on_exit(runner, code, now), now)
        expected, runner.retiring = runner.retiring, True
        for lane in runner.lanes:
            lane.jobs.clear()
        runner.close()
        self.has_started |= runner.ready
        self._vacant[runner.index] = now if runner.ready else now + _RESTART_PAUSE
        if expected:
            return
        why = runner.failure or describe_exit(code)
        if not self.has_started:
            raise ConfigError(f"a runner could not start: {why}")
        log.warning("runner %d is being replaced: %s", runner.index, why)

    def _hand_back(self, jobs: list[ClaimedJob], now: float) -> None:
        for job in jobs:
            lifecycle.release(job.record)
        self._finish(jobs, now)

    def _finish(self, jobs: list[ClaimedJob], now: float) -> None:
        if jobs:
            self.last_active = now
            self._settler.add(batches.items_of(jobs) if self.has_batches else jobs)
