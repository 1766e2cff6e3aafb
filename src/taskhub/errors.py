"""Every error that taskhub raises, and the stored account of one."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import Self

from msgspec import Struct


class Failure(Struct, frozen=True, omit_defaults=True, tag="failure"):
    """Why an attempt or a job did not succeed."""

    error: str
    """The exception's class name, or one of taskhub's own, such as Timeout or Crash."""
    message: str
    traceback: str = ""
    job_id: str = ""
    task: str = ""
    kind: str = ""
    """The exception's class with its module, if the task raised one."""

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.error, self.message)))


class TaskhubError(Exception):
    """The root of taskhub's errors."""


class ConfigError(TaskhubError, ValueError):
    """A URL, plugin, app, credential or server setting is wrong. Trying again will not help."""


class Invalid(TaskhubError, ValueError, TypeError):
    """An option, argument or value was refused. Nothing was stored."""


class Unsupported(TaskhubError):
    """The backend cannot do this on its own."""

    @classmethod
    def without_store(cls, what: str) -> Unsupported:
        """The error for something that needs a store, with the remedy."""
        return cls(
            f"{what} needs state by key, which this backend lacks: "
            "give the hub a store, as in Hub(url, store='redis://...'), or set TASKHUB_STORE"
        )


class Unavailable(TaskhubError, ConnectionError):
    """The server cannot be reached, or cannot serve now. A write may or may not have landed."""


class FormatError(TaskhubError):
    """The stored data was written by a newer taskhub."""


class JobNotFound(TaskhubError, LookupError):
    """No job has this id, or its record is no longer kept."""


class JobFailed(TaskhubError):
    """The job failed for good; `failure` says how."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure

    def with_origin(self) -> Self:
        """Add a note of the job that failed and of its traceback, and return this error."""
        failure = self.failure
        self.add_note(f"in job {failure.job_id}, {failure.task}\n{failure.traceback}".rstrip())
        return self


class JobCancelled(TaskhubError):
    """The job was cancelled, or expired before it started."""


class WaitTimeout(TaskhubError, TimeoutError):
    """The wait ended before the job did, or before the signal came. The job itself goes on."""


class LeaseLost(TaskhubError):
    """The lease has expired or was settled, so the message is no longer this holder's."""


class Retry(TaskhubError):
    """Raise in a task to spend this attempt and try again, after `delay` or the usual backoff."""

    def __init__(
        self, reason: str = "the task asked for a retry", *, delay: float | timedelta | None = None
    ) -> None:
        super().__init__(reason)
        self.delay = delay


class Abort(TaskhubError):
    """Raise in a task to fail the job at once, whatever attempts are left."""


class InvalidStep(Invalid, Abort):
    """A durable step was misused, or its value cannot be stored or read. No retry would help."""


class Suspended(BaseException):
    """Raised inside a task that has to sleep or wait. It will run again, from the top.

    It is not an `Exception`, so `except Exception` lets it pass.
    """


class Snooze(Suspended):
    """Raise in a task to run it again after a delay, or at an instant. It spends no attempt."""

    def __init__(self, delay: float | timedelta | datetime) -> None:
        super().__init__(delay)
        self.delay = delay


class Interrupted(BaseException):
    """Raised inside a sync task at a timeout, cancel or shutdown, so that `finally` runs.

    Like `KeyboardInterrupt`, it is not an `Exception`, so `except Exception` lets it pass.
    """
