"""`taskhub dashboard`."""

from __future__ import annotations

import os

import click

from taskhub import Hub
from taskhub.cli.exits import needing
from taskhub.cli.hubs import with_hub
from taskhub.cli.output import emit


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8787, show_default=True)
@click.option("--read-only", is_flag=True, help="Allow no action that changes anything.")
@click.option(
    "--allow-host",
    "hosts",
    multiple=True,
    metavar="NAME",
    help="A name to answer to, such as a proxy's. May be repeated.",
)
@with_hub()
def dashboard(
    hub: Hub, host: str, port: int, read_only: bool, hosts: tuple[str, ...], as_json: bool
) -> None:
    """Serve the web dashboard.

    Any host but loopback needs a password in $TASKHUB_DASHBOARD_PASSWORD.
    """
    password = os.environ.get("TASKHUB_DASHBOARD_PASSWORD") or None
    with needing("dashboard"):
        from taskhub.dashboard import serve

    on_ready = (lambda url: emit({"url": url})) if as_json else None
    serve(hub, host, port, read_only=read_only, password=password, hosts=hosts, on_ready=on_ready)
