"""`taskhub logs`."""

from __future__ import annotations

import time

import click

from taskhub import Hub
from taskhub.backend import ENDED
from taskhub.cli.common import with_hub
from taskhub.cli.finding import find
from taskhub.cli.output import emit, say

_POLL = 0.25


@click.command()
@click.argument("id")
@click.option("-f", "--follow", is_flag=True, help="Keep writing until the job has ended.")
@with_hub()
def logs(hub: Hub, id: str, follow: bool, as_json: bool) -> None:
    """Write what a job has printed and logged."""
    seen = ""
    while True:
        [info] = find(hub, [id])
        news, seen = unseen(seen, info.log), info.log
        last = not follow or info.state in ENDED
        if not as_json:
            say(news, end="")
        elif news or last:
            emit({"id": id, "state": info.state, "log": news})
        if last:
            return
        time.sleep(_POLL)


def unseen(seen: str, log: str) -> str:
    """A long log loses its start as it grows, so find where the old one's end is in the new."""
    start = 0
    while not log.startswith(seen[start:]):
        start = seen.find(log[:32], start + 1)
        if start < 0:
            return log
    return log[len(seen) - start :]
