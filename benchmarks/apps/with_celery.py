"""Celery: late acks, a deep prefetch, the solo pool, confirms, and a 10 ms poll on MongoDB."""

from celery import Celery
from probe import settings, work

app = Celery(broker=settings.url)
app.conf.update(
    task_default_queue=settings.name,
    task_acks_late=True,
    task_ignore_result=True,
    worker_prefetch_multiplier=5
    if settings.concurrency
    else 500
    if "amqp" in settings.url
    else 100,
    worker_enable_remote_control=False,
    broker_pool_limit=50,
    broker_transport_options={"confirm_publish": True, "polling_interval": 0.01},
)

enqueue = app.task(name="job")(work).delay
command = ["-m", "celery", "-A", "with_celery", "worker", "-l", "ERROR"]
command += ["-P", "threads" if settings.concurrency else "solo", "-c", settings.concurrency or 1]
command += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
