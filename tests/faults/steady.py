"""A steady load with no faults, under which nothing may grow once `keep` has passed."""

from __future__ import annotations

import argparse
import time
from statistics import median

import psutil

from faults import trial
from faults.rig import BEHIND, SLOW, Rig
from servers import mongo, postgres, redis

KEEP = 10
RATE = 20
SLACK = {"MB of memory": 3, "descriptors": 6, "kB stored": 150}
"""Beside a tenth of the earlier level: allocators and pools settle slowly, and in steps."""


def watch(backend: str, options: argparse.Namespace) -> tuple[str, dict[str, list[str]]]:
    samples = []
    with Rig(backend, FAULTS_KEEP=str(KEEP)) as rig:
        trial.begin(rig, options.seed, RATE / (5 if backend in SLOW else 1), workers=1, producers=1)
        began = time.monotonic()
        while time.monotonic() < began + options.steady:
            time.sleep(options.steady / 60)
            rig.hub.purge("failed")  # which otherwise stay, as promised
            samples.append(_measure(rig))
        jobs = rig.history.jobs
    quarter = len(samples) // 4
    figures, grown = [f"{jobs} jobs"], []
    for name, series in zip(SLACK, zip(*samples, strict=True), strict=True):
        before, after = median(series[quarter : 2 * quarter]), median(series[-quarter:])
        figures.append(f"{before:.0f} to {after:.0f} {name}")
        if after > 1.1 * before + SLACK[name]:
            grown.append(figures[-1])
    return ", ".join(figures), {"grew": grown} if grown else {}


def _measure(rig: Rig) -> tuple[float, float, float]:
    for client in rig.workers + rig.producers:
        assert client.process.poll() is None, client.output()
    family: list[psutil.Process] = [p for c in rig.workers + rig.producers for p in c.family()]
    memory = sum(process.memory_info().rss for process in family)
    return memory / 1e6, sum(process.num_fds() for process in family), _stored(rig) / 1e3


def _stored(rig: Rig) -> float:
    """Bytes, as the store counts them or else the broker."""
    if not rig.servers:
        return (rig.folder / "jobs.db").stat().st_size
    server = rig.servers[-2 if rig.backend in BEHIND else -1]  # not an outbox's database
    if isinstance(server, redis.Redis):
        with server.client() as client:
            return sum(client.memory_usage(key, samples=0) or 0 for key in client.scan_iter())
    if isinstance(server, mongo.Mongo):
        with mongo.MongoClient(server.url) as client:
            return client.taskhub.command("dbStats")["dataSize"]
    if isinstance(server, postgres.Postgres | postgres.PgBouncer):
        rows = "SELECT coalesce(sum(pg_column_size(each.*)), 0) FROM taskhub.{} each"
        call = getattr(server, "server", server).call
        return sum(call(rows.format(table))[0][0] for table in ("jobs", "keys", "arrivals"))
    # Asking the server for bytes starts a virtual machine, so count a kilobyte for each message.
    return 1000 * sum(counts.total for counts in rig.hub._app.connection.backend.counts().values())
