"""A runner's event loop, on a thread of its own, which all its async jobs share."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Coroutine
from time import perf_counter
from typing import Any

from taskhub.engine.app import App
from taskhub.engine.execution import aexecute
from taskhub.worker.pipes import Inbox, Outlet


class Loop:
    def __init__(self, app: App, inbox: Inbox, outlet: Outlet, cells: list[memoryview]) -> None:
        self._app, self._inbox, self._outlet, self._free = app, inbox, outlet, cells
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._interrupted: set[int] = set()
        self._reading = self._ringing = False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run, name="taskhub-loop", daemon=True).start()

    def complete(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def open(self) -> None:
        self._loop.call_soon_threadsafe(self._take)

    def interrupt(self, ticket: int) -> None:
        self._loop.call_soon_threadsafe(self._cancel, ticket)

    def _run(self) -> None:
        asyncio.set_event_loop(self._loop)
        while True:
            try:
                self._loop.run_forever()
            except (SystemExit, KeyboardInterrupt):  # from a task that some job started
                continue

    def _take(self) -> None:
        """Start as many jobs as there are tickets and free cells."""
        free, inbox = self._free, self._inbox
        while (able := bool(free) and not self._outlet.bloated) and inbox.take(free[-1]):
            cell = free.pop()
            self._tasks[cell[0]] = self._loop.create_task(self._attempt(cell))
        if able != self._reading:
            self._reading = able
            if able:
                self._loop.add_reader(inbox.tickets, self._take)
            else:
                self._loop.remove_reader(inbox.tickets)

    async def _attempt(self, cell: memoryview) -> None:
        ticket = cell[0]
        job, began = self._inbox.job(ticket, self._outlet), perf_counter()
        report = await aexecute(self._app, job)
        report.ticket, report.duration = ticket, perf_counter() - began
        report.interrupted = ticket in self._interrupted
        self._interrupted.discard(ticket)
        del self._tasks[ticket]
        self._outlet.report(report)
        self._free.append(cell)
        if not self._ringing:
            self._ringing = True
            self._loop.call_soon(self._refill)

    def _refill(self) -> None:
        """Once for all the jobs that ended in one turn of the loop."""
        self._ringing = False
        self._take()
        if self._free:
            self._inbox.ring()

    def _cancel(self, ticket: int) -> None:
        if ticket in self._tasks and ticket not in self._interrupted:
            self._interrupted.add(ticket)
            self._tasks[ticket].cancel()
