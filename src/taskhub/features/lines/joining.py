"""Adding jobs to the ends of their lines."""

from __future__ import annotations

from functools import partial

from msgspec import Struct

from taskhub.backend import Change, Record, group_by
from taskhub.core.app import App
from taskhub.features.lines import delayed, repair
from taskhub.features.lines.line import PREFIX, Entry, Line, Lines, pages_of
from taskhub.features.lines.places import Place
from taskhub.storage.plan import Plan, carry_out, write

_TIME_TO_STORE = 0.001
"""Seconds that a line allows for storing each job of a bulk enqueue, beyond the hub's lease."""

_CHECKED = 64
"""So many of the jobs that join a line at once are checked for being in it already."""

Joiner = tuple[Record, Place]


class Joined(Struct):
    """What became of the jobs that joined one line."""

    name: str
    front: int
    """The number of the job at the front."""
    expected_by: float
    needs_timer: bool
    places: dict[str, Place] = {}
    """By id. All but the one at the front are to wait."""
    pages: list[Change] = []
    to_page: list[Joiner] = []
    """Those that have their numbers, from `first_paged` on, but no places or pages yet. Making
    those before the line is written would take so long that a busy line had always changed."""
    first_paged: int = 0

    def place(self, joiners: list[Joiner], first: int) -> list[Entry]:
        """Give jobs their places, numbered from `first`. Returns the entries that list them."""
        name, front, by, places = self.name, self.front, self.expected_by, self.places
        for number, (record, place) in enumerate(joiners, first):
            places[record.id] = Place(name, place.fair, number, by, number != front, key=place.key)
        return [Entry(record.id, record.queue, by) for record, _ in joiners]


def join(app: App, joiners: list[Joiner], plan: Plan) -> dict[str, Place]:
    """Plan to add jobs to their lines, in this order. Returns their new places, by id."""
    connection = app.connection
    outcomes: dict[str, Joined] = plan.notes.setdefault("lines", {})
    if "overdue" not in plan.notes:
        is_fair = joiners and all(place.fair for _, place in joiners)
        plan.notes["overdue"] = [] if is_fair else delayed.take_due(connection, plan)
    overdue: list[Joiner] = plan.notes["overdue"]
    by_line = group_by(overdue + joiners, lambda joiner: joiner[1].line)
    lines = Lines.read(connection, [n for n in by_line if PREFIX + n not in plan.made])
    fronts, now = repair.fronts(connection, lines.by_name.values()), connection.clock.now()
    # The first job of a new line may have been stored before, under the same id, and have ended.
    firsts = [by_line[n][0][0] for n in lines.values if n not in lines.by_name and by_line[n][1:]]
    doubtful = {id for id, record in connection.find((r.id, r.queue) for r in firsts) if record}
    doubtful.update(record.id for record, _ in overdue)
    expected_by = now + app.lease + _TIME_TO_STORE * len(joiners)
    for name in lines.values:
        line, own = lines.by_name.get(name), by_line[name]
        front = fronts[line.jobs[0].id] if line and line.jobs else None
        is_sure = repair.is_sure(name, line, front) if line else own[0][0].id not in doubtful
        line = lines.by_name[name] = line or Line.new(own[0][1].fair)
        outcomes[name] = joined = _append(name, line, own, expected_by, is_sure)
        plan.changes.append(lines.change(name))
        # A page is written only once its numbers are certain.
        plan.decide_again |= bool(joined.to_page)
    places: dict[str, Place] = {}
    for name in by_line:
        outcome = outcomes[name]
        if outcome.to_page and name not in lines.values:
            entries = outcome.place(outcome.to_page, outcome.first_paged)
            outcome.pages, outcome.to_page = pages_of(name, outcome.first_paged, entries), []
        places |= outcome.places
        plan.additions += outcome.pages
        plan.puts += [repair.timer(name, now)] * outcome.needs_timer
    return places


def make_sure(app: App, joiners: list[Joiner]) -> None:
    """Call this once the jobs are stored. If that took so long that their lines may have given up
    on them, they join again."""
    connection = app.connection
    now = connection.clock.now()
    if not (
        late := [(r, place) for r, place in joiners if now > place.expected_by - app.lease / 4]
    ):
        return
    names = {place.line for _, place in late}
    lines = Lines.read(connection, names).by_name
    dropped = [
        (record, place)
        for record, place in late
        if place.line not in lines or lines[place.line].position(record.id, place.number) is None
    ]
    carry_out(connection, Plan(app.lease), partial(join, app, dropped))
    write(connection, puts=[repair.timer(name, now) for name in names])


def _append(name: str, line: Line, own: list[Joiner], expected_by: float, is_sure: bool) -> Joined:
    joined = Joined(name, line.first, max(expected_by, line.expected_by), not is_sure)
    listed = {entry.id: at for at, entry in enumerate(line.jobs)}
    unlisted: dict[str, Joiner] = {}
    for joiner in own[:_CHECKED]:
        if (at := listed.get(joiner[0].id)) is None:
            unlisted[joiner[0].id] = joiner
        else:
            [line.jobs[at]] = joined.place([joiner], line.first + at)
    new = [*unlisted.values(), *own[_CHECKED:]]
    first, room = line.reserve(len(new), joined.expected_by)
    line.jobs += joined.place(new[:room], first)
    joined.to_page, joined.first_paged = new[room:], first + room
    # A job may be listed from an earlier life, and whoever is about to drop it for that must lose.
    line.version += 1
    return joined
