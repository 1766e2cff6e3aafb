"""The progress bar and the summary of `taskhub worker --burst` on a terminal."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from rich.progress import Progress

from taskhub import Hub, TaskhubError
from taskhub.cli import screen
from taskhub.cli.output import count, note, span
from taskhub.worker.coordinator import Coordinator


@contextmanager
def showing_progress(hub: Hub, pools: Sequence[Coordinator]) -> Iterator[None]:
    began, over = time.monotonic(), threading.Event()
    with screen.progress_bar("Working") as bar:
        threading.Thread(target=_follow, args=(hub, pools, bar, over), daemon=True).start()
        try:
            yield
        finally:
            over.set()
    succeeded = sum(pool.status.succeeded for pool in pools)
    failed = sum(pool.status.failed for pool in pools)
    summary = f"{count(succeeded, 'job')} succeeded and {count(failed, 'attempt')} failed"
    note(f"{summary} in {span(time.monotonic() - began)}.{' See: taskhub jobs' * bool(failed)}")


def _follow(hub: Hub, pools: Sequence[Coordinator], bar: Progress, over: threading.Event) -> None:
    while not over.wait(0.5):
        with suppress(TaskhubError):  # the worker itself reports an outage
            stats = hub.stats()
            queues = {queue for pool in pools for queue in pool.pool.queues}
            left = sum(stats[queue].queued + stats[queue].running for queue in queues)
            done = sum(pool.status.succeeded + pool.status.failed for pool in pools)
            bar.update(bar.task_ids[0], completed=done, total=done + left)
