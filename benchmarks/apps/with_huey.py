"""Huey: acks on Redis; on SQLite, fsync and a 5 ms poll."""

from huey import RedisHuey, SqliteHuey
from probe import settings, work

if settings.url.startswith("sqlite"):
    path = settings.url.removeprefix("sqlite:///")
    huey = SqliteHuey(settings.name, filename=path, fsync=True, results=False, timeout=60)
else:
    huey = RedisHuey(settings.name, url=settings.url, acks=True, results=False)

enqueue = huey.task(name="job")(work)
command = ["-m", "huey.bin.huey_consumer", "with_huey.huey", "-q", "-n", "-d", 0.005, "-m", 0.005]
command += ["-w", settings.concurrency or 1]
