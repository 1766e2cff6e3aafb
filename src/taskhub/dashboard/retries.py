"""Bulk retries, which run beside the pages that report on them."""

from __future__ import annotations

import threading
import time

from taskhub import Hub, TaskhubError
from taskhub.dashboard.selection import Selection

_PATIENCE = 0.15
"""How long a request waits, so that a small retry is over by the time that the page is shown."""

_SHOWN, _SHOWN_IF_STOPPED = 30.0, 3600.0


class BulkRetry(threading.Thread):
    def __init__(self, hub: Hub, selection: Selection) -> None:
        # Exiting midway loses nothing: the batch in hand is queued when its lease runs out.
        super().__init__(name="taskhub-retry", daemon=True)
        self._hub, self.selection = hub, selection
        self.count = 0
        self.error: TaskhubError | None = None
        self.ended: float | None = None

    def run(self) -> None:
        try:
            chosen = self.selection
            self._hub.retry(chosen.queue, where=chosen.matches, on_progress=self._add)
        except TaskhubError as error:
            self.error = error
        finally:
            self.ended = time.monotonic()

    def _add(self, count: int) -> None:
        self.count += count


class Retries:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._retries: list[BulkRetry] = []
        self._lock = threading.Lock()

    def start(self, selection: Selection) -> None:
        """A second click on the same button starts nothing while the first is at work."""
        with self._lock:
            running = [retry for retry in self._retries if retry.ended is None]
            if any(retry.selection == selection for retry in running):
                return
            retry = BulkRetry(self._hub, selection)
            retry.start()
            self._retries = [*running, retry]
        retry.join(_PATIENCE)

    def recent(self) -> list[BulkRetry]:
        now = time.monotonic()
        return [
            retry
            for retry in self._retries
            if now - (retry.ended or now) < (_SHOWN_IF_STOPPED if retry.error else _SHOWN)
        ]
