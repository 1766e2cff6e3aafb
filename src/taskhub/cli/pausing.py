"""`taskhub pause` and `resume`."""

from __future__ import annotations

from collections.abc import Sequence

import click

from taskhub import Hub
from taskhub.cli.common import address, with_hub
from taskhub.cli.output import answer, note


@click.command()
@click.argument("queues", nargs=-1, required=True)
@with_hub(create=True)
def pause(hub: Hub, queues: Sequence[str], as_json: bool) -> None:
    """Stop workers from starting these queues' jobs."""
    known = hub.stats()
    for name in queues:
        hub.queue(name).pause()
        if name not in known:
            note(f"The queue {name!r} has no jobs at {address(hub)} now.")
    answer(as_json, {"paused": queues}, f"Paused {', '.join(queues)}.")


@click.command()
@click.argument("queues", nargs=-1, required=True)
@with_hub()
def resume(hub: Hub, queues: Sequence[str], as_json: bool) -> None:
    """Let workers start these queues' jobs again."""
    paused = hub.paused()
    for name in queues:
        hub.queue(name).resume()
        if name not in paused:
            note(f"The queue {name!r} was not paused.")
    answer(as_json, {"resumed": queues}, f"Resumed {', '.join(queues)}.")
