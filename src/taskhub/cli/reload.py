"""`taskhub worker --reload`: the same command in a child, restarted when a file changes."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path

import watchfiles

from taskhub.cli.output import note

_PATIENCE = 10
"""Seconds that running jobs have to end. Jobs cut short by a kill return when their leases do."""


def run_reloading(app: str, config: Path | None) -> None:
    files = [Path(app.partition(":")[0]).resolve(), *([config.resolve()] if config else [])]
    is_code = watchfiles.PythonFilter()
    command = [sys.executable, "-m", "taskhub", *(a for a in sys.argv[1:] if a != "--reload")]
    watchfiles.run_process(
        *{Path.cwd(), *(file.parent for file in files)},
        target=shlex.join(command),
        target_type="command",
        watch_filter=lambda change, path: is_code(change, path) or Path(path) in files,
        callback=lambda changes: note(f"Reloading: {min(path for _, path in changes)} changed."),
        sigint_timeout=_PATIENCE,
    )
