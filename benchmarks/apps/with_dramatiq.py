"""Dramatiq: a deep prefetch, few threads, and publisher confirms on RabbitMQ."""

import os

import dramatiq
from probe import settings, work

os.environ["dramatiq_queue_prefetch"] = "1000"  # noqa: SIM112
if settings.url.startswith("amqp"):
    from dramatiq.brokers.rabbitmq import RabbitmqBroker

    broker, threads = RabbitmqBroker(url=settings.url, confirm_delivery=True), 1
else:
    from dramatiq.brokers.redis import RedisBroker

    broker, threads = RedisBroker(url=settings.url), 2
dramatiq.set_broker(broker)

enqueue = dramatiq.actor(work, actor_name="job", queue_name=settings.name).send
command = ["-m", "dramatiq", "with_dramatiq", "-p", settings.processes]
command += ["-t", settings.concurrency or threads]
