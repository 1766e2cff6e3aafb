"""Celery: late acks, a deep prefetch, the solo pool, confirms, and a 10 ms poll on MongoDB."""

from celery import Celery, signals
from probe import QUEUES, count, settings, work

app = Celery(broker=settings.url, backend=settings.url if settings.results else None)
app.conf.update(
    task_default_queue=settings.name,
    task_acks_late=True,
    task_ignore_result=not settings.results,
    worker_prefetch_multiplier=5
    if settings.concurrency
    else 500
    if "amqp" in settings.url
    else 100,
    worker_enable_remote_control=False,
    broker_pool_limit=50,
    broker_transport_options={"confirm_publish": True, "polling_interval": 0.01},
)


@app.task
def echo(argument):
    count()
    return argument


@app.task(bind=True)
def flaky(self, argument):
    if not self.request.retries:
        raise self.retry(countdown=0)
    count()


if settings.middleware:
    signals.task_prerun.connect(lambda **_: None, weak=False)

job = app.task(name="job")(work)
enqueue = job.delay
command = ["-m", "celery", "-A", "with_celery", "worker", "-l", "ERROR", "-Q", ",".join(QUEUES)]
command += ["-P", "threads" if settings.concurrency else "solo", "-c", settings.concurrency or 1]
command += ["--without-gossip", "--without-mingle", "--without-heartbeat"]


def ask(argument):
    result = echo.delay(argument)
    return lambda: result.get(timeout=300, interval=0.001)


def queues_mode(total):
    for n in range(total):
        job.apply_async([n], queue=QUEUES[n % len(QUEUES)])


def retries_mode(total):
    for n in range(total):
        flaky.delay(n)


def chains_mode(total):
    for n in range(total // 4):
        (echo.s(n) | echo.s() | echo.s() | echo.s()).delay()
