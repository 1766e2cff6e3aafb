"""`taskhub stats`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import click
from msgspec.structs import asdict
from rich.text import Text

from taskhub import Counts, Hub, State
from taskhub.cli import screen
from taskhub.cli.common import with_hub
from taskhub.cli.output import emit

Reading = dict[str, dict[str, Any]]

_STATES = [State(name) for name in Counts.__struct_fields__]


@click.command()
@click.option("-w", "--watch", is_flag=True, help="Keep counting until interrupted.")
@click.option("--until-idle", is_flag=True, help="Watch until no job is waiting or running.")
@click.option(
    "--interval", type=click.FloatRange(0.05, 3600), default=1.0, help="Seconds between counts."
)
@with_hub()
def stats(hub: Hub, watch: bool, until_idle: bool, interval: float, as_json: bool) -> None:
    """Count each queue's jobs."""
    watch |= until_idle
    readings = _watch(hub, interval, until_idle) if watch else [_read(hub)]
    if as_json:
        for reading in readings:
            emit(reading)
    elif watch and screen.console.is_terminal:
        from rich.live import Live

        with Live(console=screen.console, auto_refresh=False) as live:
            for reading in readings:
                footer = screen.text(f"{time.strftime('%X')}  {hub.location}", "dim")
                live.update(Text("\n\n").join([_table(hub, reading), footer]), refresh=True)
    else:
        for reading in readings:
            screen.draw(_table(hub, reading))


def _read(hub: Hub) -> Reading:
    paused = hub.paused()
    return {
        queue: asdict(counts) | {"total": counts.total, "paused": queue in paused}
        for queue, counts in hub.stats().items()
    }


def _watch(hub: Hub, interval: float, until_idle: bool) -> Iterator[Reading]:
    was_idle = False
    while True:
        yield (reading := _read(hub))
        idle = until_idle and all(row["total"] == row["failed"] for row in reading.values())
        # Twice, since a broker that counts its states one by one can miss a job on the move.
        if idle and was_idle:
            return
        was_idle = idle
        time.sleep(interval)


def _table(hub: Hub, reading: Reading) -> Text:
    if not reading:
        return screen.text(f"No job is waiting, running or failed in namespace {hub.namespace}.")
    rows = [
        [
            screen.line(queue) + screen.text(" (paused)" * row["paused"], "bold yellow"),
            *(_number(row[state], screen.COLOURS[state]) for state in _STATES),
            _number(row["total"], "bold"),
        ]
        for queue, row in reading.items()
    ]
    return screen.table(["queue", *_STATES, "total"], rows, right=range(1, 6))


def _number(number: int, style: str) -> Text:
    return screen.text(f"{number:,}", style if number else "dim")
