"""The jobs of one kind that a runner has been given, as the coordinator holds them."""

from __future__ import annotations

import os
from array import array
from collections import deque
from collections.abc import Container
from contextlib import suppress

from taskhub.core.claimed import ClaimedJob
from taskhub.worker import messages
from taskhub.worker.coordinator.prefetch import STALE, Prefetch
from taskhub.worker.messages import ASYNC, SYNC, WORD, Boot, Jobs

with suppress(ImportError):  # on Windows, the worker must get far enough to refuse to start
    import fcntl
    import termios

_MAX_TICKETS = 2048
"""As many as any system's pipe has room for."""

_WORTH_A_CLAIM = 500
"""So many jobs are claimed as soon as they fit, and fewer only if they are half the prefetch."""


class Lane:
    """A pipe of jobs and a pipe of their tickets, for a runner's threads or its coroutines."""

    def __init__(self, kind: int, slots: int, prefetch: int) -> None:
        self.slots = slots
        self.prefetch = Prefetch(max(slots, 1), prefetch if slots else 0)
        self.jobs: dict[int, ClaimedJob] = {}
        """By ticket, all that it has been given and has not reported."""
        self.tickets, self._ticket_writer = os.pipe()
        self.their_pipe, self.pipe = os.pipe()
        for end in (self.tickets, self.pipe):
            os.set_blocking(end, False)
        with suppress(AttributeError, OSError):  # where it can be, room for a whole batch
            fcntl.fcntl(self.pipe, fcntl.F_SETPIPE_SZ, 2**18 if slots else 2**12)
        self.unsent: deque[memoryview] = deque()
        self.stalled_until = 0.0
        self._next_ticket = 2 + kind
        self._given: deque[tuple[int, float]] = deque()
        """Each batch's last ticket, and when it was given."""
        self._taken_back: list[int] = []

    def free(self) -> int:
        """How many more jobs it could start at once."""
        return max(self.slots - len(self.jobs), 0)

    def room(self, now: float) -> int:
        """How many more it should be given now: none, until it has room for a claim's worth."""
        prefetch, waiting = self.prefetch.size(), max(len(self.jobs) - self.slots, 0)
        if now < self.stalled_until or waiting > max(prefetch // 2, prefetch - _WORTH_A_CLAIM):
            return 0
        return self.free() + prefetch - waiting

    def capacity(self) -> int:
        """The most that it can be given now. A write to a full pipe of tickets would block."""
        unread = array("i", [0])
        fcntl.ioctl(self.tickets, termios.FIONREAD, unread)
        return _MAX_TICKETS - unread[0] // WORD

    def give(self, jobs: list[ClaimedJob], now: float) -> None:
        """Send these jobs, which are of one claim, and a ticket for each."""
        tickets = range(self._next_ticket, self._next_ticket + 2 * len(jobs), 2)
        self._next_ticket = tickets.stop
        self.jobs.update(zip(tickets, jobs, strict=True))
        self._given.append((tickets[-1], now))
        records, deliveries = [job.record for job in jobs], [job.hold.delivery for job in jobs]
        self.send(Jobs(tickets.start, records, deliveries, self._taken_back, jobs[0].hold.token))
        self._taken_back = []
        os.write(self._ticket_writer, array("Q", tickets))

    def send(self, message: Boot | Jobs) -> None:
        """Send a message, or as much of it as the pipe takes now."""
        self.unsent.append(memoryview(messages.frame(message)))
        self.flush()

    def flush(self) -> None:
        """Write what the pipe has room for. Never blocks, whatever the runner is doing."""
        try:
            while self.unsent:
                self.unsent[0] = self.unsent[0][os.write(self.pipe, self.unsent[0]) :]
                if not self.unsent[0]:
                    self.unsent.popleft()
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self.unsent.clear()

    def is_stale(self, started: Container[int], now: float) -> bool:
        """Whether a job has waited too long. `started` has the tickets of the running ones."""
        oldest = next((ticket for ticket in self.jobs if ticket not in started), None)
        while self._given and (oldest is None or self._given[0][0] < oldest):
            self._given.popleft()
        return bool(self._given) and now - self._given[0][1] > STALE

    def take_back(self) -> list[ClaimedJob]:
        """All the jobs that have not started, which now never will here."""
        self.prefetch.reset()
        try:
            tickets = array("Q", os.read(self.tickets, 2**20)).tolist()
        except BlockingIOError:
            return []
        self._taken_back += tickets
        return [self.jobs.pop(ticket) for ticket in tickets]

    def close(self) -> None:
        """Close the pipes."""
        for end in (self.tickets, self._ticket_writer, self.pipe):
            os.close(end)


def kind_of(job: ClaimedJob) -> int:
    """Whether a job is sync or async."""
    return ASYNC if job.definition and job.definition.is_async else SYNC
