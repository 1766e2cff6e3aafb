"""Time the pages with a million jobs: `PYTHONPATH=tests python tests/dashboard/timing.py redis`."""

import re
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack

from starlette.testclient import TestClient

from servers.redis import Redis
from taskhub import Failure, Hub, State
from taskhub.backend import BATCH
from taskhub.dashboard import Dashboard

QUEUES = ["emails", "images", "reports", "webhooks"]
BATCHES = {State.FAILED: 75, State.SUCCEEDED: 25, State.SCHEDULED: 25, State.QUEUED: 125}
"""Of each queue."""


def fill(hub):
    """Ends jobs through the backend, since running them would take far longer."""
    backend = hub._app.connection.backend
    for queue in QUEUES:
        for state, batches in BATCHES.items():
            delay = 86400 if state is State.SCHEDULED else 0
            calls = [hub.call(f"task{n % 5}", [n], queue=queue, delay=delay) for n in range(BATCH)]
            for _ in range(batches):
                hub.enqueue_many(calls)
                if state in (State.FAILED, State.SUCCEEDED):
                    holds = backend.claim(queue, BATCH, "filling", 600).holds
                    for n, hold in enumerate(holds):
                        end(hold.record, state, n)
                    backend.settle(holds)


def end(record, state, n):
    record.state, record.ended = state, time.time()
    record.due = record.ended + (86400 if state is State.SUCCEEDED else 0)
    if state is State.FAILED:
        record.error = Failure(f"Error{n % 3}", f"row {n} is wrong", "  a line of traceback\n" * 30)


def measure(client, pages):
    print(f"{'page':<48} median ms  slowest ms  our CPU ms")
    for page in pages:
        times, cpu = [], time.process_time()
        for _ in range(7):
            began = time.perf_counter()
            client.get(page).raise_for_status()
            times.append(1000 * (time.perf_counter() - began))
        cpu = 1000 * (time.process_time() - cpu) / len(times)
        print(f"{page:<48} {statistics.median(times):9.0f} {max(times):11.0f} {cpu:11.0f}")


def main(backend):
    with ExitStack() as stack:
        if backend == "redis":
            url = stack.enter_context(Redis()).url
        else:
            url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/jobs.db"
        hub = stack.enter_context(Hub(url))
        fill(hub)
        client = stack.enter_context(TestClient(Dashboard(hub, authorize=lambda request: True)))
        pages = ["/", "/failures", "/jobs?state=failed&task=task1&offset=300"]
        others = [f"/job?id={hub.jobs('failed')[0].id}", "/schedules", "/workers"]
        measure(client, pages + [f"/jobs?state={state}" for state in State] + others)

        token = re.search(r'name="csrf" value="(.+?)"', client.get("/failures").text)[1]
        began = time.perf_counter()
        client.post("/failures/retry", data={"csrf": token}, follow_redirects=False)
        print(f"\nRetry all answered in {1000 * (time.perf_counter() - began):.0f} ms. Meanwhile:")
        measure(client, pages)
        while "Retrying" in (page := client.get("/schedules").text):
            time.sleep(0.5)
        print(re.search(r"Retried [^.]+", page)[0], f"in {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    main(sys.argv[1])
