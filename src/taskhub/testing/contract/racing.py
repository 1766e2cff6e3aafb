"""Running one function in several threads or processes at the same moment, and what they run."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

from taskhub.backend import Broker, Change, Record, State, Store, Table, new_id
from taskhub.testing.contract.kit import LONG, Q, claim, done, eventually, ids
from taskhub.testing.contract.target import Location

T = TypeVar("T")
SPAWN = multiprocessing.get_context("spawn")
_STARTUP = 120.0
_barrier: Any = None


def in_threads(backend: Broker, act: Callable[..., T], *args: Any, count: int = 4) -> list[T]:
    """`act(backend, *args)` in each thread, on the one instance."""
    barrier = threading.Barrier(count)

    def run(_: int) -> T:
        barrier.wait(_STARTUP)
        return act(backend, *args)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def in_processes(location: Location, act: Callable[..., T], *args: Any, count: int = 2) -> list[T]:
    """`act(backend, *args)` in each process, on an instance of its own."""
    with ProcessPoolExecutor(count, SPAWN, _join, (SPAWN.Barrier(count),)) as pool:
        futures = [pool.submit(_run, location, act, *args) for _ in range(count)]
        return [future.result() for future in futures]


def _join(barrier: Any) -> None:
    global _barrier
    _barrier = barrier


def _run(location: Location, act: Callable[..., T], *args: Any) -> T:
    with closing(location.open()) as backend:
        _barrier.wait(_STARTUP)
        return act(backend, *args)


def put(backend: Broker, records: list[Record]) -> None:
    for record in records:
        backend.put([record])


def drain(backend: Broker, most: int) -> list[str]:
    """Finish jobs until none is ready, and return the id of each that was claimed."""
    claimed: list[str] = []
    while len(claimed) <= most and (holds := backend.claim(Q, 5, new_id(), LONG).holds):
        claimed += ids(holds)
        backend.settle([done(hold) for hold in holds])
    return claimed


def take_each(backend: Broker, wanted: list[str]) -> list[str]:
    holds = [hold for id in wanted for hold in backend.take(Q, [id], new_id(), LONG)]
    assert all(backend.settle([done(hold) for hold in holds]))
    return ids(holds)


def seize_each(store: Store, wanted: list[str]) -> list[str]:
    return ids(h for id in wanted for h in store.seize(Q, [id], [State.QUEUED], new_id(), LONG))


def increment(table: Table, key: str, times: int) -> None:
    def once() -> bool:
        [old] = table.get([key])
        return table.swap([Change(key, old, b"%d" % (int(old or 0) + 1))])[0]

    for _ in range(times):
        eventually(once, promise="a swap of the current value succeeds")


def claim_and_die(location: Location, seconds: float) -> None:
    claim(location.open(), seconds=seconds)
    os.kill(os.getpid(), signal.SIGKILL)
