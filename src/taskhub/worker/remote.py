"""A runner, as the coordinator holds it."""

from __future__ import annotations

import fcntl
import mmap
import os
import signal
import sys
import tempfile
import termios
from array import array
from collections import deque
from contextlib import suppress
from typing import Any

from msgspec import Struct

from taskhub.engine.events import Outcome
from taskhub.engine.run import Run
from taskhub.worker import nursery, wire
from taskhub.worker.pace import STALE, Pace
from taskhub.worker.pool import Pool
from taskhub.worker.spawner import Spawner
from taskhub.worker.wire import STOP_CELL, WORD, Boot, Ends, Jobs

_MAX_TICKETS = 2048
"""As many as any system's pipe has room for."""


class Running(Struct):
    since: float
    stop: Outcome | None = None
    """Why it has been told to stop."""
    kill_at: float = float("inf")


class Lane:
    def __init__(self, kind: int, slots: int, prefetch: int) -> None:
        self.slots = slots
        self.pace = Pace(max(slots, 1), prefetch if slots else 0)
        self.runs: dict[int, Run] = {}
        """By ticket, all that it has been given and has not reported."""
        self.tickets, self._ticket_writer = os.pipe()
        self.their_jobs, self.jobs = os.pipe()
        for pipe in (self.tickets, self.jobs):
            os.set_blocking(pipe, False)
        with suppress(AttributeError, OSError):  # where it can be, room for a whole batch
            fcntl.fcntl(self.jobs, fcntl.F_SETPIPE_SZ, 2**18 if slots else 2**12)
        self.unsent: deque[memoryview] = deque()
        self.stalled_until = 0.0
        self._next_ticket = 2 + kind
        self._given: deque[tuple[int, float]] = deque()
        """Each batch's last ticket, and when it was given."""
        self._taken_back: list[int] = []

    def free(self) -> int:
        return max(self.slots - len(self.runs), 0)

    def room(self, now: float) -> int:
        """How many more it should be given now: none, while it has over half its prefetch left."""
        prefetch, waiting = self.pace.prefetch(), max(len(self.runs) - self.slots, 0)
        if now < self.stalled_until or waiting > prefetch // 2:
            return 0
        return self.free() + prefetch - waiting

    def give(self, runs: list[Run], now: float) -> None:
        tickets = range(self._next_ticket, self._next_ticket + 2 * len(runs), 2)
        self._next_ticket = tickets.stop
        self.runs.update(zip(tickets, runs, strict=True))
        self._given.append((tickets[-1], now))
        records, deliveries = [run.record for run in runs], [run.hold.delivery for run in runs]
        self.send(Jobs(tickets.start, records, deliveries, self._taken_back))
        self._taken_back = []
        os.write(self._ticket_writer, array("Q", tickets))

    def send(self, message: Boot | Jobs) -> None:
        self.unsent.append(memoryview(wire.frame(message)))
        self.flush()

    def flush(self) -> None:
        """Write what the pipe has room for. Never blocks, whatever the runner is doing."""
        try:
            while self.unsent:
                self.unsent[0] = self.unsent[0][os.write(self.jobs, self.unsent[0]) :]
                if not self.unsent[0]:
                    self.unsent.popleft()
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self.unsent.clear()

    def is_stale(self, started: Any, now: float) -> bool:
        """Whether a job has waited too long. `started` has the tickets of the running ones."""
        oldest = next((ticket for ticket in self.runs if ticket not in started), None)
        while self._given and (oldest is None or self._given[0][0] < oldest):
            self._given.popleft()
        return bool(self._given) and now - self._given[0][1] > STALE

    def take_back(self) -> list[Run]:
        """All the jobs that have not started, which now never will here."""
        self.pace.reset()
        try:
            tickets = array("Q", os.read(self.tickets, 2**20)).tolist()
        except BlockingIOError:
            return []
        self._taken_back += tickets
        return [self.runs.pop(ticket) for ticket in tickets]

    def close(self) -> None:
        for pipe in (self.tickets, self._ticket_writer, self.jobs):
            os.close(pipe)


class Runner:
    def __init__(self, number: int, boot: Boot, pool: Pool, spawner: Spawner, bell: int) -> None:
        self.number, self.index = number, boot.index
        self.pid = 0
        self.ready = self.retiring = self.killed = False
        self.failure = ""
        """Why it could not start."""
        self.quota = pool.max_jobs or sys.maxsize
        """How many more jobs it may be given."""
        self.quit_by = float("inf")
        self.running: dict[int, Running] = {}
        self.lanes = Lane(0, boot.threads, pool.prefetch), Lane(1, boot.coroutines, pool.prefetch)
        self._partial = bytearray()
        self._reports, their_reports = os.pipe()
        their_interrupts, self._interrupts = os.pipe()
        for pipe in (self._reports, their_reports, self._interrupts):
            os.set_blocking(pipe, False)
        lane_ends = [end for lane in self.lanes for end in (lane.tickets, lane.their_jobs)]
        with tempfile.TemporaryFile() as file:
            file.write(bytes(WORD * (1 + boot.threads + boot.coroutines)))
            file.flush()
            self._cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
            ends = Ends(file.fileno(), bell, their_reports, their_interrupts, *lane_ends)
            spawner.spawn(number, ends)
        for pipe in (their_reports, their_interrupts, ends.sync_jobs, ends.async_jobs):
            os.close(pipe)
        self.lanes[0].send(boot)

    def held(self) -> int:
        return len(self.lanes[0].runs) + len(self.lanes[1].runs)

    def most(self, kind: int) -> int:
        """The most jobs that it can be given now. A write to a full pipe of tickets would block."""
        unread = array("i", [0])
        fcntl.ioctl(self.lanes[kind].tickets, termios.FIONREAD, unread)
        return min(self.quota, _MAX_TICKETS - unread[0] // WORD)

    def started(self) -> list[int]:
        """The tickets in its cells: of the running jobs, and of the last to run in idle cells."""
        return self._cells[STOP_CELL + 1 :].tolist()

    def read(self) -> list[Any]:
        """What it has sent since the last call."""
        with suppress(BlockingIOError):
            for _ in range(64):  # a task that prints without end must not keep us here
                self._partial += (data := os.read(self._reports, 2**16))
                if len(data) < 2**15:
                    break
        if not (end := self._partial.rfind(b"\n") + 1):
            return []
        lines, self._partial = self._partial[:end], self._partial[end:]
        return wire.decode_reports(lines)

    def interrupt(self, ticket: int) -> None:
        """Harmless to repeat, and when the job has already ended."""
        with suppress(OSError):
            if ticket in (wire.QUIT, self._cells[STOP_CELL + 1]):
                self._cells[STOP_CELL] = ticket
                os.kill(self.pid, signal.SIGUSR2)
            else:
                os.write(self._interrupts, ticket.to_bytes(WORD, sys.byteorder))

    def kill(self) -> None:
        self.killed = self.retiring = True
        if self.pid:
            nursery.kill(self.pid)

    def close(self) -> None:
        for lane in self.lanes:
            lane.close()
        os.close(self._reports)
        os.close(self._interrupts)
