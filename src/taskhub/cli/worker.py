"""`taskhub worker`."""

from __future__ import annotations

import logging
import os
import shlex
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import click

from taskhub import Hub, Invalid
from taskhub.cli import config, flags, heartbeat
from taskhub.cli.config import Settings
from taskhub.cli.exits import needing
from taskhub.cli.hubs import address, rebind
from taskhub.cli.output import note
from taskhub.worker import host
from taskhub.worker.coordinator.main import Coordinator
from taskhub.worker.coordinator.pools import PoolGroup
from taskhub.worker.loading import load, load_hub
from taskhub.worker.logs.style import LogStyle
from taskhub.worker.messages import Source

_RELOAD_GRACE = 10
"""Seconds that running jobs have to end. Jobs cut short by a kill return when their leases do."""


@click.command()
@click.argument("target", metavar="[APP:HUB]", required=False)
@click.option(
    "-C", "--config", "path", type=click.Path(path_type=Path), help="A YAML or TOML file."
)
@click.option("--burst", is_flag=True, help="Exit when there is nothing left to do.")
@click.option("--reload", is_flag=True, help="Restart when the code changes, for development.")
@flags.declare(config.FLAGS)
@flags.common
def worker(target: str | None, path: Path | None, burst: bool, reload: bool, **typed: Any) -> None:
    """Run jobs.

    APP:HUB is a module or a .py file, and the name of the hub in it. Flags beat the config file,
    which beats the app.
    """
    top, sections = config.read(path)
    typed["app"] = target or typed["app"]
    typed["json_logs"] = typed["as_json"] or typed["json_logs"]
    given = config.of_flags(typed)
    chosen = top | given
    if not (app := chosen.get("app")):
        raise click.UsageError("name the app, as in app:hub, here or as `app` in a config file")
    if reload:
        # A signal ends it quietly if it is waiting, but not if it is looking at a change.
        with suppress(KeyboardInterrupt):
            _run_reloading(app, path)
        return

    os.environ.update(chosen.get("env"))  # this process imports the app too, which may need them
    logs = LogStyle(chosen.get("log_level"), chosen.get("json_logs", False))
    with logs.console().installed():  # for what the app logs as it is imported
        hub = _hub(chosen)
    with hub:
        source = Source(app, chosen.get("middleware", []))
        pools = [(top | own | given).pool(hub._app, name) for name, own in sections.items()]
        _run(hub, [Coordinator(hub._app, p, source, logs) for p in pools], chosen, logs, burst)


def _hub(chosen: Settings) -> Hub:
    with chosen.blaming("app"):
        hub: Hub = load_hub(chosen.get("app"))
    with chosen.blaming("namespace"):
        rebind(hub, chosen.get("url"), chosen.get("store"), chosen.get("namespace"))
    with chosen.blaming("url"):
        address(hub)  # refuses a malformed URL now, while its place is known
    for key, add in (("middleware", hub.middleware), ("reporters", hub.on_event)):
        with chosen.blaming(key):
            for name in chosen.get(key, []):
                if not callable(function := load(name)):
                    raise Invalid(f"{name} must name a function, as in 'module:function'")
                add(function)
    return hub


def _run(hub: Hub, pools: list[Coordinator], chosen: Settings, logs: LogStyle, burst: bool) -> None:
    host.check()  # before any thread is started
    with ExitStack() as stack:
        stack.enter_context(logs.applied())
        if burst and sys.stderr.isatty() and not logs.json:
            from taskhub.cli.burst import showing_progress

            stack.enter_context(showing_progress(hub, pools))
        if port := chosen.get("metrics_port"):
            with needing("prometheus"):
                from taskhub.integrations.prometheus import serve

            serve(hub, port, chosen.get("metrics_host", "127.0.0.1"))
        stack.enter_context(heartbeat.beating(hub, pools))
        (PoolGroup(pools) if len(pools) > 1 else pools[0]).run(burst)


def _run_reloading(app: str, path: Path | None) -> None:
    """Run the same command in a child, which is restarted when a file changes."""
    import watchfiles

    # It warns of Ctrl-C and of SIGTERM, which are the usual ways to stop.
    logging.getLogger("watchfiles.main").addFilter(
        lambda record: "KeyboardInterrupt" not in record.getMessage()
    )
    files = [Path(app.partition(":")[0]).resolve(), *([path.resolve()] if path else [])]
    is_code = watchfiles.PythonFilter()
    command = [sys.executable, "-m", "taskhub", *(a for a in sys.argv[1:] if a != "--reload")]
    watchfiles.run_process(
        *{Path.cwd(), *(file.parent for file in files)},
        target=shlex.join(command),
        target_type="command",
        watch_filter=lambda change, name: is_code(change, name) or Path(name) in files,
        callback=lambda changes: note(f"Reloading: {min(name for _, name in changes)} changed."),
        sigint_timeout=_RELOAD_GRACE,
    )
