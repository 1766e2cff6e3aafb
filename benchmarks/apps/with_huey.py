"""Huey: acks on Redis; on SQLite, fsync and a 5 ms poll."""

from huey import RedisHuey, SqliteHuey, chord
from probe import count, settings, work

if settings.url.startswith("sqlite"):
    path = settings.url.removeprefix("sqlite:///")
    huey = SqliteHuey(
        settings.name, filename=path, fsync=True, results=settings.results, timeout=60
    )
else:
    huey = RedisHuey(settings.name, url=settings.url, acks=True, results=settings.results)


@huey.task()
def echo(argument):
    count()
    return argument


@huey.task(retries=1, context=True)
def flaky(argument, task=None):
    if task.retries:
        raise RuntimeError
    count()


enqueue = job = huey.task(name="job")(work)
command = ["-m", "huey.bin.huey_consumer", "with_huey.huey", "-q", "-n", "-d", 0.005, "-m", 0.005]
command += ["-w", settings.concurrency or 1]

if settings.middleware:
    huey.pre_execute()(lambda task: None)
    huey.post_execute()(lambda task, value, error: None)


def ask(argument):
    result = echo(argument)
    return lambda: result.get(blocking=True, timeout=300, max_delay=0.001)


def priorities_mode(total):
    for n in range(total):
        job(n, priority=n % 21 - 10)


def retries_mode(total):
    for n in range(total):
        flaky(n)


def chains_mode(total):
    for n in range(total // 4):
        huey.enqueue(echo.s(n).then(echo).then(echo).then(echo))


def group_mode(total):
    huey.enqueue(chord([echo.s(n) for n in range(total - 1)], job))
