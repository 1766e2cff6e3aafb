"""`taskhub health`."""

from __future__ import annotations

import sys
import time
from contextlib import redirect_stdout
from typing import Any

import click

from taskhub.cli import pulse
from taskhub.cli.common import address, common, open_hub
from taskhub.cli.exits import Exit
from taskhub.cli.output import answer, count, span


@click.command()
@click.option("--pid", type=int, help="Only the worker with this process id.")
@click.option(
    "--stuck-after",
    type=click.FloatRange(1),
    default=15.0,
    help="Seconds of silence that make a worker stuck: 15.",
)
@click.option("--need-backend", is_flag=True, help="Also fail while the worker has no backend.")
@common
def health(
    pid: int | None, stuck_after: float, need_backend: bool, as_json: bool, **where: Any
) -> Exit:
    """Check this machine's workers, for a probe.

    It fails if no worker is running, or one is stuck or has no runner ready. It connects to
    nothing. In an outage it passes and says so, since a restart would not bring the backend back.

    --pid, --app, --url and --namespace choose among several workers.
    """
    wanted = {"pid": pid} | _place(where)
    reports = [
        _judge(beat, stuck_after, need_backend)
        for beat in pulse.beats()
        if all(value in (None, getattr(beat, name)) for name, value in wanted.items())
    ]
    healthy = bool(reports) and all(report["healthy"] for report in reports)
    lines = [_line(report) for report in reports] or ["unhealthy: no worker is running here"]
    answer(as_json, {"healthy": healthy, "workers": reports}, "\n".join(lines))
    return Exit.OK if healthy else Exit.NO


def _place(where: dict[str, Any]) -> dict[str, str | None]:
    if where["app"] is None and where["url"] is None:
        return {"namespace": where["namespace"]}
    with redirect_stdout(sys.stderr), open_hub(**where) as hub:
        namespace = hub.namespace if where["app"] else where["namespace"]
        return {"url": address(hub), "namespace": namespace}


def _judge(beat: pulse.Beat, stuck_after: float, need_backend: bool) -> dict[str, Any]:
    now = time.monotonic()
    outage = None if beat.down_since is None else now - beat.down_since
    if not beat.tended:
        healthy, status = False, "is still starting"
    elif now - beat.tended > stuck_after:
        healthy, status = False, f"has been stuck for {span(now - beat.tended)}"
    elif not beat.runners:
        healthy, status = False, "has no runner ready"
    elif outage is not None:
        healthy, status = not need_backend, f"has been without its backend for {span(outage)}"
    else:
        healthy, status = True, f"has {count(beat.runners, 'runner')} ready"
    facts = {"pid": beat.pid, "pool": beat.pool, "runners": beat.runners, "outage": outage}
    return {"healthy": healthy, "status": status, **facts}


def _line(report: dict[str, Any]) -> str:
    pool = f" ({report['pool']})" if report["pool"] else ""
    verdict = "healthy" if report["healthy"] else "unhealthy"
    return f"{verdict}: worker {report['pid']}{pool} {report['status']}"
