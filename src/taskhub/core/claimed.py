"""A job in the core's hands, from its claim until it is settled."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from taskhub.backend import Hold, Record, State
from taskhub.backend.record import Value
from taskhub.core.definitions import Definition
from taskhub.core.events import Event, Outcome
from taskhub.core.rules import lifecycle
from taskhub.core.rules.policy import Policy
from taskhub.errors import Failure

_NO_POLICY = Policy()


class ClaimedJob(Struct, gc=False):
    """A leased record, with what is known of the job in this process only."""

    hold: Hold
    record: Record
    policy: Policy = _NO_POLICY
    definition: Definition | None = None
    """None for a job that is held for some other reason than to run it."""
    renewed: float = 0.0
    """When its lease last began, by this machine's monotonic clock."""

    uses: tuple[str, ...] = ()
    """The names of the features' fields and options that it has, or has had since its claim."""
    notes: dict[str, Any] | None = None
    """Where features keep things from one hook to the next."""
    may_start: bool = True
    start_soon: bool = False
    """Whether a feature's leave to start it holds for only a moment."""

    outcome: Outcome | None = None
    """None for a job that is settled without anything having happened to it."""
    task: str = ""
    attempt: int = 0
    duration: float = 0.0
    waited: float = 0.0
    needs_backoff: bool = False
    """Whether a user's function has yet to say when its next attempt is due."""
    under_way: bool = False
    """Whether it is suspended in the middle of its steps, which it has thus begun for good."""

    unsaved: bool = False
    """Whether it has log or progress that the backend lacks."""
    lost: Outcome | None = None
    """Set when its lease turns out to be gone."""
    excuses: int = 0
    """Lapses of its lease that workers have reported as outages. Read only for a suspect."""
    tried_alone: bool = False
    """Whether it was started as a suspect, so that a lapse of this lease would count against it."""
    unsure: bool = False
    """Whether a write for it has raised, and so may or may not have been made."""
    items: list[ClaimedJob] | None = None
    """If it stands for a batch, the jobs in it."""
    as_claimed: Record | None = None
    """If there are event hooks, a copy of its record, whose call an outcome may replace."""
    result: Value | None = None
    """What its task returned, if a feature may have taken that further."""

    @classmethod
    def of(cls, hold: Hold, renewed: float = 0.0) -> ClaimedJob:
        """A job that is held in order to change it, not to run it."""
        return cls(hold, hold.record, renewed=renewed, uses=tuple(hold.record.extra or ()))

    def mark(self, outcome: Outcome | None) -> None:
        """Note an outcome that spent no attempt."""
        self.outcome, self.task, self.attempt = outcome, self.record.task, self.record.attempts + 1

    def refuse(self, failure: Failure, now: float) -> None:
        """Fail the job for good, without starting it."""
        self.may_start = False
        self.mark(Outcome.FAILED)
        lifecycle.fail(self.record, failure, now)

    def remember(self, name: str, value: object) -> None:
        """Keep something in `notes`."""
        self.notes = {**self.notes, name: value} if self.notes else {name: value}

    def recall(self, name: str) -> Any:
        """What was remembered under this name, or None."""
        return self.notes and self.notes.get(name)

    def note(self, news: str | tuple[float, str] | None) -> None:
        """Take in the running job's log or progress or, for None, forget its earlier crashes."""
        if self.items:  # a batch's log is kept with its first item
            self.items[0].note(news)
        elif isinstance(news, str):
            lifecycle.write_log(self.record, news)
        elif news is None:
            self.record.strikes = self.record.crashes = 0
        else:
            self.record.progress = news
        self.unsaved = True

    def event(self, outcome: Outcome, now: float) -> Event:
        """What the event hooks are told of it."""
        record = self.record
        state = lifecycle.state_of(record, now) or record.state
        return Event(
            outcome,
            record.id,
            self.task or record.task,
            lifecycle.shown(self.hold.queue),
            self.attempt,
            State.CANCELLED if outcome is Outcome.CANCELLED else state,
            None if outcome is Outcome.SUCCEEDED else record.error,
            self.duration,
            max(self.waited, 0.0),
            record.headers or {},
        )
