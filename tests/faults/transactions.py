"""Transactional producers. The table `orders` says which of their transactions committed."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Iterator
from functools import cache

import psycopg

from faults.history import Confirmed
from taskhub import Unavailable

DATABASE = "FAULTS_DATABASE"
"""The variable that tells a producer where the application's database is."""

STEP = "order"
"""That of the job which every transaction and savepoint has, whether or not it is kept."""

TABLE = "CREATE TABLE orders (id text PRIMARY KEY, kind text NOT NULL)"


def enqueue(hub, order, calls, kinds):
    """Commit the calls with an order, after some orders that are rolled back."""
    try:
        db = _connect()
        if random.random() < 0.2:
            with db.transaction(force_rollback=True):
                _place(hub, db, [order, *calls], [STEP, *kinds])
        with db.transaction():
            jobs = _place(hub, db, [*calls, order], [*kinds, STEP])
            with db.transaction(force_rollback=random.random() < 0.5):
                _place(hub, db, [order], [STEP])
            time.sleep(random.choice((0, 0, 0.05)))  # so that later rows commit first
        # psycopg only logs a rollback that fails, and then skips the commit without an error.
        if db.broken:
            raise psycopg.OperationalError("the connection broke before the commit")
        return jobs[:-1]
    except psycopg.OperationalError as error:
        _connect.cache_clear()
        raise Unavailable(str(error)) from None


def committed(database) -> list[Confirmed]:
    """Also those whose producers died, or lost the reply, at the commit."""
    rows = database.call("SELECT id, kind FROM orders")
    return [Confirmed(id, kind, 0.0, 0.0, False, "") for id, kind in rows]


def uncommitted_runs(evidence) -> Iterator[str]:
    """No job of a transaction ran unless that committed. `checker.lost` has the converse."""
    ids = {job.id for job in evidence.confirmed}
    for run in evidence.runs:
        if run.step == STEP and run.id not in ids:
            yield f"{run} is of a transaction that never committed"


def _place(hub, db, calls, kinds):
    jobs = hub.enqueue_many(calls, transaction=db)
    sql = "INSERT INTO orders SELECT * FROM unnest(%s::text[], %s::text[])"
    db.execute(sql, [[job.id for job in jobs], kinds])
    return jobs


@cache
def _connect():
    return psycopg.connect(os.environ[DATABASE], autocommit=True, connect_timeout=5)
