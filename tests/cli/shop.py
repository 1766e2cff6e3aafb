"""The app that the command line's tests operate."""

import os
import time
from datetime import date
from pathlib import Path

from taskhub import Hub, current_job

hub = Hub(attempts=1)
print("importing the shop")


@hub.task
def divide(a: int, b: int) -> float:
    print("dividing", a, "by", b)
    return a / b


@hub.task(queue="reports")
def weekday(day: date) -> str:
    return f"{day:%A}"


@hub.task
def shout(text: str) -> None:
    print(text)
    raise ValueError(text)


@hub.task
def hold(until: str) -> None:
    print("waiting")
    current_job().progress(0.5, "halfway")
    while not Path(until).exists():
        time.sleep(0.01)
    print("released")


@hub.task
def environment(*names: str) -> list[str | None]:
    return [os.environ.get(name) for name in names]


@hub.task
def slowly(value: str) -> str:
    time.sleep(1)
    return value


def announce(job):
    print("before", job.task)
    yield


def report(event):
    with open("events", "a") as file:
        print(event.outcome, file=file)
