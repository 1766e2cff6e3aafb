"""`taskhub health`, and how a worker tells it that it is alive, without the backend.

Each worker has a folder with its latest status in it, and holds a lock on that folder. The system
drops the lock however the worker dies, so a process id that is used again misleads nobody.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec import Struct, json

from taskhub import Hub
from taskhub.cli.common import address, common, open_hub
from taskhub.cli.exits import Exit
from taskhub.cli.output import answer
from taskhub.client.wording import count, duration
from taskhub.engine.app import log

if TYPE_CHECKING:
    from taskhub.worker.coordinator import Coordinator

_INTERVAL = 0.5


class Beat(Struct):
    """One pool's status. Times are by `time.monotonic`, which a machine's processes share."""

    pid: int
    pool: str
    url: str
    namespace: str
    tended: float
    runners: int
    down_since: float | None


@click.command()
@click.option("--pid", type=int, help="Only the worker with this process id.")
@click.option(
    "--stuck-after",
    type=click.FloatRange(1),
    default=15.0,
    help="Seconds of silence that make a worker stuck: 15.",
)
@click.option("--need-backend", is_flag=True, help="Also fail while the worker has no backend.")
@common
def health(
    pid: int | None, stuck_after: float, need_backend: bool, as_json: bool, **where: Any
) -> Exit:
    """Check this machine's workers, for a probe.

    It fails if no worker is running, or one is stuck or has no runner ready. It connects to
    nothing. In an outage it passes and says so, since a restart would not bring the backend back.

    --pid, --app, --url and --namespace choose among several workers.
    """
    wanted = {"pid": pid} | _place(where)
    reports = [
        _judge(beat, stuck_after, need_backend)
        for beat in _beats()
        if all(value in (None, getattr(beat, name)) for name, value in wanted.items())
    ]
    healthy = bool(reports) and all(report["healthy"] for report in reports)
    lines = [_line(report) for report in reports] or ["unhealthy: no worker is running here"]
    answer(as_json, {"healthy": healthy, "workers": reports}, "\n".join(lines))
    return Exit.OK if healthy else Exit.NO


def _beats() -> list[Beat]:
    """Those of this user's live workers."""
    found = []
    for file in sorted(_home().glob("*/status.json")):
        with suppress(FileNotFoundError):  # it has just stopped
            if _is_held(file.parent):
                found += json.decode(file.read_bytes(), type=list[Beat])
    return found


def _place(where: dict[str, Any]) -> dict[str, str | None]:
    if where["app"] is None and where["url"] is None:
        return {"namespace": where["namespace"]}
    with open_hub(**where) as hub:
        namespace = hub.namespace if where["app"] else where["namespace"]
        return {"url": address(hub), "namespace": namespace}


def _judge(beat: Beat, stuck_after: float, need_backend: bool) -> dict[str, Any]:
    now = time.monotonic()
    outage = None if beat.down_since is None else now - beat.down_since
    if not beat.tended:
        healthy, status = False, "is still starting"
    elif now - beat.tended > stuck_after:
        healthy, status = False, f"has been stuck for {duration(now - beat.tended)}"
    elif not beat.runners:
        healthy, status = False, "has no runner ready"
    elif outage is not None:
        healthy, status = not need_backend, f"has been without its backend for {duration(outage)}"
    else:
        healthy, status = True, f"has {count(beat.runners, 'runner')} ready"
    facts = {"pid": beat.pid, "pool": beat.pool, "runners": beat.runners, "outage": outage}
    return {"healthy": healthy, "status": status, **facts}


def _line(report: dict[str, Any]) -> str:
    pool = f" ({report['pool']})" if report["pool"] else ""
    verdict = "healthy" if report["healthy"] else "unhealthy"
    return f"{verdict}: worker {report['pid']}{pool} {report['status']}"


@contextmanager
def beating(hub: Hub, pools: Sequence[Coordinator]) -> Iterator[None]:
    url, over = address(hub), threading.Event()

    def beat(folder: Path) -> None:
        while not over.wait(_INTERVAL):
            now = [
                Beat(os.getpid(), name, url, hub.namespace, s.tended, s.runners, s.down_since)
                for name, s in ((pool.pool.name, pool.status) for pool in pools)
            ]
            with suppress(OSError):  # a full disk makes the status stale, and stops no job
                (folder / "next").write_bytes(json.encode(now))
                (folder / "next").replace(folder / "status.json")

    with ExitStack() as stack:
        try:
            thread = threading.Thread(target=beat, args=[_own_folder(stack)], daemon=True)
        except OSError as error:
            log.warning("`taskhub health` will not find this worker: %s", error)
        else:
            thread.start()
            stack.callback(thread.join)
            stack.callback(over.set)
        yield


def _own_folder(stack: ExitStack) -> Path:
    home = _home()
    home.mkdir(0o700, exist_ok=True)
    if home.lstat().st_uid != os.getuid():
        raise PermissionError(f"{home} is another user's")
    for file in home.glob("*/status.json"):
        with suppress(FileNotFoundError):
            if not _is_held(file.parent):
                shutil.rmtree(file.parent, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(dir=home))
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    fcntl.flock(_opened(folder, stack), fcntl.LOCK_EX)
    return folder


def _is_held(folder: Path) -> bool:
    with ExitStack() as stack:
        try:
            fcntl.flock(_opened(folder, stack), fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _opened(folder: Path, stack: ExitStack) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    stack.callback(os.close, descriptor)
    return descriptor


def _home() -> Path:
    return Path(tempfile.gettempdir(), f"taskhub-workers-{os.getuid()}")
