"""The `taskhub` command."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from taskhub.errors import TaskhubError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def taskhub() -> None:
    """A job queue with one meaning on SQLite, Redis, MongoDB and RabbitMQ."""


@app.command()
def worker(
    target: Annotated[str, typer.Argument(metavar="APP:HUB")],
    queues: Annotated[str | None, typer.Option("--queues", "-q")] = None,
    processes: int | None = None,
    threads: int | None = None,
    grace: float | None = None,
    burst: bool = False,
) -> None:
    """Run jobs."""
    from taskhub.worker.coordinator import Coordinator
    from taskhub.worker.loading import load_app
    from taskhub.worker.pool import Pool
    from taskhub.worker.wire import Source

    loaded = load_app(target)
    options = {"queues": queues, "processes": processes, "threads": threads, "grace": grace}
    Coordinator(loaded, Pool.of(loaded, options), Source(target)).run(burst)


def main() -> None:
    try:
        app(prog_name="taskhub")
    except TaskhubError as error:
        sys.exit(f"taskhub: {error}")
