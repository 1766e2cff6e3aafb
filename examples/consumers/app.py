"""Consumers, middleware and reporters, for people coming from PikaQue.

In this folder: `python app.py` publishes, and `taskhub worker -C workers.yml --burst` consumes.
"""

import logging
import os
import time
from collections.abc import Iterator

from taskhub import Abort, Event, Hub, RunningJob, current_job

hub = Hub()
log = logging.getLogger("consumers")


@hub.queue("poke").consumer(codec="json")
def poke(message: dict[str, str]) -> None:
    """On AMQP, this also gets plain JSON that any other program sends to the queue `poke`."""
    job = current_job()
    if message["who"] == "nobody":
        raise Abort("straight to failed")
    if job.attempt == 1:
        raise ConnectionError("retried, after the pool's backoff")
    log.info("%s, %s, from %s", os.environ["GREETING"], message["who"], job.delivery["queue"])


@hub.queue("thumbnails").consumer(codec="raw")
def thumbnail(image: bytes) -> None:
    log.info("an image of %d bytes", len(image))


def timing(job: RunningJob) -> Iterator[None]:
    began = time.perf_counter()
    yield
    log.info("%s took %.1f ms", job.queue, 1000 * (time.perf_counter() - began))


def report(event: Event) -> None:
    if event.state == "failed":
        log.error("reported: %s", event.error)


if __name__ == "__main__":
    with Hub() as publisher:  # it needs to know nothing of the consumers
        publisher.queue("poke").put_many([{"who": "world"}, {"who": "nobody"}])
        publisher.queue("thumbnails", codec="raw").put(b"\x89PNG")
