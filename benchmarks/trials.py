"""What is measured on one server. Each function yields (row, column, figure)."""

import statistics
import subprocess
import sys
import time

from durable import durable_steps
from operating import operating
from outbox import outbox
from rig import Trial
from systems import BULLMQ, PGQUEUER, TASKHUB, TASKIQ, Server

NO_KEEP = {"options": {"keep": 0}}


def side_by_side(server: Server, fresh, rounds: int):
    """Each figure is the median of rounds in which every queue takes its turn."""
    entrants = [("taskhub, keep=0", TASKHUB, NO_KEEP), ("taskhub", TASKHUB, {})]
    entrants += [(peer.title, peer, {}) for peer in server.peers]
    seen = {}

    def note(row, column, figure):
        seen.setdefault((row, column), []).append(figure)

    for turn in range(rounds):
        for row, system, settings in entrants:
            count = server.pace * system.load
            with Trial(system, fresh, warm=True, **settings) as trial:
                note(row, "bulk", trial.client("bulk", count))
                drain = trial.drain(count + 1, fill=None)
            for column, figure in drain._asdict().items():
                note(row, column, figure)
            if not settings:
                with Trial(system, fresh) as trial:
                    note(row, "enqueue", trial.client("single", server.pace))
                with Trial(system, fresh, work="clock") as trial:
                    note(row, "latency", trial.latency(40))
            if not settings and PGQUEUER in server.peers and system in (TASKHUB, PGQUEUER):
                with Trial(system, fresh) as trial:
                    note(row, "threads", trial.client("threads", 2 * server.pace))
            if system is not TASKHUB and turn == 0:
                with Trial(system, fresh, processes=2) as trial:
                    note(row, "two", trial.drain(2 * count).rate)
    for (row, column), figures in seen.items():
        yield row, column, statistics.median(figures)


