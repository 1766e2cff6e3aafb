"""What a worker can be told, by flag or by file."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from taskhub.cli import settings as s
from taskhub.cli.settings import Setting
from taskhub.engine.app import App
from taskhub.worker.pool import Pool

_LEVELS = click.Choice(["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"], case_sensitive=False)
_PORTS = click.IntRange(1, 65535)

POOL = {
    "queues": Setting(s.names, "A,B", "The queues to serve: all of the app's.", ("-q", "--queue")),
    "strict": Setting(s.boolean, "", "Serve the queues in their order, not in turn."),
    "processes": Setting(s.whole, "N", "Runner processes: one for each CPU."),
    "threads": Setting(s.whole, "N", "Sync jobs at once in each runner: 1."),
    "coroutines": Setting(s.whole, "N", "Async jobs at once in each runner: 100."),
    "prefetch": Setting(s.whole, "N", "The most jobs that wait in a runner."),
    "grace": Setting(s.duration, "TIME", "How long running jobs have at shutdown: 25 s."),
    "kill_after": Setting(s.duration, "TIME", "From interrupting a job to killing it: 2 s."),
    "max_jobs": Setting(s.whole, "N", "Replace a runner after this many jobs."),
    "max_memory": Setting(s.whole, "MB", "Replace a runner that has grown past this."),
    "env": Setting(s.pairs, "NAME=VALUE", "An environment variable."),
    "name": Setting(s.text, "NAME", "Added to the worker's name in listings."),
    "timeout": Setting(s.limit, "TIME", "Default limit on each attempt, or none."),
    "attempts": Setting(s.whole, "N", "Default tries in all."),
    "backoff": Setting(s.backoff, "KIND:TIME", "Default backoff: fixed:30 or exponential:2."),
    "retry_on": Setting(s.names, "A,B", "Default errors to retry: OSError,app:Busy."),
    "keep": Setting(s.duration, "TIME", "Default life of a succeeded job's record."),
}
PROCESS = {
    "middleware": Setting(s.names, "MODULE:NAME", "Middleware to add after the app's own."),
    "reporters": Setting(s.names, "MODULE:NAME", "An event hook to add.", ("--reporter",)),
    "log_level": Setting(lambda value: _LEVELS(s.text(value)), "LEVEL", "debug, info, warning..."),
    "json_logs": Setting(s.boolean, "", "Log a JSON object on each line, as --json does."),
    "metrics_port": Setting(lambda value: _PORTS(s.text(value)), "N", "Serve Prometheus metrics."),
    "metrics_host": Setting(s.text, "HOST", "The address to serve them on: 127.0.0.1."),
}

HUB = ("app", "url", "store", "namespace")

_TOP = {name: setting.parse for name, setting in (POOL | PROCESS).items()}
_TOP |= dict.fromkeys(HUB, s.text)
_IN_POOL = {name: setting.parse for name, setting in POOL.items() if name != "name"}


def read(path: Path) -> dict[str, Any]:
    """A file's settings, parsed and checked. Those of each named pool are under `pools`."""
    from taskhub.cli import documents

    with s.blaming(path):
        top = s.mapping(documents.read(path), [*_TOP, "pools"])
        with s.blaming("pools"):
            sections = s.mapping(top.get("pools", {}))
        pools = {}
        for name, section in sections.items():
            with s.blaming(f"pools.{name}"):
                _check("name", name)
                pools[name] = _parse(s.mapping(section or {}, _IN_POOL), _IN_POOL)
        return _parse(top, _TOP) | {"pools": pools}


def pool_options(file: Mapping[str, Any], flags: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For each pool: flags beat its own settings, which beat those at the top of the file."""
    pools = []
    for name, own in (file.get("pools") or {"": {}}).items():
        options = {key: value for key, value in {**file, **own, **flags}.items() if key in POOL}
        options["env"] = file.get("env", {}) | own.get("env", {}) | flags.get("env", {})
        options["name"] = ".".join(filter(None, (options.get("name"), name))) or None
        pools.append(options)
    return pools


def _parse(section: dict[str, Any], parsers: Mapping[str, Any]) -> dict[str, Any]:
    parsed = {}
    for key in filter(parsers.__contains__, section):
        with s.blaming(key):
            parsed[key] = parsers[key](section[key])
            if key in POOL.keys() - {"retry_on"}:  # whose classes are imported after the app
                _check(key, parsed[key])
    return parsed


def _check(key: str, value: object) -> None:
    Pool.of(App("", {}, None), {key: value})
