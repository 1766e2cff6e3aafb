"""One trial: a fresh queue, clients and workers as real processes, and what the probe saw."""

import json
import os
import secrets
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil
from systems import TASKHUB, System

APPS = Path(__file__).with_name("apps")
SETTINGS = {
    "work": "noop",
    "seconds": 0,
    "body": 0,
    "is_async": False,
    "processes": 1,
    "concurrency": 0,
    "queues": 1,
    "middleware": False,
    "results": False,
    "options": {},
    "store": None,
    "warm": False,
}
PATIENCE = 600


class Drain(NamedTuple):
    rate: float
    cpu: float
    """Microseconds of the workers' CPU time for each job."""
    memory: float
    """Megabytes resident, summed over the workers' processes."""


class Trial(ExitStack):
    def __init__(self, system: System, fresh: Callable[[str], str], far=False, **settings):
        super().__init__()
        os.sync()  # or the last trial's files would still be going to the disk during this one
        self.system, self.workers = system, []
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        name = f"bench{secrets.token_hex(4)}"
        url = fresh(name, for_peer=system is not TASKHUB)
        self.url = self._relayed(url) if far else url
        self.settings = SETTINGS | settings | {"url": self.url, "name": name}
        self.settings["folder"] = str(self.folder)

    def client(self, mode: str, count: int) -> float:
        """Run a mode of the driver, and return its figure: by default, calls a second."""
        client = self._drive(mode, count, stdout=subprocess.PIPE)
        return json.loads(client.communicate(timeout=PATIENCE)[0])

    def start(self, workers: int = 1) -> None:
        copies = workers * (1 if self.system.forks else self.settings["processes"])
        with open(self.folder / "output", "a") as output:
            self.workers += [
                self._drive("worker", 0, stdout=output, stderr=output) for _ in range(copies)
            ]

    def drain(self, count: int, fill: str | None = "bulk", workers=1, to_the_end=True) -> Drain:
        """Time from the first job until the last; for taskhub, until the last has been settled."""
        if fill:
            self.client(fill, count)
        if watcher := self.system is TASKHUB and to_the_end:
            watcher = self._drive("settled", 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            watcher.stdout.readline()
        self.start(workers)
        early, first, _ = self.wait_for(1)
        untimed = 0
        if workers > 1:  # the clock waits until all have started, or half of the jobs are done
            while len(self._cells()) < workers and early < count / 2:
                time.sleep(0.01)
                early = self.wait_for(1)[0]
            untimed, first = early, time.time()
        cpu_before = self.cpu()
        done, _, last = self.wait_for(count)
        if watcher:
            last = json.loads(watcher.communicate(b"\n", timeout=PATIENCE)[0])
        cpu = 1e6 * (self.cpu() - cpu_before) / max(done - early, 1)
        return Drain((done - untimed) / (last - first), cpu, self.memory())

    def flow(self, count: int) -> float:
        """Jobs a second through a running worker, from the first enqueue to the last job."""
        self.client("single", 0)
        self.wait_for(1)
        spent = count / self.client("bulk", count)
        began = time.time() - spent
        return count / (self.wait_for(count + 2)[2] - began)

    def latency(self, count: int = 150, mode: str = "trickle") -> float:
        """Median milliseconds from the start of an enqueue to the start of its job, when idle."""
        self.start()
        self.client(mode, 1)
        self.wait_for(1)
        self.client(mode, count)
        self.wait_for(count + 1)
        times = (self.folder / "latencies").read_text().split()[1:]
        return 1000 * statistics.median(map(float, times))

    def wait_for(self, count: int) -> tuple[float, float, float]:
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline and all(w.poll() is None for w in self.workers):
            cells = self._cells()
            if sum(cell[0] for cell in cells) >= count:
                counts, firsts, lasts = zip(*cells, strict=True)
                return sum(counts), min(firsts), max(lasts)
            time.sleep(0.01)
        raise RuntimeError(f"{self.system.name} stalled:\n{(self.folder / 'output').read_text()}")

    def idle(self) -> float:
        """The percentage of a core that the workers use."""
        before = self.cpu()
        time.sleep(16)
        return 100 * (self.cpu() - before) / 16

    def cpu(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._processes(self.workers))

    def memory(self) -> float:
        return sum(process.memory_info().rss for process in self._processes(self.workers)) / 2**20

    def _cells(self) -> list[tuple[float, ...]]:
        """The count, first time and last time of each process that has run a job."""
        files = [path.read_bytes() for path in self.folder.glob("*.probe")]
        return [cell for data in files if data and (cell := struct.unpack("3d", data))[0]]

    def _drive(self, mode: str, count: int, **pipes) -> subprocess.Popen:
        env = os.environ | {"BENCH": json.dumps(self.settings)}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [*self.system.driver(), mode, str(count)]
        return self._owned(subprocess.Popen(command, cwd=APPS, env=env, **pipes))

    def _relayed(self, url: str) -> str:
        port = urlsplit(url).port
        command = [sys.executable, Path(__file__).with_name("relay.py"), str(port)]
        relay = self._owned(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return url.replace(f":{port}", f":{relay.stdout.readline().strip()}")

    def _owned(self, child: subprocess.Popen) -> subprocess.Popen:
        def end() -> None:
            for process in self._processes([child] if child.poll() is None else []):
                with suppress(psutil.NoSuchProcess):
                    process.kill()

        self.enter_context(child)
        self.callback(end)
        return child

    @staticmethod
    def _processes(children: list[subprocess.Popen]) -> list[psutil.Process]:
        roots = [psutil.Process(child.pid) for child in children]
        return [each for root in roots for each in (root, *root.children(recursive=True))]
