"""Letting only the job at the front of a line start, wherever and whyever jobs are claimed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from taskhub.core.app import App
from taskhub.core.claimed import ClaimedJob
from taskhub.core.rules import lifecycle
from taskhub.features.lines import joining, repair
from taskhub.features.lines.line import PREFIX, Line, Lines
from taskhub.features.lines.places import PLACE, Place, hold_back
from taskhub.storage.plan import Plan, write

_MOST_WRITTEN = 5000

_Placed = list[tuple[ClaimedJob, Place]]


class Lead(NamedTuple):
    """What is remembered of a job at the front of an ordered line, until it is settled."""

    line: str
    value: bytes | None
    """The line as it was stored, if that is known."""


def lead_of(job: ClaimedJob) -> Lead | None:
    """The ordered line that a claimed job leads."""
    lead: Lead | None = job.recall("line")
    return lead


class Fronts:
    """Checks claimed jobs against their lines."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._written: dict[tuple[str, int, str], bytes] = {}
        """Lines as this process left them when it woke their fronts, which spares a read.

        They go by name, and the number and id of the job at the front.
        """

    def check(self, jobs: list[ClaimedJob], plan: Plan) -> None:
        """Block those that are not at the front. One that is not in its line joins it first."""
        if not plan.tries:
            placed = [(job, p) for job in jobs if job.may_start and (p := PLACE.get(job.record))]
            plan.notes["joiners"] = self._check_members(placed)
        if joiners := plan.notes["joiners"]:
            places = joining.join(self._app, [(job.record, place) for job, place in joiners], plan)
            if plan.changes:  # the features that follow must not act on a try that may lose
                plan.decide_again = True
                return
            # The pages are written before any job is blocked. After an outage here the jobs are
            # settled as they are, and nothing would wake a blocked one that no page lists.
            write(self._app.connection, additions=plan.additions)
            plan.additions = []
            for job, _ in joiners:
                self._place(job, place := places[job.record.id], not place.waits)
            plan.notes["joiners"] = []

    def note_written(self, lines: Mapping[str, Line], plan: Plan) -> None:
        """Keep these lines as a plan has left them, having woken their fronts."""
        if len(self._written) > _MOST_WRITTEN:  # other workers have claimed their fronts
            self._written.clear()
        for name, line in lines.items():
            if (key := PREFIX + name) in plan.cleaned and (value := plan.cleanups[key][1].new):
                self._written[name, line.first, line.jobs[0].id] = value

    def _check_members(self, placed: _Placed) -> _Placed:
        """Returns those that are not in their lines."""
        joiners, unknown = [], []
        for job, place in placed:
            if not place.number:
                joiners.append((job, place))
            elif place.fair:
                self._place(job, place, True)
            # A job that was once at the front, and has the same number, is there still.
            elif value := self._written.pop((place.line, place.number, job.record.id), None):
                self._place(job, place, True, value)
            else:
                unknown.append((job, place))
        lines = Lines.read(self._app.connection, {place.line for _, place in unknown})
        # One that has just been woken may be second still, behind a job that has ended.
        seconds = {p.line for job, p in unknown if _position(lines, job, p) == 1}
        if seconds:
            repair.repair(self._app, seconds)
            lines = Lines(lines.values | Lines.read(self._app.connection, seconds).values)
        for job, place in unknown:
            if (position := _position(lines, job, place)) is None:
                joiners.append((job, place))
            else:
                self._place(job, place, position == 0, lines.values[place.line])
        return joiners

    def _place(
        self, job: ClaimedJob, place: Place, is_first: bool, value: bytes | None = None
    ) -> None:
        if not is_first:
            job.may_start = False
            hold_back(job.record, place)
            return
        if place.waits and job.record.blocked:
            lifecycle.unblock(job.record, self._app.connection.clock.estimate())
        PLACE.set(job.record, replace(place, waits=False))
        if not place.fair:
            job.remember("line", Lead(place.line, value))


def _position(lines: Lines, job: ClaimedJob, place: Place) -> int | None:
    line = lines.by_name.get(place.line)
    return line.position(job.record.id, place.number) if line else None
