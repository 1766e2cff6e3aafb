"""The `taskhub` command. Each subcommand's module is imported only when it is asked for."""

from __future__ import annotations

import importlib
import sys

import click

from taskhub.cli.exits import explain

_MODULES = {
    "worker": "worker",
    "stats": "stats",
    "jobs": "jobs",
    "show": "show",
    "logs": "logs",
    "enqueue": "enqueue",
    "retry": "repair",
    "cancel": "repair",
    "purge": "repair",
    "pause": "pausing",
    "resume": "pausing",
    "schedules": "listings",
    "workers": "listings",
    "backends": "listings",
    "health": "health",
    "dashboard": "dashboard",
    "completion": "completion",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name in _MODULES:
            module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
            command: click.Command = getattr(module, name)
            return command
        if not ctx.resilient_parsing:  # which is on while the shell completes
            from taskhub.rules.options import suggestion

            ctx.fail(f"unknown command {name!r}{suggestion(name, _MODULES)}")
        return None


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="taskhub-core", message="taskhub %(version)s")
@click.pass_context
def taskhub(context: click.Context) -> None:
    """A job queue with one meaning on SQLite, Redis, MongoDB and RabbitMQ."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main() -> None:
    try:
        code = taskhub.main(prog_name="taskhub", standalone_mode=False)
    except Exception as error:
        code = explain(error)
    sys.exit(code)
