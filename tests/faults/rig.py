"""A backend's servers, with real workers and producers that reach them through proxies."""

from __future__ import annotations

import os
import signal
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from faults import transactions
from faults.history import CLIENT, FOLDER, History
from servers import HOST, Server, mongo, postgres, rabbitmq, redis
from servers.process import send_signal
from taskhub import Hub
from taskhub.testing.contract.proxy import Proxy

BEHIND = {"postgres-redis": lambda: redis.Redis(aof=True), "postgres-amqp": rabbitmq.RabbitMQ}
"""The brokers that have an outbox in PostgreSQL in front of them."""
# By name: the broker and, if there is another, the store. A confirmed write survives their crash.
SINGLE = {
    "sqlite": list,
    "redis": lambda: [redis.Redis(aof=True)],
    "mongo": lambda: [mongo.Mongo(ttlMonitorSleepSecs=5)],
    "postgres": lambda: [postgres.Postgres()],
    "pgbouncer": lambda: [postgres.PgBouncer()],
    "amqp": lambda: [rabbitmq.RabbitMQ()],
    "amqp+store": lambda: [rabbitmq.RabbitMQ(), redis.Redis(aof=True)],
    **{name: lambda kind=kind: [kind(), postgres.Postgres()] for name, kind in BEHIND.items()},
}
CLUSTERS = {
    "sentinel": lambda: [redis.Sentinel(aof=True)],
    "redis-cluster": lambda: [redis.Cluster(aof=True)],
    "replica-set": lambda: [mongo.ReplicaSet()],
    "standby": lambda: [postgres.Replicated()],
    "quorum": lambda: [rabbitmq.Cluster()],
}
SLOW = ("mongo", "replica-set")
"""Emulated on Arm, where they need longer leases, larger batches and a lighter load."""
WORKER = ["taskhub", "worker", "faults.load:hub", "--processes=2", "--grace=2"]


class Client(Server):
    """A worker or a producer."""

    url = ""

    def __init__(self, name: str, arguments: list[str], env: dict[str, str]) -> None:
        super().__init__()
        self.name, self.arguments, self.env = name, arguments, env | {CLIENT: name}
        self.proxies: list[Proxy] = []
        self.ever: set[psutil.Process] = set()
        """Every process that it has been seen to have."""

    def command(self):
        return [sys.executable, "-m", *self.arguments]

    def environment(self):
        return self.env

    def ready(self):
        return True

    def family(self) -> list[psutil.Process]:
        """Its main process and, for a worker, then the fork server and the runners."""
        with suppress(psutil.NoSuchProcess):
            self.ever.update(family := self._family())
            return family
        return []

    def end(self, number: int) -> int:
        """Signal the main process alone, which must take the others with it. Returns its code."""
        self.family()
        self.process.send_signal(number)
        code = self.process.wait(60)
        self._end([])
        return code

    def close(self) -> None:
        super().close()
        send_signal(self.ever, signal.SIGKILL)


class Rig(ExitStack):
    def __init__(self, backend: str, query: str = "", scheme: str = "sqlite", **env: str) -> None:
        """`query` is added to the broker's URL, and `scheme` is the clients' kind of SQLite."""
        super().__init__()
        self.backend, self._query, self._scheme, self._env = backend, query, scheme, env
        self.lease, self._threads = (10.0, 25) if backend in SLOW else (3.0, 2)
        self._env["FAULTS_LEASE"] = str(self.lease)
        self.workers: list[Client] = []
        self.producers: list[Client] = []

    def __enter__(self) -> Rig:
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="faults-")))
            self.history = stack.enter_context(closing(History(self.folder)))
            self.servers = [stack.enter_context(s) for s in (SINGLE | CLUSTERS)[self.backend]()]
            urls = [s.url for s in self.servers] or [f"sqlite:///{self.folder}/jobs.db"]
            self.database = self.servers[-1] if self.backend in ("postgres", *BEHIND) else None
            """The application's, in whose transactions producers enqueue half of their jobs."""
            if self.database:
                self.database.call(f"SET ROLE {postgres.USER}; {transactions.TABLE}")
            outbox = urls.pop() if self.backend in BEHIND else ""
            self._urls = url, store, _ = urls[0] + self._query, "".join(urls[1:]), outbox
            self.hub = stack.enter_context(Hub(url, store=store, outbox=outbox))
            self.push(stack.pop_all())
        return self

    def add_worker(self) -> None:
        name = f"worker-{len(self.workers)}"
        self.workers.append(self.start(name, [*WORKER, f"--threads={self._threads}"]))

    def add_producer(self, seed: int, rate: float) -> None:
        name = f"producer-{len(self.producers)}"
        self.producers.append(self.start(name, ["faults.load", f"{seed} {name}", str(rate)]))

    def start(self, name: str, arguments: list[str]) -> Client:
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = self._env | {FOLDER: str(self.folder), "PYTHONPATH": os.pathsep.join(paths)}
        client, (url, store, outbox) = Client(name, arguments, env), self._urls
        # A cluster tells its clients where its nodes are, so they would go around a proxy.
        for server in self.servers if self.backend in SINGLE else ():
            client.proxies.append(proxy := self.enter_context(closing(Proxy(server.port))))
            direct, proxied = f"{HOST}:{server.port}/", f"{HOST}:{proxy.port}/"
            url, store, outbox = (each.replace(direct, proxied) for each in (url, store, outbox))
        url = url.replace("sqlite", self._scheme, 1)
        client.env |= {"TASKHUB_URL": url, "TASKHUB_STORE": store, "TASKHUB_OUTBOX": outbox}
        if self.database:
            client.env[transactions.DATABASE] = outbox or url.partition("?")[0]
        return self.enter_context(client)
