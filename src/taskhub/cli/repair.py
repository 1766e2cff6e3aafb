"""`taskhub retry`, `cancel`, `run-now`, `purge`, `pause` and `resume`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import click

from taskhub import Hub, Invalid, JobInfo, Queue, State
from taskhub.api.passwords import redacted
from taskhub.api.wording import count
from taskhub.cli import flags, screen
from taskhub.cli.exits import Exit
from taskhub.cli.hubs import address, find, with_hub
from taskhub.cli.output import answer, note
from taskhub.core.cancel import LIVE


@click.command()
@click.argument("ids", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every failed job.")
@flags.filters
@with_hub()
def retry(hub: Hub, ids: Sequence[str], everything: bool, as_json: bool, **wanted: Any) -> Exit:
    """Run failed jobs again: by id, by filter, or all."""
    if bool(ids) == (everything or any(wanted.values())):
        raise click.UsageError("give either ids, or --all or a filter such as --queue")
    if ids:
        done = _retry_these(hub, find(hub, ids))
    else:
        total = None if _is_selective(wanted) else hub.stats().overall(wanted["queue"]).failed
        done = _in_bulk("Retrying", total, partial(hub.retry, **wanted))
    answer(as_json, {"retried": done}, f"Retried {count(done, 'job')}.")
    return Exit.NO if done < len(set(ids)) else Exit.OK


@click.command()
@click.argument("ids", nargs=-1)
@click.option(
    "-s",
    "--state",
    type=click.Choice(["scheduled", "queued", "running"]),
    help="Only jobs in this state.",
)
@flags.filters
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@with_hub()
def cancel(
    hub: Hub, ids: Sequence[str], state: str | None, yes: bool, as_json: bool, **wanted: Any
) -> Exit:
    """Cancel jobs, stopping those that are running: by id, or by filter after asking."""
    if bool(ids) == bool(state or any(wanted.values())):
        raise click.UsageError("give either ids, or a filter such as --tag or --state")
    if ids:
        jobs = [hub.job(id) for id in dict.fromkeys(ids)]
        ended = [job for job in jobs if not job.cancel()]
        for job in ended:
            note(f"Job {job.id} has ended already.")
        done = len(jobs) - len(ended)
    else:
        hub._app.require("cancel")
        hub._relay()
        total = None if yes else sum(hub.count(s, **wanted) for s in ([state] if state else LIVE))
        if total and not _agrees(f"Cancel {_these(hub, total, state, wanted)}?"):
            raise click.ClickException("nothing was cancelled; --yes cancels without asking")
        act = partial(hub.cancel, state=state, **wanted)
        done = 0 if total == 0 else _in_bulk("Cancelling", total, act)
    answer(as_json, {"cancelled": done}, f"Cancelled {count(done, 'job')}.")
    return Exit.NO if done < len(set(ids)) else Exit.OK


@click.command("run-now")
@click.argument("ids", nargs=-1, required=True)
@with_hub()
def run_now(hub: Hub, ids: Sequence[str], as_json: bool) -> Exit:
    """End these jobs' delays, backoffs, snoozes or sleeps."""
    jobs = [hub.job(id) for id in dict.fromkeys(ids)]
    left = [job.info() for job in jobs if not job.run_now()]
    for info in left:
        how = f"waits for {info.waiting_for}" if info.waiting_for else f"is {info.state}"
        note(f"Job {info.id} is not waiting for a time: it {how}.")
    done = len(jobs) - len(left)
    answer(as_json, {"ready": done}, f"Made {count(done, 'job')} ready to run.")
    return Exit.NO if left else Exit.OK


@click.command()
@click.option(
    "-s",
    "--state",
    type=click.Choice(["failed", "queued", "scheduled", "succeeded", "cancelled"]),
    default="failed",
    show_default=True,
    help="The state whose jobs are deleted.",
)
@flags.filters
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@with_hub()
def purge(hub: Hub, state: str, yes: bool, as_json: bool, **wanted: Any) -> None:
    """Delete jobs that are not running, for good, after asking."""
    if state in LIVE:
        hub._relay()
    total = None if yes and _is_selective(wanted) else _total(hub, state, wanted)
    if total and not yes and not _agrees(f"Delete {_these(hub, total, state, wanted)}?"):
        raise click.ClickException("nothing was deleted; --yes deletes without asking")
    # With none counted nobody was asked, so a job that has come since must stay.
    done = _in_bulk("Purging", total, partial(hub.purge, state, **wanted)) if yes or total else 0
    answer(as_json, {"purged": done}, f"Deleted {count(done, f'{state} job')}.")


@click.command()
@click.argument("queues", nargs=-1, required=True)
@with_hub(create=True)
def pause(hub: Hub, queues: Sequence[str], as_json: bool) -> None:
    """Stop workers from starting these queues' jobs."""
    known = hub.stats()
    for queue in _named(hub, queues):
        queue.pause()
        if queue.name not in known:
            note(f"The queue {queue.name!r} has no jobs at {address(hub)} now.")
    answer(as_json, {"paused": queues}, f"Paused {', '.join(queues)}.")


@click.command()
@click.argument("queues", nargs=-1, required=True)
@with_hub()
def resume(hub: Hub, queues: Sequence[str], as_json: bool) -> None:
    """Let workers start these queues' jobs again."""
    paused = hub.paused()
    for queue in _named(hub, queues):
        queue.resume()
        if queue.name not in paused:
            note(f"The queue {queue.name!r} was not paused.")
    answer(as_json, {"resumed": queues}, f"Resumed {', '.join(queues)}.")


def _named(hub: Hub, names: Sequence[str]) -> list[Queue]:
    """The queues of these names. All are checked first, so a wrong one leaves nothing half done."""
    for name in names:
        if redacted(name) != name:  # pausing it would store the password, for all to see
            raise Invalid(f"{name} is a URL and not a queue: put --url before it")
    return [hub.queue(name) for name in names]


def _retry_these(hub: Hub, infos: list[JobInfo]) -> int:
    failed = [info.id for info in infos if info.state is State.FAILED]
    for info in infos:
        if info.state is not State.FAILED:
            note(f"Job {info.id} is {info.state}, and only a failed job can be retried.")
    done = hub.retry(ids=failed)
    if left := len(failed) - done:
        note(f"Left {count(left, 'job')}: just retried by someone else, or a unique job's double.")
    return done


def _is_selective(wanted: dict[str, str | None]) -> bool:
    """Whether counts overstate the jobs that match."""
    return any(value for name, value in wanted.items() if name != "queue")


def _total(hub: Hub, state: str, wanted: dict[str, Any]) -> int:
    if state == State.QUEUED and not _is_selective(wanted):  # which a bare broker cannot list
        return hub.stats().overall(wanted["queue"]).queued
    return hub.count(state, **wanted)


def _these(hub: Hub, total: int, state: str | None, wanted: dict[str, Any]) -> str:
    """The jobs that a question is about."""
    kind = " ".join(filter(None, ("matching" if _is_selective(wanted) else None, state, "job")))
    where = f"the queue {wanted['queue']!r}" if wanted["queue"] else "all queues"
    return f"{count(total, kind)} in {where} at {address(hub)}"


def _in_bulk(title: str, total: int | None, act: Callable[..., int]) -> int:
    with screen.progress_bar(title, total, sys.stderr) as bar:
        return act(on_progress=partial(bar.advance, bar.task_ids[0]))


def _agrees(question: str) -> bool:
    try:
        with redirect_stdout(sys.stderr):  # click before 8.4 writes a space there
            return click.confirm(question, err=True)
    except click.Abort:  # nobody is there to answer
        note("")
        return False
