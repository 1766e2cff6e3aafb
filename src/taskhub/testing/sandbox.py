"""A hub cut off from its server, with a clock that can be moved."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from typing import Any, Self

from taskhub.api.hub import Hub
from taskhub.api.pending import lending_loop, run_pending
from taskhub.core.rules.units import Duration, seconds
from taskhub.errors import TaskhubError
from taskhub.features.schedules import Schedules


class Sandbox:
    """Inside `with`, the hub uses an empty `memory://` database in place of its own.

    `outbox` is the URL of the test's database, if it enqueues in transactions of another database
    than the hub's outbox.
    """

    def __init__(self, hub: Hub, *, outbox: str | None = None) -> None:
        self.hub, self._app = hub, hub._app
        self._apart = hub._outboxes.sandbox(outbox)

    def __enter__(self) -> Self:
        app = self._app
        self._stack = ExitStack()
        self._stack.enter_context(self._apart())
        self._saved, app.opened = (app.url, app.store, app.opened), None
        app.bind("memory://", None, app.namespace)
        self._backend: Any = app.connection.backend
        self._declared: dict[str, Any] | None = None
        self._store_schedules()
        return self

    def __exit__(self, *_: object) -> None:
        app, (url, store, opened) = self._app, self._saved
        with self._stack, suppress(TaskhubError):
            self.hub._outboxes.relay()  # nobody else would remove its rows
        app.providers.shared.close()
        app.bind(url, store, app.namespace)
        app.opened = opened

    def now(self) -> datetime:
        """The time by the queue's clock."""
        return datetime.fromtimestamp(self._backend.now(), UTC)

    def advance(self, duration: Duration) -> int:
        """Move the clock forward, running each job, retry and tick when its time comes.

        Returns the number of attempts. Only the queue's clock moves, not `time.time()`.
        """
        self._store_schedules()
        end, total = self._backend.now() + seconds("duration", duration), 0
        while True:
            attempts, due = run_pending(self._app, None)
            total += attempts
            if (now := self._backend.now()) >= end:
                return total
            self._backend.skew += max(min(due or end, end) - now, 0) + 1e-4
            self._app.connection.clock.sync()

    async def aadvance(self, duration: Duration) -> int:
        """Like `advance`, with async jobs on the caller's loop and the rest on a thread."""
        return await lending_loop(self.advance, duration)

    def _store_schedules(self) -> None:
        """A test may discover or route tasks once it is inside the sandbox."""
        schedules = self._app.features.get(Schedules)
        if schedules.declared != self._declared:
            self._declared = dict(schedules.declared)
            schedules.store_declared()
