"""The options that commands share, and the hub that they point at."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import closing, redirect_stdout
from functools import wraps
from typing import Any

import click

from taskhub import ConfigError, Hub, Store
from taskhub.backend import redact
from taskhub.plugins import open_backend
from taskhub.worker.loading import load_hub

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]


def options(decorators: Sequence[Decorator]) -> Decorator:
    def decorate(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _option(*flags: str, metavar: str, help: str) -> Decorator:
    return click.option(*flags, metavar=metavar, help=help, callback=_not_empty)


def _not_empty(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    """A shell variable that is not set must not choose the default backend, or every job."""
    if value == "":
        raise click.BadParameter("it cannot be empty")
    return value


common = options(
    [
        _option("--app", metavar="APP:HUB", help="Take the next three from this app's hub."),
        _option("--url", metavar="URL", help="The backend.  [default: $TASKHUB_URL]"),
        click.option("--store", metavar="URL", help="A queue-only backend's store."),
        _option("--namespace", metavar="NAME", help="The app's namespace on the backend."),
        click.option("--json", "as_json", is_flag=True, help="Write JSON."),
    ]
)
filters = options(
    [
        _option("-q", "--queue", metavar="NAME", help="Only jobs of this queue."),
        _option("--task", metavar="NAME", help="Only jobs of this task."),
        _option("--error", metavar="TEXT", help="Only jobs with this in their last error."),
    ]
)


def open_hub(app: str | None, url: str | None, store: str | None, namespace: str | None) -> Hub:
    """The app's hub, or else the environment's, with whatever is given here overriding it."""
    hub = load_hub(app) if app else Hub(namespace=namespace)
    own = hub._app
    own.bind(url or own.url, own.store if store is None else store, namespace or own.namespace)
    return hub


def with_hub(create: bool = False) -> Decorator:
    """Add the common options, and call the command with their hub. It returns its exit code.

    Without `create`, a database that is missing is an error: the operator is probably in the
    wrong directory, and must not be told that there are no jobs.
    """

    def decorate(command: Function) -> Function:
        @wraps(command)
        def run(
            app: str | None, url: str | None, store: str | None, namespace: str | None, **rest: Any
        ) -> Any:
            with redirect_stdout(sys.stderr):  # what an app prints on import is not the answer
                hub = open_hub(app, url, store, namespace)
            with hub:
                if not create:
                    _need_existing(hub)
                return command(hub, **rest)

        return common(run)

    return decorate


def address(hub: Hub) -> str:
    """The backend's URL, the same from any directory. Finding it out connects to nothing."""
    with closing(open_backend(hub._app.url, hub.namespace)) as backend:
        return redact(backend.address())


def _need_existing(hub: Hub) -> None:
    for url in filter(None, (hub._app.url, hub._app.store)):
        with closing(open_backend(url, hub.namespace)) as backend:
            if hasattr(backend, "exists") and not backend.exists():
                raise ConfigError(
                    f"there is no database at {backend.address()}: "
                    "give --url or --app, or set TASKHUB_URL"
                )
            if isinstance(backend, Store):
                return
