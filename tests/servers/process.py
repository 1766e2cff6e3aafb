"""A server as a child process that tests can stop, kill, freeze and restart."""

from __future__ import annotations

import atexit
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

HOST = "127.0.0.1"


def free_port() -> int:
    """A port that the system gives to no other socket for a minute, while its server starts."""
    with socket.create_server((HOST, 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()  # the side that closes first keeps its port in TIME_WAIT
        port: int = probe.getsockname()[1]
        return port


class Service(ABC):
    """One server or several, which a `with` block starts, and closes even if starting fails."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Server(Service):
    """`with Redis() as server:` runs one, and removes its data afterwards.

    A subclass gives `url` and `command`, and usually `ready`. Its files go in `folder`.
    """

    patience = 120.0
    """Seconds allowed for starting, which is slow under emulation on a busy machine."""

    def __init__(self) -> None:
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix=f"taskhub-{type(self).__name__.lower()}-"))
        self.process: subprocess.Popen[bytes] | None = None
        self._guard: subprocess.Popen[bytes] | None = None
        self._owner = os.getpid()
        atexit.register(self.close)

    @property
    @abstractmethod
    def url(self) -> str: ...

    @abstractmethod
    def command(self) -> Sequence[str | Path]:
        """The command line, which stays in the foreground. May raise `Missing`."""

    def environment(self) -> Mapping[str, str]:
        """Variables to add to this process's own."""
        return {}

    def ready(self) -> bool:
        """Whether the server answers. An exception counts as no."""
        with socket.create_connection((HOST, self.port), timeout=1):
            return True

    def start(self) -> None:
        """Start the server unless it is running, and wait until it is ready."""
        if self.process is None:
            with open(self.folder / "output.log", "ab") as output:
                self.process = subprocess.Popen(
                    self.command(),
                    env={**os.environ, **self.environment()},
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            self._guard = _guard(self.process.pid)
        deadline, refusal = time.monotonic() + self.patience, None
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if self.ready():
                    return
            except Exception as error:
                refusal = error
            time.sleep(0.05)
        self.kill()
        raise RuntimeError(f"{type(self).__name__} did not start:\n{self.output()}") from refusal

    def stop(self) -> None:
        """Shut down in good order. The data stays."""
        family = self._family()
        if self.process:
            self.thaw()
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
        self._end(family)

    def kill(self) -> None:
        """Crash. The data stays."""
        self._end(self._family())

    def restart(self) -> None:
        """Stop if running, then start on the same port and data."""
        self.stop()
        self.start()

    def freeze(self) -> None:
        """Stop answering, with every connection left open."""
        send_signal(self._family(), signal.SIGSTOP)

    def thaw(self) -> None:
        send_signal(self._family(), signal.SIGCONT)

    def output(self) -> str:
        """The end of what the server has printed."""
        return (self.folder / "output.log").read_text(errors="replace")[-4000:]

    def close(self) -> None:
        """Kill the server and remove its data."""
        if os.getpid() == self._owner:
            self.kill()
            shutil.rmtree(self.folder, ignore_errors=True)

    def _family(self) -> list[psutil.Process]:
        """The server and its descendants, some of which may have left its process group."""
        if self.process is None or self.process.poll() is not None:
            return []
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def _end(self, family: list[psutil.Process]) -> None:
        send_signal(family, signal.SIGKILL)
        if self._guard:
            self._guard.kill()
            self._guard.communicate()
        if self.process:
            self.process.wait()
        self.process = self._guard = None
        # The port is free only once the last of them has gone.
        while any(map(_alive, family)):
            time.sleep(0.01)


def _guard(group: int) -> subprocess.Popen[bytes]:
    """Kill a process group when this process ends, even by a signal that skips all clean-up."""
    script = f"read _; kill -s KILL -- -{group}"
    return subprocess.Popen(
        ["sh", "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def send_signal(processes: Iterable[psutil.Process], number: int) -> None:
    # Once psutil has seen a process gone, it would signal whichever has that id by now.
    for process in filter(psutil.Process.is_running, processes):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
