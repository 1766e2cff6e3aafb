"""Ids that callers choose. A job's record is what makes its id taken.

A store may keep its queues apart, so between looking for the record and putting it, an enqueue
holds a key under `id/` in the table.
"""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from taskhub.backend import Change, Record, group_by
from taskhub.core import bulk
from taskhub.core.app import App
from taskhub.core.rules import lifecycle
from taskhub.errors import Unavailable
from taskhub.storage.connection import Connection
from taskhub.storage.plan import write

_HOLD = 5.0
"""Seconds after which the holder of a key is taken for dead, plus a millisecond for each job."""


@contextmanager
def reserving(app: App, jobs: Collection[Record]) -> Iterator[set[str]]:
    """Yield those of the jobs' ids that are taken. Nobody else takes the rest during the block."""
    connection, token = app.connection, os.urandom(8)
    keys = [f"id/{job.id}" for job in jobs]
    try:
        _hold(connection, keys, token)
        yield _taken(app, jobs)
    except Unavailable:  # a put may yet land, so the keys are left to expire
        keys.clear()
        raise
    finally:
        with suppress(Unavailable):
            _release(connection, keys, token)


def _hold(connection: Connection, keys: list[str], token: bytes) -> None:
    """Take all the keys or wait with none, so that two callers cannot wait for each other."""
    import random

    pause = 0.005
    while True:
        expires = connection.clock.now() + _HOLD + len(keys) / 1000
        made = write(connection, additions=[Change(key, None, token, expires) for key in keys]).made
        if len(made) == len(keys):
            return
        _release(connection, keys, token)
        time.sleep(random.uniform(0, pause))
        pause = min(2 * pause, 0.25)


def _release(connection: Connection, keys: list[str], token: bytes) -> None:
    write(connection, additions=[Change(key, token, None) for key in keys])


def _taken(app: App, jobs: Collection[Record]) -> set[str]:
    """A record that is no longer kept may still be stored, and is removed to make room."""
    connection, taken, old = app.connection, set(), []
    now = connection.clock.now()
    for id, record in connection.find((job.id, job.queue) for job in jobs):
        if record and lifecycle.state_of(record, now):
            taken.add(id)
        elif record:
            old.append(record)
    for queue, records in group_by(old, lambda record: record.queue).items():
        bulk.forget(app, queue, records)
    return taken
