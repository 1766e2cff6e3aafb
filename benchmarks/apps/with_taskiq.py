"""Taskiq: Redis streams, uvloop, 200 tasks at once and a deep prefetch."""

from probe import awork, settings
from taskiq_redis import RedisStreamBroker

broker = RedisStreamBroker(settings.url, queue_name=settings.name, consumer_id="0")

aenqueue = broker.task(task_name="job")(awork).kiq
command = ["-m", "taskiq", "worker", "with_taskiq:broker", "--workers", settings.processes]
command += ["--max-async-tasks", settings.concurrency or 200, "--max-prefetch", 1000]
command += ["--log-level", "ERROR"]
