"""The faults. Each is a generator that does harm, yields its victim, and then undoes the harm."""

from __future__ import annotations

import resource
import signal
import time
from functools import partial
from random import Random

from faults.history import wait_until
from faults.rig import BEHIND, CLUSTERS, Rig
from servers import postgres, rabbitmq, redis
from servers.process import send_signal

ON_REQUEST = ["failover with lag"]
"""For Sentinel and Cluster, where it is meant to lose jobs if the URL has `wait_replicas=0`."""


def end_worker(number, rig, random):
    worker = random.choice(rig.workers)
    code = worker.end(number)
    assert code == (0 if number == signal.SIGTERM else -number), worker.output()
    worker.start()
    yield worker


def end_producer(number, rig, random):
    producer = random.choice(rig.producers)
    producer.end(number)
    producer.arguments[1] += "+"  # another seed
    producer.start()
    yield producer


def signal_runner(number, rig, random):
    worker = random.choice(rig.workers)
    runners = worker.family()[2:]
    yield from _signalled(worker, random.sample(runners, min(len(runners), 1)), number)


def freeze_coordinator(rig, random):
    worker = random.choice(rig.workers)
    yield from _signalled(worker, worker.family()[:1], signal.SIGSTOP)


def freeze_worker(rig, random):
    worker = random.choice(rig.workers)
    yield from _signalled(worker, worker.family(), signal.SIGSTOP)


def freeze_producer(rig, random):
    producer = random.choice(rig.producers)
    yield from _signalled(producer, producer.family(), signal.SIGSTOP)


def skew_clock(rig, random):
    """The worker's replacement is an hour off, for the rest of the run."""
    worker = random.choice(rig.workers[1:])
    worker.env["FAULTS_SKEW"] = random.choice(["3600", "-3600"])
    worker.end(signal.SIGTERM)
    worker.start()
    yield worker


def disturb(how, rig, random):
    client = random.choice(rig.workers + rig.producers)
    with getattr(random.choice(client.proxies), how)():
        yield client


def end_server(how, rig, random):
    server = _any_server(rig, random)
    getattr(server, how)()
    yield None
    server.start()


def freeze_server(rig, random):
    server = _any_server(rig, random)
    server.freeze()
    yield None
    server.thaw()


def end_sessions(rig, random):
    """PostgreSQL ends every session, as an administrator or a timeout might."""
    server = rig.servers[-1]
    sessions = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s"
    getattr(server, "server", server).call(sessions, postgres.USER)
    yield None


def fill_disk(rig, random):
    """No client can write past a file's first page, which needs no mount and no privilege."""
    processes = [client.family()[0] for client in rig.workers + rig.producers]
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    for process in processes:
        process.rlimit(resource.RLIMIT_FSIZE, (4096, usual[1]))
    yield None
    for process in processes:
        process.rlimit(resource.RLIMIT_FSIZE, usual)


def fill_memory(rig, random):
    server = random.choice([server for server in rig.servers if server is not rig.database])
    if isinstance(server, redis.Redis):
        server.call("CONFIG", "SET", "maxmemory", 1)
        yield None
        server.call("CONFIG", "SET", "maxmemory", 0)
    else:
        server.control("set_vm_memory_high_watermark", "0")
        yield None
        server.control("set_vm_memory_high_watermark", "0.4")


def fail_over(rig, random, key=None):
    """The primary stays dead until the workers are back at work without it."""
    (cluster,) = rig.servers
    if isinstance(cluster, rabbitmq.Cluster):  # each node leads some queues, or will in its turn
        dead = cluster.nodes[len(rig.history.faults[:-1]) % 3]
        dead.kill()
    elif isinstance(cluster, redis.Cluster):
        dead = cluster.kill_primary(key or random.choice(["{taskhub}", "{taskhub:default}"]))
    else:
        dead = cluster.kill_primary()
    # Workers can seem to be back by the jobs in their hands, so the producers must show it too.
    surely_after = time.monotonic() + 1
    yield None
    yield None
    latest = rig.history.latest
    assert wait_until(lambda: all(latest[p.name] > surely_after for p in rig.producers), 90)
    if not isinstance(cluster, postgres.Replicated):  # which would come back as a second primary
        dead.start()
    if not isinstance(cluster, rabbitmq.Cluster):
        cluster.start()  # which waits for the replicas to catch up
    if isinstance(cluster, redis.Sentinel | redis.Cluster):
        redis.until(dead.is_in_sync)  # it comes back believing that it is still the primary
        time.sleep(4)  # and Sentinels trust it only after their next looks


def lagging_failover(rig, random):
    """The replica has heard nothing for two seconds when its primary dies."""
    (cluster,) = rig.servers
    key = ["{taskhub:default}"] if isinstance(cluster, redis.Cluster) else []
    primary = cluster.primary(*key)
    [replica] = cluster.replicas(primary)
    replica.freeze()
    primary.call("CLIENT", "KILL", "TYPE", "replica")
    time.sleep(2)
    steps = fail_over(rig, random, *key)
    next(steps)
    replica.thaw()
    yield None
    yield from steps


def _any_server(rig, random):
    server = random.choice(rig.servers)
    if isinstance(server, postgres.PgBouncer):
        return random.choice([server, server.server])
    return server


def _signalled(client, processes, number):
    send_signal(processes, number)
    yield client
    send_signal(processes, signal.SIGCONT)


def repertoire(rig: Rig) -> dict:
    """The faults that this backend can have, by name."""
    if rig.backend in CLUSTERS:
        return {"failover": fail_over, "failover with lag": lagging_failover}
    faults = {
        "kill coordinator": partial(end_worker, signal.SIGKILL),
        "terminate coordinator": partial(end_worker, signal.SIGTERM),
        "freeze coordinator": freeze_coordinator,
        "freeze worker": freeze_worker,
        "kill runner": partial(signal_runner, signal.SIGKILL),
        "terminate runner": partial(signal_runner, signal.SIGTERM),
        "freeze runner": partial(signal_runner, signal.SIGSTOP),
        "kill producer": partial(end_producer, signal.SIGKILL),
        "terminate producer": partial(end_producer, signal.SIGTERM),
        "freeze producer": freeze_producer,
    }
    if rig.backend == "sqlite":
        return faults | {"full disk": fill_disk}
    for how in ("cut", "stall", "half_close", "lose_replies"):
        faults[f"proxy: {how}"] = partial(disturb, how)
    faults["kill server"] = partial(end_server, "kill")
    faults["restart server"] = partial(end_server, "stop")
    faults["freeze server"] = freeze_server
    if rig.backend in ("postgres", "pgbouncer", *BEHIND):
        faults["terminate sessions"] = end_sessions
    if rig.backend not in ("mongo", "postgres", "pgbouncer"):  # which have no limit of their own
        faults["full memory"] = fill_memory
    if rig.backend not in ("amqp", "postgres-amqp"):  # RabbitMQ's clients go by their own clocks
        faults["skewed clock"] = skew_clock
    return faults


def deal(names: list[str], count: int, random: Random) -> list[str]:
    """Every fault once, and then any. Those that take long to heal come up less often."""
    slow = ("kill server", "restart server", "full memory", "skewed clock")
    more = random.choices(names, [0.2 if name in slow else 1 for name in names], k=count)
    return (random.sample(names, len(names)) + more)[:count]
