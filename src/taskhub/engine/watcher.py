"""One thread that waits for jobs to end, on behalf of any number of callers."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress

from taskhub.backend import ENDED, ENDINGS, Broker, Record
from taskhub.errors import TaskhubError

_POLL = 0.5
_LINGER = 5.0

Find = Callable[[Iterable[tuple[str, str | None]]], dict[str, Record | None]]
Tell = Callable[[Record | None], object]


class Watcher:
    def __init__(self, backend: Broker, find: Find) -> None:
        self._backend, self._find = backend, find
        self._lock = threading.Lock()
        self._waiting: dict[Tell, tuple[str, str | None]] = {}
        self._running = self._closed = False

    @contextmanager
    def watching(self, id: str, hint: str | None, tell: Tell) -> Iterator[None]:
        """Call `tell` with the ended job, or with None to look again. Look once inside, too."""
        try:
            with self._lock:
                self._waiting[tell] = id, hint
                if not self._running:
                    threading.Thread(target=self._run, name="taskhub-watcher", daemon=True).start()
                    self._running = True
            yield
        finally:
            self._waiting.pop(tell, None)

    def close(self) -> None:
        self._closed = True
        while self._waiting:
            with suppress(KeyError):
                self._waiting.popitem()[0](None)

    def _run(self) -> None:
        while True:
            try:
                self._listen()
            except TaskhubError:
                time.sleep(_POLL)  # an outage: callers go on waiting, each until its own timeout
            with self._lock:
                if self._closed or not self._waiting:
                    self._running = False
                    return

    def _listen(self) -> None:
        with closing(self._backend.listen([ENDINGS])) as listener:
            needed = time.monotonic()
            while not self._closed and (began := time.monotonic()) < needed + _LINGER:
                if self._waiting:
                    needed = began
                    self._look()
                    if (spent := time.monotonic() - began) > 0.005:
                        time.sleep(spent)  # many waiters must not crowd out the workers
                listener.wait(_POLL)

    def _look(self) -> None:
        waiting = self._waiting.copy()
        records = self._find(waiting.values())
        for tell, (id, _) in waiting.items():
            over = (record := records[id]) is None or record.state in ENDED
            if over and self._waiting.pop(tell, None) is not None:
                tell(record)
