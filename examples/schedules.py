"""Schedules by period and by cron, for people coming from reduler."""

import threading
from datetime import UTC, datetime

from taskhub import Event, Hub

hub = Hub()


@hub.task(name="multiply")
def multiply(a: int, b: int) -> None:
    print(f"{a} x {b} = {a * b}")


@hub.task(cron="@hourly")  # it stops when this decorator leaves the code
def sweep() -> None: ...


if __name__ == "__main__":
    now = datetime.now(UTC)
    hub.scheduler.add(multiply.call(3, 4), start=now, every=0.5, repeats=2)
    hub.scheduler.add(hub.call("multiply", args=[5, 6]), start=now)  # by name, and once
    hub.scheduler.add(multiply.call(0, 0), cron="30 2 * * *", tz="Europe/Berlin", id="nightly")
    print("stored:", len(hub.scheduler.list()))
    hub.scheduler.remove("nightly")

    worker, runs = hub.worker(), threading.Semaphore(2)

    @hub.on_event
    def stop_after_three(event: Event) -> None:
        if event.task == "multiply" and not runs.acquire(blocking=False):
            worker.stop()

    worker.run()  # every worker fires schedules, and each tick is fired once
    print("left:", *(schedule.id for schedule in hub.scheduler.list()))
