"""`taskhub jobs`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click
from rich.text import Text

from taskhub import Hub, JobInfo, State
from taskhub.cli import screen
from taskhub.cli.common import filters, with_hub
from taskhub.cli.finding import as_data
from taskhub.cli.output import emit, note, say


@click.command()
@click.option(
    "-s", "--state", type=click.Choice([s.value for s in State]), help="Only jobs in this state."
)
@filters
@click.option("-n", "--limit", type=click.IntRange(1), default=20, help="Jobs on the page: 20.")
@click.option("--offset", type=click.IntRange(0), default=0, help="Jobs to pass over first.")
@click.option("--ids", is_flag=True, help="Write only the ids, for xargs.")
@with_hub()
def jobs(
    hub: Hub, state: str | None, limit: int, offset: int, ids: bool, as_json: bool, **wanted: Any
) -> None:
    """List jobs: running and failed ones first, finished ones last."""
    found = hub.jobs(state, offset=offset, limit=limit + 1, **wanted)
    page = found[:limit]
    if as_json:
        emit([info.id if ids else as_data(info) for info in page])
    elif ids:
        say("".join(f"{info.id}\n" for info in page), end="")
    elif page:
        screen.draw(job_table(page))
    else:
        note(f"No {state or 'such'} jobs." if state or any(wanted.values()) else "No jobs.")
    if len(found) > limit:
        note(f"There are more: add --offset {offset + limit}.")
    if state is None and not hub.has_store():
        note("This backend can list only failed jobs; with --store, it lists the others too.")


def job_table(infos: Sequence[JobInfo]) -> Text:
    return screen.table(["id", "state", "task", "queue", "when"], [_row(info) for info in infos])


def _row(info: JobInfo) -> list[screen.Cell]:
    began = info.started_at if info.state is State.RUNNING else info.enqueued_at
    row: list[screen.Cell] = [
        info.id,
        screen.text(info.state, screen.COLOURS[info.state]),
        info.task or ("(message)" if info.members is None else "(group)"),
        info.queue or "-",
        screen.text(screen.ago(info.due_at or info.ended_at or began), "dim"),
    ]
    if info.last_error and info.state is not State.SUCCEEDED:
        row.append(screen.line(info.last_error, "red" if info.state is State.FAILED else "dim"))
    return row
