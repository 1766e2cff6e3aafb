"""Jobs by id, also on a bare broker, and what JSON output says of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from msgspec.structs import asdict

from taskhub import Hub, JobInfo, State, Unsupported
from taskhub.backend import BATCH


def find(hub: Hub, ids: Sequence[str]) -> list[JobInfo]:
    """Each of the jobs once, or else an error for the first that is missing."""
    if hub.has_store():
        return [hub.job(id).info() for id in dict.fromkeys(ids)]
    missing, found = dict.fromkeys(ids), []
    for info in _failed(hub):
        if info.id in missing:
            found.append(info)
            del missing[info.id]
        if not missing:
            return found
    raise Unsupported.without_store(f"no failed job is {next(iter(missing))!r}; finding any other")


def as_data(info: JobInfo) -> dict[str, Any]:
    args, kwargs = info.arguments()
    fields = asdict(info)
    for name in ("body", "log", "failure"):
        del fields[name]
    return fields | {
        "args": args,
        "kwargs": kwargs,
        "progress": info.progress and info.progress._asdict(),
        "last_error": info.last_error,
        "traceback": info.traceback,
    }


def _failed(hub: Hub) -> Iterator[JobInfo]:
    for queue, counts in hub.stats().items():
        for offset in count(0, BATCH) if counts.failed else ():
            yield from (page := hub.jobs(State.FAILED, queue, offset=offset, limit=BATCH))
            if len(page) < BATCH:
                break
