"""Dramatiq: a deep prefetch, few threads, and publisher confirms on RabbitMQ."""

import os

import dramatiq
from probe import QUEUES, count, settings, work

os.environ["dramatiq_queue_prefetch"] = "1000"  # noqa: SIM112
if settings.url.startswith("amqp"):
    from dramatiq.brokers.rabbitmq import RabbitmqBroker

    broker, threads = RabbitmqBroker(url=settings.url, confirm_delivery=True), 1
else:
    from dramatiq.brokers.redis import RedisBroker

    broker, threads = RedisBroker(url=settings.url), 2
dramatiq.set_broker(broker)

if settings.middleware:
    broker.add_middleware(type("Passing", (dramatiq.Middleware,), {})())
failed = set()


@dramatiq.actor(queue_name=settings.name)
def echo(argument):
    count()
    return argument


@dramatiq.actor(queue_name=settings.name, min_backoff=1, max_backoff=1)
def flaky(argument):
    if argument not in failed:
        failed.add(argument)
        raise dramatiq.Retry
    count()


jobs = [dramatiq.actor(work, actor_name=queue, queue_name=queue) for queue in QUEUES]
enqueue = jobs[0].send
command = ["-m", "dramatiq", "with_dramatiq", "-p", settings.processes]
command += ["-t", settings.concurrency or threads]


def queues_mode(total):
    for n in range(total):
        jobs[n % len(jobs)].send(n)


def retries_mode(total):
    for n in range(total):
        flaky.send(n)


def chains_mode(total):
    for n in range(total // 4):
        (echo.message(n) | echo.message() | echo.message() | echo.message()).run()
