"""The queues and servers that are compared."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))  # for its private servers


@dataclass
class System:
    name: str
    requirements: tuple[str, ...] = ()
    forks: bool = True
    """Whether its worker command can start several processes. If not, it is run several times."""

    @cached_property
    def python(self) -> str:
        """Each peer has an environment of its own, since they pin different drivers."""
        if not self.requirements:
            return sys.executable
        folder, uv = ROOT / ".nox/peers" / self.name, [sys.executable, "-m", "uv", "-q"]
        subprocess.run([*uv, "venv", "--allow-existing", "-p", sys.executable, folder], check=True)
        install = [*uv, "pip", "install", "--compile-bytecode", "-p", folder, *self.requirements]
        subprocess.run(install, check=True)
        return str(folder / "bin/python")

    @cached_property
    def title(self) -> str:
        code = f"import importlib.metadata as m; print(m.version('{self.name}'))"
        version = self.requirements and subprocess.check_output(
            [self.python, "-c", code], text=True
        )
        return f"{self.name} {version or ''}".strip()


TASKHUB = System("taskhub")
TASKIQ = System("taskiq", ("taskiq", "taskiq-redis", "uvloop", "hiredis"))
DRAMATIQ = System("dramatiq", ("dramatiq[redis,rabbitmq]", "hiredis"))
HUEY = System("huey", ("huey", "redis[hiredis]"), forks=False)
BULLMQ = System("bullmq", ("bullmq", "hiredis"), forks=False)
CELERY = System("celery", ("celery[redis,mongodb]", "hiredis"), forks=False)


@dataclass
class Server:
    name: str
    peers: list[System]
    """The first is the one that stands beside taskhub in the wider trials."""
    pace: int
    """About the jobs that a peer drains in a second, which sets the size of the trials."""
    stored: int
    """The jobs that an operator looks through."""
    schedules: int

    @contextmanager
    def running(self):
        """Yields a function that gives a URL with no jobs behind it."""
        if self.name == "SQLite":
            with tempfile.TemporaryDirectory() as folder:
                yield lambda name: f"sqlite:///{folder}/{name}.db"
        elif self.name == "Redis":
            import redis

            from servers.redis import Redis

            with Redis() as server, redis.from_url(server.url) as client:
                yield lambda name: client.flushall() and server.url
        elif self.name == "RabbitMQ":
            from servers.rabbitmq import RabbitMQ

            with RabbitMQ() as server:
                yield lambda name: server.url
        else:
            from servers.mongo import Mongo

            with Mongo() as server:
                yield lambda name: f"mongodb://127.0.0.1:{server.port}/{name}"


SERVERS = [
    Server("Redis", [DRAMATIQ, TASKIQ, HUEY, BULLMQ, CELERY], 6000, 1_000_000, 100_000),
    Server("SQLite", [HUEY], 6000, 1_000_000, 100_000),
    Server("RabbitMQ", [DRAMATIQ, CELERY], 3000, 100_000, 200),
    Server("MongoDB", [CELERY], 200, 10_000, 500),
]
