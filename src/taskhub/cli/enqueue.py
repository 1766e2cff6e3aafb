"""`taskhub enqueue`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import IO, Any

import click
import msgspec

from taskhub import Call, Hub, Invalid, Job, JobCancelled, JobFailed, State
from taskhub.cli import settings as s
from taskhub.cli.common import with_hub
from taskhub.cli.exits import Exit
from taskhub.cli.output import emit, note, say
from taskhub.cli.settings import Setting
from taskhub.client.job import Deadline
from taskhub.client.wording import count
from taskhub.rules.options import suggestion

_OPTIONS = {
    "queue": Setting(s.text, "NAME", "The queue.", ("-q",)),
    "priority": Setting(s.whole, "N", "From -10 to 10; higher goes first."),
    "delay": Setting(s.duration, "TIME", "Not before this long from now."),
    "at": Setting(s.moment, "WHEN", "Not before this ISO 8601 time, with its zone."),
    "expires": Setting(s.duration, "TIME", "Not to be started later than this from now."),
    "timeout": Setting(s.limit, "TIME", "The limit on each attempt, or none."),
    "attempts": Setting(s.whole, "N", "Tries in all."),
    "keep": Setting(s.duration, "TIME", "How long the record stays after success."),
    "unique": Setting(s.boolean, "", "Enqueue nothing if the same call is still to end."),
    "headers": Setting(s.pairs, "NAME=VALUE", "A header.", ("--header",)),
}


@click.command()
@click.argument("task", required=False)
@click.argument("args", nargs=-1)
@click.option("-k", "--kwarg", "kwargs", multiple=True, metavar="NAME=VALUE", help="An argument.")
@click.option(
    "-f",
    "--from",
    "file",
    type=click.File(encoding="utf-8-sig", errors="surrogateescape"),
    help="A JSON Lines file with a call on each line, or - for stdin.",
)
@s.flags(_OPTIONS)
@click.option("--wait", is_flag=True, help="Write the result instead of the id.")
@click.option("--wait-timeout", metavar="TIME", help="Wait, but for no longer than this.")
@with_hub(create=True)
def enqueue(
    hub: Hub,
    task: str | None,
    args: Sequence[str],
    kwargs: tuple[str, ...],
    file: IO[str] | None,
    wait: bool,
    wait_timeout: str | None,
    as_json: bool,
    **flags: Any,
) -> Exit:
    """Enqueue a task by name, or many calls from a file.

    Each argument is JSON, or else text: taskhub enqueue shop.report 7 -k day=2027-01-02

    With --app, calls are checked against the task, and go to the task's own queue.
    """
    with s.blaming("--wait-timeout"):
        patience = s.limit(wait_timeout or "none")
    options = s.given(_OPTIONS, flags)
    if file and not (args or kwargs):
        jobs = hub.enqueue_many(_from_lines(hub, file, task, options))
        note(f"Enqueued {count(sum(not job.duplicate for job in jobs), 'job')}.")
    elif task and not file:
        jobs = [_from_words(hub, task, args, kwargs, options).enqueue()]
    else:
        raise click.UsageError("give either a task with its arguments, or --from FILE")

    rows: list[dict[str, Any]] = [{"id": job.id, "duplicate": job.duplicate} for job in jobs]
    if wait or wait_timeout:
        deadline = Deadline(patience)
        for job, row in zip(jobs, rows, strict=True):
            row |= _outcome(job, deadline.left())
    if as_json:
        emit(rows if file else rows[0])
    else:
        for row in rows:
            _tell(row)
    return Exit.NO if any("error" in row for row in rows) else Exit.OK


def _from_words(
    hub: Hub, task: str, args: Sequence[str], kwargs: tuple[str, ...], options: dict[str, Any]
) -> Call[Any]:
    with s.blaming("--kwarg"):
        named = {name: _value(word) for name, word in s.pairs(kwargs).items()}
    return _call(hub, task, [_value(word) for word in args], named, options)


def _from_lines(
    hub: Hub, file: IO[str], task: str | None, options: dict[str, Any]
) -> list[Call[Any]]:
    """`task` and `options` are for the lines that do not have their own."""
    calls = []
    for number, line in enumerate(file, 1):
        if line.strip():
            with s.blaming(f"nothing was enqueued: {file.name}, line {number}"):
                calls.append(_from_line(hub, line, task, options))
    return calls


def _from_line(hub: Hub, line: str, task: str | None, options: dict[str, Any]) -> Call[Any]:
    data = _json(line)
    if not isinstance(data, list | dict):
        raise Invalid('expected a list of arguments, or {"task": ..., "args": [...]}')
    keys = ["task", "args", "kwargs", *_OPTIONS]
    fields: dict[str, Any] = {"args": data} if isinstance(data, list) else s.mapping(data, keys)
    if not (task := fields.get("task", task)):
        raise Invalid('there is no "task" here, nor a task on the command line')
    own = {name: _option(name, value) for name, value in fields.items() if name in _OPTIONS}
    with s.blaming("task"):
        name = s.text(task)
    with s.blaming("kwargs"):
        kwargs = s.mapping(fields.get("kwargs", {}))
    return _call(hub, name, fields.get("args", []), kwargs, options | own)


def _option(name: str, value: object) -> object:
    """JSON has no notation for a time, so text is read as it would be after the flag."""
    with s.blaming(name):
        return _OPTIONS[name].parse(value) if isinstance(value, str) else value


def _call(
    hub: Hub, task: str, args: Sequence[Any], kwargs: dict[str, Any], options: dict[str, Any]
) -> Call[Any]:
    if (known := hub.task_names) and task not in known:
        raise Invalid(f"the app has no task {task!r}{suggestion(task, known)}")
    call = hub.call(task, args, kwargs, **options)
    call.check()  # refuses wrong arguments now, while their line is known
    return call


def _value(word: str) -> object:
    try:
        return _json(word)
    except Invalid as error:
        if word.startswith(("[", "{", '"')):  # surely meant as JSON
            raise Invalid(f"{word!r:.100}: {error}; to pass it as text, quote it as JSON") from None
        return word


def _json(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except UnicodeError:
        raise Invalid("this is not UTF-8 text") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise Invalid(str(error)) from None


def _outcome(job: Job[Any], timeout: float | None) -> dict[str, Any]:
    try:
        return {"state": State.SUCCEEDED, "result": job.result(timeout)}
    except JobFailed as error:
        return {"state": State.FAILED, "error": str(error)}
    except JobCancelled as error:
        return {"state": State.CANCELLED, "error": str(error)}


def _tell(row: dict[str, Any]) -> None:
    if row["duplicate"]:
        note(f"Job {row['id']} was there already.")
    if "error" in row:
        note(f"Job {row['id']} ended {row['state']}: {row['error']}")
    elif "result" in row:
        emit(row["result"])
    else:
        say(row["id"])
