"""`taskhub migrate`."""

from __future__ import annotations

from contextlib import closing

import click

from taskhub import Hub, Unsupported
from taskhub.cli.hubs import address, with_hub
from taskhub.cli.output import answer
from taskhub.plugins import open_backend


@click.command()
@click.option("--sql", is_flag=True, help="Write the SQL instead, and connect to nothing.")
@with_hub(create=True)
def migrate(hub: Hub, sql: bool, as_json: bool) -> None:
    """Make the tables of the backend and of the outbox, if they are not there.

    Any first use makes them too. This is for an application whose own role may not.
    """
    outbox = hub._outboxes.own()
    if sql:
        parts = _statements(hub), outbox.migration() if outbox else ""
        if not (statements := "\n".join(filter(None, parts))):
            raise Unsupported(f"{address(hub)} has no SQL to run by hand: --sql is for PostgreSQL")
        answer(as_json, {"sql": statements}, statements)
    else:
        hub.has_store()  # which connects
        if outbox and outbox.migration():
            outbox.prepare()
        url = address(hub)
        answer(as_json, {"url": url}, f"{url} is ready")


def _statements(hub: Hub) -> str:
    for url in filter(None, (hub._app.url, hub._app.store)):
        with closing(open_backend(url, hub.namespace)) as backend:
            if hasattr(backend, "schema_sql"):
                return str(backend.schema_sql())
    return ""