def workloads(server: Server, fresh, rounds: int):
    """Other kinds of job and of client, beside a peer that has the feature."""
    peer, on_redis, pace = server.peers[0], server.name == "Redis", server.pace
    for row, rival, count, settings in [
        ("plain drain", peer, pace, {}),
        ("async no-op jobs", on_redis and TASKIQ, pace, {"is_async": True}),
        *[("1 ms of network delay", peer, pace // 3, {"far": True})] * (server.name != "SQLite"),
    ]:
        for column, system in (("taskhub", TASKHUB), ("peer", rival)):
            if system:
                with Trial(system, fresh, **settings) as trial:
                    yield row, column, trial.drain(count * (10 if system is TASKHUB else 1)).rate

    # From the first enqueue, since a peer that prefetches them all would seem to take no time.
    for what, settings, count, many in [
        ("100 B bodies", {"body": 100}, pace, 5),
        ("10 kB bodies", {"body": 10**4}, pace, 1),
        ("1 MB bodies", {"body": 10**6}, max(pace // 30, 60), 1),
        ("a dataclass of 20 fields", {"work": "order"}, pace, 5),
    ]:
        for column, system in (("taskhub", TASKHUB), ("peer", peer)):
            with Trial(system, fresh, warm=True, **settings) as trial:
                trial.start()
                rate = trial.flow(count * (many if system is TASKHUB else 1))
                yield f"{what}, enqueued and run", column, rate

    waiting = {"work": "sleep", "seconds": 0.01, "concurrency": 100}
    for row, rival, count, settings in [
        ("10 ms waits on 100 threads (ideal 10,000)", peer, pace, waiting),
        (
            "10 ms waits, 100 coroutines (ideal 10,000)",
            on_redis and TASKIQ,
            pace,
            waiting | {"is_async": True},
        ),
        ("50 ms of CPU (ideal 20)", peer, 20, {"work": "spin", "seconds": 0.05}),
    ]:
        for column, system in (("taskhub", TASKHUB), ("peer", rival)):
            if system:
                with Trial(system, fresh, **settings) as trial:
                    yield row, column, trial.drain(count * (4 if system is TASKHUB else 2)).rate

    for row, rival, mode, settings in [
        ("enqueue from 50 threads", peer, "threads", {}),
        ("enqueue from one coroutine", on_redis and BULLMQ, "single", {"is_async": True}),
        ("enqueue from 1,000 coroutines", on_redis and TASKIQ, "coroutines", {"is_async": True}),
    ]:
        for column, system in (("taskhub", TASKHUB), ("peer", rival)):
            if system:
                many = 5 if system is TASKHUB and mode != "single" else 1
                with Trial(system, fresh, **settings) as trial:
                    yield row, column, trial.client(mode, max(pace * many, 1000))


def features(server: Server, fresh, rounds: int):
    """Beside a peer, where one has it. For some, bare RabbitMQ is given a SQLite store."""
    if server.name == "PostgreSQL":
        yield from ((row, "taskhub", figure) for row, figure in outbox(server, fresh))
    count, named = 10 * server.pace, {peer.name: peer for peer in server.peers}
    usual, huey = PGQUEUER not in server.peers and server.peers[0], named.get("huey")
    with_results = huey or (usual if server.name == "MongoDB" else None)
    for row, rival, size, options, settings in [
        ("all priorities mixed", usual is huey and huey, count, {"fill": "priorities"}, {}),
        ("100 queues", usual is not huey and usual, count, {"fill": "queues"}, {"queues": 100}),
        ("8 workers on one queue", usual, 4 * count, {"workers": 8}, {}),
        ("one middleware", usual, count, {}, {"middleware": True}),
        ("one dependency", None, count, {"fill": "dependency"}, {}),
        ("each job retried once", usual, count // 10, {"fill": "retries"}, {}),
        ("chains of four (steps)", usual, count // 2, {"fill": "chains"}, {}),
        ("one group", huey, min(2 * count, 100_000), {"fill": "group"}, None),
        ("unique jobs", None, count // 2, {"fill": "unique"}, None),
        ("a concurrency limit for each job's key", None, count // 4, {"fill": "keyed"}, None),
        ("concurrency=1 on one key", None, count // 12, {"fill": "serial"}, None),
        (
            "concurrency=1 on keys of 50 jobs",
            None,
            min(count, 50_000),
            {"fill": "serial_keys"},
            None,
        ),
        ("one ordered key", None, count // 12, {"fill": "ordered"}, None),
        ("ordered keys of 50 jobs", None, min(count, 50_000), {"fill": "ordered_keys"}, None),
        ("100 fair keys", None, count, {"fill": "fair"}, None),
        ("batches of 500", None, 2 * count, {"fill": "batches"}, {}),
    ]:
        with _trial(server, fresh, settings) as trial:
            yield row, "taskhub", trial.drain(size, **options).rate
        if rival:
            with Trial(rival, fresh, results=settings is None, **settings or {}) as trial:
                yield row, "peer", trial.drain(max(size // 40, 50) * 4, **options).rate
    with _trial(server, fresh, None) as trial:
        # The first thousand start at once, so the next ones show the pace.
        size = 5000 if server.pace > 1000 else 1000
        yield 'rate="1000/s"', "taskhub", trial.drain(size + 1, "rate").rate
    with _trial(server, fresh, None) as trial:
        trial.drain(1)
        size = 10_000 if server.pace > 1000 else 500
        yield "jobs waiting on one key", "taskhub", size
        yield "start of a job on another key, ms", "taskhub", trial.client("other_key", size)
    with _trial(server, fresh, None) as trial:
        trial.drain(1)
        yield "the same with ordered keys, ms", "taskhub", trial.client("other_ordered_key", size)
    with Trial(TASKHUB, fresh) as trial:
        yield "pull API: claim and complete", "taskhub", trial.client("pull", server.pace // 2)
    for column, system, size in (("taskhub", TASKHUB, 10_000), ("peer", with_results, server.pace)):
        if system:
            with Trial(system, fresh, results=True) as trial:
                trial.start()
                yield "reading results", column, trial.client("results", size)
                yield "enqueue().result(), ms", column, trial.client("round_trip", 100)


def footprint(server: Server, fresh, rounds: int):
    """Last of all, since it leaves large backlogs behind."""
    count, backlog = 10 * server.pace, 1_000_000
    with Trial(TASKHUB, fresh) as trial:
        trial.client("bulk", 1000)
        began = time.time()
        trial.start()
        yield "first job after starting the worker, s", "taskhub", trial.wait_for(1000)[1] - began
        time.sleep(1)
        yield "worker memory after 1,000 jobs, MB", "taskhub", trial.memory()
        yield "idle worker, % of a core", "taskhub", trial.idle()
    with Trial(TASKHUB, fresh) as trial:
        yield "stored schedules", "taskhub", server.schedules
        trial.client("schedules", server.schedules)
        trial.drain(1)
        yield "idle worker beside them, % of a core", "taskhub", trial.idle()
    with Trial(TASKHUB, fresh) as trial:
        trial.client("scheduled", backlog)
        drain = trial.drain(count, to_the_end=False)
        yield "drain beside a million scheduled jobs", "taskhub", drain.rate
    with Trial(TASKHUB, fresh) as trial:
        trial.client("bulk", backlog)
        yield from _redis_bytes(server, trial, "waiting", backlog)
        drain = trial.drain(count, fill=None, to_the_end=False)
        yield "drain with a million waiting", "taskhub", drain.rate
        yield "worker memory with a million waiting, MB", "taskhub", drain.memory
        if server.pace > 1000:
            trial.wait_for(backlog)
            yield "worker memory after them all, MB", "taskhub", trial.memory()
        yield from _redis_bytes(server, trial, "kept", backlog)
    with _trial(server, fresh, None) as trial:
        trial.drain(1)
        size = backlog if server.pace > 1000 else backlog // 10
        yield "jobs in one ordered line", "taskhub", size
        yield "a job on another key, ms", "taskhub", trial.client("other_ordered_key", size)


def import_time() -> float:
    code = "import time; t = time.perf_counter(); import taskhub; print(time.perf_counter() - t)"
    command = [sys.executable, "-E", "-c", code]
    return 1000 * statistics.median(float(subprocess.check_output(command)) for _ in range(7))


def _trial(server: Server, fresh, settings: dict | None) -> Trial:
    trial = Trial(TASKHUB, fresh, **settings or {})
    if settings is None and server.name == "RabbitMQ":
        trial.settings["store"] = f"sqlite:///{trial.folder}/store.db"
    return trial


def _redis_bytes(server: Server, trial: Trial, state: str, count: int):
    if server.name == "Redis":
        import redis

        with redis.from_url(trial.url) as client:
            yield (
                f"server memory for each job {state}, B",
                "taskhub",
                client.info()["used_memory"] / count,
            )


SECTIONS = [side_by_side, workloads, features, durable_steps, operating, footprint]
