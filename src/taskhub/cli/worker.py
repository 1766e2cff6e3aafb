"""`taskhub worker`."""

from __future__ import annotations

import logging
import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from taskhub import Hub, Invalid
from taskhub.cli import config, health, settings
from taskhub.cli.common import common, open_hub
from taskhub.cli.exits import needing
from taskhub.cli.output import note
from taskhub.engine.app import App
from taskhub.worker.coordinator import Coordinator
from taskhub.worker.fleet import Fleet
from taskhub.worker.loading import load, load_app
from taskhub.worker.logs import LogStyle
from taskhub.worker.pool import Pool
from taskhub.worker.wire import Source

_FLAGS = config.POOL | config.PROCESS
_RELOAD_GRACE = 10
"""Seconds that running jobs have to end. Jobs cut short by a kill return when their leases do."""


@click.command()
@click.argument("target", metavar="[APP:HUB]", required=False)
@click.option(
    "-C", "--config", "path", type=click.Path(path_type=Path), help="A YAML or TOML file."
)
@click.option("--burst", is_flag=True, help="Exit when there is nothing left to do.")
@click.option("--reload", is_flag=True, help="Restart when the code changes, for development.")
@settings.flags(_FLAGS)
@common
def worker(target: str | None, path: Path | None, burst: bool, reload: bool, **raw: Any) -> None:
    """Run jobs.

    APP:HUB is a module or a .py file, and the name of the hub in it. Flags beat the config file,
    which beats the app.
    """
    file = config.read(path) if path else {}
    raw["app"] = target or raw["app"]
    raw["json_logs"] = raw["as_json"] or raw["json_logs"]
    flags = settings.given(_FLAGS, raw) | {n: raw[n] for n in config.HUB if raw[n] is not None}
    chosen = file | flags
    if "app" not in chosen:
        raise click.UsageError("name the app, as in app:hub, here or as `app` in a config file")
    if reload:
        _run_reloading(chosen["app"], path)
        return

    # This process imports the app too, and the app may need them for that.
    os.environ.update(file.get("env", {}) | flags.get("env", {}))
    places = {key: f"{path}: {key}" for key in file.keys() - flags.keys()}
    with settings.blaming(places.get("app")):
        app = load_app(chosen["app"])
    with _hub(chosen, places) as hub:
        source = Source(chosen["app"], chosen.get("middleware", []))
        logs = LogStyle(chosen.get("log_level", "INFO"), chosen.get("json_logs", False))
        pools = [_pool(app, options, path) for options in config.pool_options(file, flags)]
        _run(hub, [Coordinator(app, pool, source, logs) for pool in pools], chosen, logs, burst)


def _hub(chosen: dict[str, Any], places: dict[str, str]) -> Hub:
    with settings.blaming(places.get("namespace")):
        hub = open_hub(*map(chosen.get, config.HUB))
    for key, add in (("middleware", hub.middleware), ("reporters", hub.on_event)):
        with settings.blaming(places.get(key)):
            for name in chosen.get(key, []):
                if not callable(function := load(name)):
                    raise Invalid(f"{name} must name a function, as in 'module:function'")
                add(function)
    return hub


def _pool(app: App, options: dict[str, Any], path: Path | None) -> Pool:
    with settings.blaming(path):
        if "retry_on" in options:
            with settings.blaming("retry_on"):
                names = [n if ":" in n else f"builtins:{n}" for n in options["retry_on"]]
                options["retry_on"] = tuple(map(load, names))
        return Pool.of(app, options)


def _run(
    hub: Hub, pools: list[Coordinator], chosen: dict[str, Any], logs: LogStyle, burst: bool
) -> None:
    with ExitStack() as stack:
        if burst and sys.stderr.isatty() and not logs.json:
            from taskhub.cli.burst import showing_progress

            stack.enter_context(showing_progress(hub, pools))
        logs.apply()
        if "log_level" in chosen:  # even if the app has set up logging itself
            logging.getLogger().setLevel(logs.level)
        if "metrics_port" in chosen:
            with needing("prometheus"):
                from taskhub.integrations.prometheus import serve

            serve(hub, chosen["metrics_port"], chosen.get("metrics_host", "127.0.0.1"))
        stack.enter_context(health.beating(hub, pools))
        (Fleet(pools) if len(pools) > 1 else pools[0]).run(burst)


def _run_reloading(app: str, path: Path | None) -> None:
    """Run the same command in a child, which is restarted when a file changes."""
    import watchfiles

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
