"""How a command ends: its exit code, and one short message for whatever went wrong."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import click

from taskhub import errors
from taskhub.cli.output import note
from taskhub.worker.loading import brief


class Exit(IntEnum):
    """The exit codes of the `taskhub` command."""

    OK = 0
    NO = 1
    """The command was understood, and a job failed, a worker is unwell, or nothing was done."""
    BAD_INPUT = 2
    UNAVAILABLE = 3
    NOT_FOUND = 4
    UNSUPPORTED = 5
    UNEXPECTED = 70
    TIMEOUT = 124
    INTERRUPTED = 130


_CODES: dict[type[Exception], Exit] = {
    click.UsageError: Exit.BAD_INPUT,
    errors.ConfigError: Exit.BAD_INPUT,
    errors.FormatError: Exit.BAD_INPUT,
    errors.Invalid: Exit.BAD_INPUT,
    errors.Unavailable: Exit.UNAVAILABLE,
    errors.JobNotFound: Exit.NOT_FOUND,
    errors.Unsupported: Exit.UNSUPPORTED,
    errors.WaitTimeout: Exit.TIMEOUT,
    errors.TaskhubError: Exit.NO,
    click.ClickException: Exit.NO,
}


def explain(error: Exception) -> Exit:
    """Print the error, and return its exit code."""
    if isinstance(error, click.Abort):
        return Exit.INTERRUPTED
    if os.environ.get("TASKHUB_DEBUG", "").lower() not in ("", "0", "false", "no", "off"):
        raise error
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), Exit.UNEXPECTED)
    note(f"taskhub: {_message(error, code)}")
    return code


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turn an `ImportError` in the block into an error that names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise errors.ConfigError(
            f"this needs taskhub's extra {extra!r} (in a clone: pip install '.[{extra}]'): {error}"
        ) from None


def _message(error: Exception, code: Exit) -> str:
    if isinstance(error, click.UsageError) and error.ctx:
        return f"{error.format_message()} (see {error.ctx.command_path} --help)"
    if code is Exit.UNEXPECTED:
        return f"{brief(error)}; set TASKHUB_DEBUG=1 to see where"
    if code is Exit.UNSUPPORTED:
        advice = "add --store with the URL that the app uses as its store"
        return re.sub("give the hub a store.*", advice, str(error))
    return str(error)
