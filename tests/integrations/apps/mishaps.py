"""A task for each way in which an attempt can go."""

import asyncio
import os
import time

from taskhub import Fixed, Hub, Retry, current_job

hub = Hub(attempts=1, backoff=Fixed(0))


@hub.task
def succeed(*_):
    return 1


@hub.task
def fail(word="bad"):
    raise ValueError(word)


@hub.task
async def afail():
    await asyncio.sleep(0)
    raise KeyError("bad")


@hub.task(attempts=2)
def retry():
    if current_job().attempt == 1:
        raise Retry


@hub.task
def crash():
    if not current_job().delivery["redelivered"]:
        os._exit(3)


@hub.task
def hang():
    current_job().progress(0.5)
    time.sleep(600)


@hub.task
async def ahang():
    current_job().progress(0.5)
    await asyncio.sleep(600)
