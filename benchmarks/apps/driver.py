"""A client of one queue, in that queue's own environment: `driver.py APP MODE COUNT`.

An app has `enqueue` or `aenqueue`, perhaps `bulk` or `abulk`, and the `command` of its worker.
If it keeps results, its `ask` enqueues a job and returns a function that waits for the result.
"""

import asyncio
import importlib
import json
import os
import secrets
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import orders
from probe import settings

app = importlib.import_module(sys.argv[1])
mode, total = sys.argv[2], int(sys.argv[3])
# Random text, since a server may compress what it stores.
BODY = secrets.token_urlsafe(settings.body)[: settings.body] if settings.body else 1
if settings.work == "order":
    BODY = orders.to_json(orders.ORDER)
run = asyncio.Runner().run


def single(total):
    if settings.is_async or not hasattr(app, "enqueue"):
        run(_asingle(total))
    else:
        for _ in range(total):
            app.enqueue(BODY)


async def _asingle(total):
    for _ in range(total):
        await app.aenqueue(BODY)


def bulk(total):
    chunk = max(min(1000, 10**7 // (settings.body or 1)), 1)
    for start in range(0, total, chunk):
        bodies = [BODY] * min(chunk, total - start)
        if settings.work == "order":
            bodies = [orders.to_json(orders.ORDER) for _ in bodies]
        if hasattr(app, "bulk"):
            app.bulk(bodies)
        elif hasattr(app, "abulk"):
            run(app.abulk(bodies))
        else:
            single(len(bodies))


def threads(total):
    with ThreadPoolExecutor(50) as pool:
        list(pool.map(single, [max(total // 50, 1)] * 50))


def coroutines(total):
    async def together():
        await asyncio.gather(*(_asingle(max(total // 1000, 1)) for _ in range(1000)))

    run(together())


def trickle(total):
    async def stamped():
        await app.aenqueue(time.time())

    for n in range(total):
        time.sleep(0.02 + n % 7 / 1000)  # uneven, so as not to fall in step with any polling
        app.enqueue(time.time()) if hasattr(app, "enqueue") else run(stamped())


def round_trip(total):
    times = []
    for n in range(total):
        began = time.perf_counter()
        app.ask(n)()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def results(total):
    answers = [app.ask(n) for n in range(total + 1)]
    answers.pop()()
    began = time.perf_counter()
    assert [answer() for answer in answers] == list(range(total))
    return total / (time.perf_counter() - began)


if mode == "worker":
    os.execv(sys.executable, [sys.executable, *map(str, app.command)])
action = getattr(app, f"{mode}_mode", None) or globals()[mode]
if mode in ("single", "threads", "coroutines") or (mode == "bulk" and settings.warm):
    action(1000 if mode == "coroutines" else 1)  # connections are made before the clock starts
began = time.perf_counter()
own_figure = action(total)
print(json.dumps(own_figure or total / (time.perf_counter() - began)), flush=True)
os._exit(0)
