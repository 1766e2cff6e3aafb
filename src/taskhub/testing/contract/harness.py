"""Hubs, real worker processes, and a trail that tasks leave for the test to read."""

from __future__ import annotations

import json
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from taskhub import Counts, Hub, JobInfo
from taskhub.testing.contract.kit import PATIENCE, eventually

SHORT_LEASE = 2.0


class Mark(NamedTuple):
    value: Any
    time: float
    pid: int
    worker: str


class Trail:
    """Files that any process can write to, so that tests need nothing of the backend to see."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def mark(self, name: str, value: Any = None) -> None:
        line = json.dumps([value, time.time(), os.getpid(), os.environ.get("CONTRACT_WORKER")])
        with open(self._folder / f"{name}.trail", "a") as file:
            file.write(line + "\n")

    def marks(self, name: str) -> list[Mark]:
        path = self._folder / f"{name}.trail"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [Mark(*json.loads(line)) for line in lines]

    def values(self, name: str) -> list[Any]:
        return [mark.value for mark in self.marks(name)]

    def expect(self, name: str, count: int = 1) -> list[Mark]:
        """Wait until there are at least so many marks."""
        __tracebackhide__ = True
        eventually(lambda: len(self.marks(name)) >= count, promise=f"{count} × {name!r} happens")  # noqa: RUF001
        return self.marks(name)

    def block(self, name: str = "go") -> None:
        """In a task: wait until the test marks this."""
        while not self.marks(name):
            time.sleep(0.01)


class Process:
    """A fork of the test, so that it has the tasks that the test has defined."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.code: int | None = None
        with warnings.catch_warnings(action="ignore"):
            self.pid = os.fork()
        if self.pid == 0:
            try:
                work()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                sys.stderr.flush()
            finally:
                os._exit(1)

    def signal(self, number: int) -> None:
        os.kill(self.pid, number)

    def has_ended(self) -> bool:
        if self.code is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.code = os.waitstatus_to_exitcode(ended[1])
        return self.code is not None

    def join(self) -> None:
        __tracebackhide__ = True
        eventually(self.has_ended, promise="the process exits")
        assert self.code == 0

    def stop(self) -> None:
        self.signal(signal.SIGTERM)
        self.join()

    def kill(self) -> None:
        if self.code is None:
            self.signal(signal.SIGKILL)
            self.code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class Workers:
    def __init__(self, trail: Trail) -> None:
        self._trail = trail
        self._processes: list[Process] = []

    def fork(self, work: Callable[[], object]) -> Process:
        self._processes.append(Process(work))
        return self._processes[-1]

    def start(self, hub: Hub, burst: bool = False, **options: Any) -> Process:
        """Start a worker, and return once a runner of it is ready."""
        name = f"worker-{len(self._processes)}"

        def work() -> None:
            hub.on_process_start(lambda: self._trail.mark(name))
            os.environ["CONTRACT_WORKER"] = name
            hub.worker(**{"processes": 1, **options}).run(burst)

        process = self.fork(work)
        eventually(
            lambda: self._trail.marks(name) or process.has_ended(), promise="a worker starts"
        )
        return process

    def burst(self, hub: Hub, **options: Any) -> None:
        __tracebackhide__ = True
        self.start(hub, burst=True, **options).join()

    def close(self) -> None:
        for process in self._processes:
            process.kill()


def failed(hub: Hub, count: int = 1) -> list[JobInfo]:
    """Wait for so many failed jobs, which any backend can list."""
    __tracebackhide__ = True
    eventually(lambda: len(hub.jobs("failed", limit=count + 1)), count, promise="jobs fail")
    return hub.jobs("failed", limit=count)


def expect_stats(hub: Hub, queue: str = "default", **counts: int) -> None:
    __tracebackhide__ = True
    eventually(lambda: hub.stats()[queue], Counts(**counts), promise="counts are true")


def run_until(hub: Hub, done: Callable[[], object]) -> None:
    """Run jobs on this thread until something has happened."""
    __tracebackhide__ = True
    eventually(lambda: (hub.run_pending(), done())[1], promise="the jobs run")


def result(hub: Hub, job: Any) -> Any:
    """Run jobs on this thread until this one has ended, and return its value."""
    __tracebackhide__ = True
    run_until(hub, lambda: job.status() in ("succeeded", "failed", "cancelled"))
    return job.result(PATIENCE)


def is_dead(pid: int) -> bool:
    with suppress(OSError):  # an orphan that nobody has reaped is dead too
        if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
            return True
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False
