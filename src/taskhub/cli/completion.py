"""`taskhub completion`."""

from __future__ import annotations

import click
from click.shell_completion import shell_complete


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> int:
    """Write a shell's completion script.

    For example, in ~/.bashrc: eval "$(taskhub completion bash)"
    """
    root = context.find_root().command
    return shell_complete(root, {}, "taskhub", "_TASKHUB_COMPLETE", f"{shell}_source")
