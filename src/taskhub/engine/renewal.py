"""Keeping leases alive, and saving running jobs' logs and progress."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from taskhub.backend import Hold, State, group_by
from taskhub.engine import gates
from taskhub.engine.app import App
from taskhub.engine.events import Outcome
from taskhub.engine.run import Run
from taskhub.errors import TaskhubError
from taskhub.rules import lifecycle

TICK = 0.1

_CANCEL_POLL = 0.75
"""A cancel takes a job's lease away, so renewing this often is how its worker finds out."""

_SAVE_DELAY = 0.25


def due(app: App, runs: Sequence[Run]) -> list[tuple[Run, Hold]]:
    """The runs to renew now, each with what to send: its hold, or a copy with news to save."""
    now, found = time.monotonic(), []
    poll = _CANCEL_POLL if app.connection.has_store else float("inf")
    for run in runs:
        age = now - run.renewed
        if age < TICK / 4 or run.lost:
            continue
        if run.unsaved and age > _SAVE_DELAY and run.outcome is None:
            run.unsaved = False
            found.append((run, _snapshot(run)))
        elif age > min(app.lease_of(run.hold.queue) / 4, poll):
            found.append((run, run.hold))
    return found


def renew(app: App, pairs: Sequence[tuple[Run, Hold]], seconds: float | None = None) -> None:
    """Extend the leases, and mark as lost the runs whose leases are gone."""
    connection = app.connection
    for queue, own in group_by(pairs, lambda pair: pair[1].queue).items():
        lease, began = seconds or app.lease_of(queue), time.monotonic()
        kept: list[Run] = []
        for save in (False, True):
            part = [(run, hold) for run, hold in own if (hold is not run.hold) == save]
            extended = connection.extend([hold for _, hold in part], lease, save)
            kept += [run for (run, _), ok in zip(part, extended, strict=True) if ok]
            mourn(app, [run for (run, _), ok in zip(part, extended, strict=True) if not ok])
        if slots := [run for run in kept if run.admitted and run.policy.concurrency]:
            gates.renew(connection, slots, lease)
        for run in kept:
            run.renewed = began


def put_on_trial(app: App, run: Run) -> None:
    """Before a suspect starts: have the backend remember that it did, should this process die."""
    if lifecycle.is_suspect(run.record):
        run.record.on_trial = True
        renew(app, [(run, _snapshot(run))])


def mourn(app: App, runs: list[Run]) -> None:
    """Find out why these runs' leases are gone."""
    connection = app.connection
    wanted = [(run.record.id, run.hold.queue) for run in runs if connection.has_store]
    records = connection.find(wanted)
    for run in runs:
        record = records.get(run.record.id)
        cancelled = record is not None and record.state is State.CANCELLED
        run.lost = Outcome.CANCELLED if cancelled else Outcome.INTERRUPTED


def renewer(app: App, holds: Sequence[Hold]) -> Callable[[], None]:
    """A function to call often during long work, which renews these leases when that is due."""
    renewed = time.monotonic()

    def tick() -> None:
        nonlocal renewed
        if time.monotonic() - renewed > app.lease / 4:
            renewed = time.monotonic()
            app.connection.extend(holds, app.lease)

    return tick


def _snapshot(run: Run) -> Hold:
    return replace(run.hold, record=replace(run.record))


class _Keeper:
    """One thread for all the leases that a process holds outside a worker."""

    def __init__(self) -> None:
        self.runs: dict[int, tuple[App, Run]] = {}
        self.lock = threading.Lock()
        self.started = False

    def serve(self) -> None:
        while True:
            time.sleep(TICK / 2)
            with self.lock:
                if not self.runs:
                    self.started = False
                    return
                held = list(self.runs.values())
            for app in {app for app, _ in held}:
                with suppress(TaskhubError):  # the holder learns of a lost lease when it settles
                    renew(app, due(app, [run for owner, run in held if owner is app]))


_keeper = _Keeper()
os.register_at_fork(after_in_child=_keeper.__init__)  # type: ignore[misc]


@contextmanager
def keeping(app: App, run: Run) -> Iterator[None]:
    """Renew the run's lease for as long as the block lasts."""
    with _keeper.lock:
        _keeper.runs[id(run)] = app, run
        if not _keeper.started:
            threading.Thread(target=_keeper.serve, name="taskhub-leases", daemon=True).start()
            _keeper.started = True
    try:
        yield
    finally:
        with _keeper.lock:
            del _keeper.runs[id(run)]
