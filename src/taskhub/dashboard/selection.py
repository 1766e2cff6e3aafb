"""Which jobs a page is about. A bulk retry uses the same test as the list that offered it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from starlette.requests import Request

from taskhub import JobInfo, State

SAMPLE = 2000
"""The most jobs that a page reads, so that it is as quick with a million stored."""

_UNKNOWN = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class Selection:
    queue: str | None = None
    task: str | None = None
    error: str | None = None
    """The error's whole name, so that Timeout is not TimeoutError."""

    @classmethod
    def of(cls, request: Request) -> Selection:
        return cls(*(request.query_params.get(name) or None for name in ("queue", "task", "error")))

    def matches(self, job: JobInfo) -> bool:
        """The queue is not tested here, since the hub reads by queue."""
        return self.task in (None, job.title) and self.error in (None, error_of(job))


@dataclass(frozen=True)
class FailureGroup:
    selection: Selection
    jobs: list[JobInfo]
    """Latest first."""

    @property
    def messages(self) -> list[tuple[str, int]]:
        return Counter(job.failure.message for job in self.jobs if job.failure).most_common()


def error_of(job: JobInfo) -> str:
    return job.failure.error if job.failure else "Unknown"


def in_order(jobs: Iterable[JobInfo], state: State) -> list[JobInfo]:
    """Merge the queues' jobs by time, except queued ones, which keep their places in line."""
    if state is State.QUEUED:
        return list(jobs)
    ended = state not in (State.SCHEDULED, State.RUNNING)
    return sorted(jobs, key=lambda job: job.since or _UNKNOWN, reverse=ended)


def by_error(jobs: Iterable[JobInfo], queue: str | None) -> list[FailureGroup]:
    """Largest first. Messages do not split a group, since they often hold an argument."""
    groups: dict[Selection, list[JobInfo]] = {}
    for job in jobs:
        groups.setdefault(Selection(queue, job.title, error_of(job)), []).append(job)
    return sorted((FailureGroup(*item) for item in groups.items()), key=lambda g: -len(g.jobs))
