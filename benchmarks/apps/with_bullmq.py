"""BullMQ: eight jobs at once, removed when they complete."""

import asyncio
from functools import cache

from bullmq import Queue, Worker
from probe import awork, settings

command = [__file__]


@cache
def queue():
    return Queue(settings.name, {"connection": settings.url})


async def aenqueue(body):
    await queue().add("job", body, {"removeOnComplete": True})


async def abulk(bodies):
    await queue().addBulk(
        [{"name": "job", "data": b, "opts": {"removeOnComplete": True}} for b in bodies]
    )


async def serve():
    async def process(job, token):
        await awork(job.data)

    options = {"connection": settings.url, "concurrency": settings.concurrency or 8}
    Worker(settings.name, process, options)
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(serve())
