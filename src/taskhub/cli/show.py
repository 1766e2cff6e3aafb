"""`taskhub show`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click
from rich.text import Text

from taskhub import Hub, Invalid, JobInfo, JobNotFound, State
from taskhub.cli import screen
from taskhub.cli.common import with_hub
from taskhub.cli.finding import as_data, find
from taskhub.cli.jobs import job_table
from taskhub.cli.output import count, emit, span, to_json

_MEMBERS = 20
_LOG_LINES = 10
_VALUE = 2000


@click.command()
@click.argument("id")
@with_hub()
def show(hub: Hub, id: str, as_json: bool) -> None:
    """Show a job's arguments, attempts, traceback and workflow."""
    [info] = find(hub, [id])
    members = hub.job(id).members(limit=_MEMBERS) if info.members else []
    outcome = _outcome(hub, info)
    if as_json:
        emit(as_data(info) | outcome | {"log": info.log, "member_jobs": [*map(as_data, members)]})
        return
    facts = [
        screen.text(f"{name:<10} ", "bold") + (fact if isinstance(fact, Text) else _fact(fact))
        for name, fact in _facts(info, outcome)
        if fact
    ]
    screen.draw(Text("\n").join(facts))
    if members:
        _section(f"Members ({len(members)} of {info.members:,})", job_table(members))
    if lines := info.log.rstrip("\n").split("\n") if info.log else []:
        more = f" (the last {_LOG_LINES} lines; taskhub logs has all)" * (len(lines) > _LOG_LINES)
        _section(f"Log{more}", screen.text("\n".join(lines[-_LOG_LINES:])))
    if info.traceback:
        trace = screen.text(info.traceback.rstrip())
        trace.highlight_regex(r"(?m)^  File .*", "dim")
        _section("Traceback", trace)


def _outcome(hub: Hub, info: JobInfo) -> dict[str, Any]:
    try:
        return {"result": hub.job(info.id).result(0)} if info.state is State.SUCCEEDED else {}
    except (Invalid, JobNotFound) as error:  # the rest is still worth seeing
        return {"result_error": str(error)}


def _facts(info: JobInfo, outcome: dict[str, Any]) -> Iterator[tuple[str, screen.Cell | None]]:
    args, kwargs = info.arguments()
    arguments = [*map(to_json, args), *(f"{name}={to_json(v)}" for name, v in kwargs.items())]
    crashes = f", and {count(info.crashes, 'crashed run')}" * bool(info.crashes)
    yield "id", info.id
    yield "state", screen.text(info.state, screen.COLOURS[info.state])
    yield "task", info.task
    yield "arguments" if info.task else "message", ", ".join(arguments)
    yield "headers", to_json(info.headers) if info.headers else None
    yield "queue", info.queue and f"{info.queue}, at priority {info.priority}"
    yield "attempts", f"{info.attempts}{crashes}"
    yield "progress", info.progress and f"{info.progress.fraction:.0%} {info.progress.message}"
    yield "worker", info.worker
    for name in ("enqueued", "due", "started", "ended"):
        if moment := getattr(info, f"{name}_at"):
            yield name, Text.assemble(screen.clock(moment), (f"  {screen.ago(moment)}", "dim"))
    if info.started_at and info.ended_at:
        yield "took", span((info.ended_at - info.started_at).total_seconds())
    yield "member of", info.group
    yield "to follow", ", ".join(info.steps)
    yield "result", to_json(outcome["result"]) if "result" in outcome else None
    yield "result", outcome.get("result_error")
    yield "last error", info.last_error and screen.line(info.last_error, "red", _VALUE)


def _fact(fact: str) -> Text:
    shown = screen.text(fact)
    shown.truncate(_VALUE, overflow="ellipsis")
    return shown


def _section(title: str, body: Text) -> None:
    screen.draw(Text.assemble("\n", (title, "bold underline"), "\n", body))
