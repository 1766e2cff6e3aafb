"""How a worker tells `taskhub health` that it is alive, without the backend.

Each worker has a folder with its latest status in it, and holds a lock on that folder. The system
drops the lock however the worker dies, so a process id that is used again misleads nobody.
Where no folder can be made, the status is a file in the worker's memory, found through /proc.
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from glob import glob
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from msgspec import Struct, json

from taskhub import Backlog, Hub
from taskhub.cli.hubs import address
from taskhub.core.app import log
from taskhub.worker import host

with suppress(ImportError):  # on Windows, `taskhub --help` imports this too
    import fcntl

if TYPE_CHECKING:
    from taskhub.worker.coordinator.main import Coordinator

_INTERVAL = 0.5
_STATUS = "status.json"


class Beat(Struct):
    """One pool's status. Times are by `time.monotonic`, which a machine's processes share."""

    pid: int
    pool: str
    url: str
    namespace: str
    tended: float
    runners: int
    down_since: float | None
    warnings: list[str] = []
    outbox: Backlog | None = None


def beats() -> list[Beat]:
    """Those of this user's live workers."""
    host.need_posix()
    found = []
    for file in sorted(_home().glob(f"*/{_STATUS}")):
        with suppress(FileNotFoundError):  # it has just stopped
            if _is_held(file.parent):
                found += _read(file)
    for link in glob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):  # it has just been closed
            if os.readlink(link) == f"/memfd:{_label()} (deleted)":
                found += _read(Path(link))
    return found


@contextmanager
def beating(hub: Hub, pools: Sequence[Coordinator]) -> Iterator[None]:
    """Keep the pools' status where `beats` finds it, for as long as the block lasts."""
    url, over = address(hub), threading.Event()

    def beat_of(worker: Coordinator) -> Beat:
        status = worker.status
        who = os.getpid(), worker.pool.name, url, hub.namespace
        how = status.tended, status.runners, status.down_since, worker.warnings
        return Beat(*who, *how, hub._outboxes.last_backlog())

    def beat(file: int) -> None:
        while not over.wait(_INTERVAL):
            data = json.encode([beat_of(pool) for pool in pools])
            with suppress(OSError):  # a full disk makes the status stale, and stops no job
                os.pwrite(file, data.ljust(os.fstat(file).st_size), 0)

    with ExitStack() as stack:
        try:
            file = _status_file(stack)
        except OSError as error:
            log.warning("`taskhub health` will not find this worker: %s", error)
        else:
            thread = threading.Thread(target=beat, args=[file.fileno()], daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(over.set)
        yield


def _status_file(stack: ExitStack) -> BinaryIO:
    try:
        return stack.enter_context((stack.enter_context(_own_folder()) / _STATUS).open("wb"))
    except OSError:
        if sys.platform != "linux":
            raise
        return stack.enter_context(host.nameless_file(_label()))


def _read(file: Path) -> list[Beat]:
    """A status is rewritten in place, so it counts only once it has read the same twice."""
    data = None
    while data != (data := file.read_bytes()):
        pass
    return json.decode(data or b"[]", type=list[Beat])


@contextmanager
def _own_folder() -> Iterator[Path]:
    home = _home()
    home.mkdir(0o700, exist_ok=True)
    if home.lstat().st_uid != os.getuid():
        raise PermissionError(f"{home} is another user's")
    for file in home.glob(f"*/{_STATUS}"):
        with suppress(FileNotFoundError):
            if not _is_held(file.parent):
                shutil.rmtree(file.parent, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(dir=home))
    try:
        with _locked(folder, fcntl.LOCK_EX):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _is_held(folder: Path) -> bool:
    try:
        with _locked(folder, fcntl.LOCK_SH | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def _home() -> Path:
    # Not `gettempdir`, which falls back on the working directory: the probe may have another.
    return Path(os.environ.get("TMPDIR") or "/tmp", f"taskhub-workers-{os.getuid()}")


def _label() -> str:
    return f"taskhub-status-{zlib.crc32(bytes(_home()))}"
