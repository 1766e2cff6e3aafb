"""A line as the table has it.

`line/<name>` lists the first few jobs, and gives out the numbers that are the order. Any others are
in pages, under `line-page/<name>/<number>`, so that no step costs more in a longer line.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import islice

from msgspec import Struct, msgpack

from taskhub.backend import Change
from taskhub.backend.record import Name, Time
from taskhub.storage.connection import Connection
from taskhub.storage.entries import reader
from taskhub.storage.plan import write

PREFIX, PAGES = "line/", "line-page/"
_PAGE = 32


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """A job in a line. It is listed before its record is stored."""

    id: Name
    queue: Name
    expected_by: Time


class Line(Struct, array_like=True, gc=False):
    """The front of a line. All processes share it, and change it by compare-and-set."""

    fair: bool
    first: int
    """The number of the job at the front."""
    end: int
    """The number that the next job to join will get."""
    jobs: list[Entry] = []
    expected_by: Time = 0.0
    """Until then, a missing page is taken for one that is yet to be written."""
    closing: bool = False
    """Whether the job at the front has seen nobody behind it, and so will wake nobody."""
    version: int = 0

    @classmethod
    def new(cls, fair: bool) -> Line:
        """An empty line, whose numbers are not those of an earlier one with the same name."""
        import random

        first = random.SystemRandom().randrange(1, 2**62)
        return cls(fair, first, first)

    @property
    def first_paged(self) -> int:
        """The number of the first job that is in a page. It is `end` if none is."""
        return self.first + len(self.jobs)

    def position(self, id: str, number: int) -> int | None:
        """How many jobs are ahead of this one, or None if it is not in the line.

        One that is still in a page is never at the front.
        """
        for position, entry in enumerate(self.jobs):
            if entry.id == id:
                return position
        is_paged = self.first_paged <= number < self.end
        return max(number - self.first, 1) if is_paged else None

    def reserve(self, count: int, expected_by: float) -> tuple[int, int]:
        """Give out the next numbers. Returns the first, and how many of the jobs fit in `jobs`.

        The caller lists those there, and writes pages for the rest once the line is written.
        `expected_by` must be no earlier than the line's own, since it speaks for earlier pages too.
        """
        room = max(_PAGE - len(self.jobs), 0) if self.first_paged == self.end else 0
        if count > room:
            self.expected_by = expected_by
        self.end += count
        return self.end - count, room

    def drop(self, count: int) -> None:
        """Remove jobs from the front."""
        if count:
            self.first, self.jobs, self.closing = self.first + count, self.jobs[count:], False


_encode = msgpack.Encoder().encode
_read_line, _read_page = reader(Line), reader(list[Entry])


class Lines:
    """Several lines, read at once. `by_name` lacks those that are empty."""

    def __init__(self, values: dict[str, bytes | None]) -> None:
        self.values = values
        """By name, as they are stored."""
        self.by_name = {name: line for name, v in values.items() if (line := _read_line(v))}

    @classmethod
    def read(cls, connection: Connection, names: Iterable[str]) -> Lines:
        """Read them from the table."""
        names = list(names)
        values = connection.get([PREFIX + name for name in names]).values()
        return cls(dict(zip(names, values, strict=True)))

    def change(self, name: str) -> Change:
        """The change that stores a line as it now is. Nothing is kept of an empty one."""
        line = self.by_name[name]
        value = _encode(line) if line.first < line.end else None
        return Change(PREFIX + name, self.values[name], value)

    def turn_pages(self, connection: Connection, needs: Mapping[str, int]) -> None:
        """Move pages into each line that lists fewer jobs than it needs, and store it."""
        short = {
            name: _page_key(name, line.first_paged)
            for name, need in needs.items()
            if len((line := self.by_name[name]).jobs) < need and line.first_paged < line.end
        }
        # One read finds the next page of every line, and a full page is usually enough.
        pages = connection.get(key for name, key in short.items() if needs[name] <= _PAGE)
        used: dict[str, list[Change]] = {}
        for name, key in short.items():
            line = self.by_name[name]
            entries = _read_page(page := pages.get(key)) or []
            if len(entries) >= min(_PAGE, line.end - line.first_paged):
                line.jobs += entries
                used[name] = [Change(key, page, None)]
            else:
                need = max(needs[name], _PAGE)
                count = max(need // (len(entries) or 8), 4)
                used[name] = _take_pages(connection, name, line, need, count)
        if not used:
            return
        changes = {name: self.change(name) for name in used}
        made = write(connection, additions=list(changes.values())).made
        done = [name for name, change in changes.items() if change.key in made]
        write(connection, additions=[page for name in done for page in used[name]])
        self.values |= {name: changes[name].new for name in done}


def pages_of(name: str, first: int, entries: list[Entry]) -> list[Change]:
    """The changes that write the pages of these jobs, whose numbers start at `first`."""
    return [
        Change(_page_key(name, first + at), None, _encode(entries[at : at + _PAGE]))
        for at in range(0, len(entries), _PAGE)
    ]


def entries_in(page: bytes) -> list[Entry]:
    """The jobs in a page, or none if it is damaged."""
    return _read_page(page) or []


def is_stray(key: str, name: str, line: Line | None) -> bool:
    """Whether a page is one that its line will never take, which only a fault leaves."""
    return not (line and _page_key(name, line.first_paged) <= key < _page_key(name, line.end))


def _page_key(name: str, number: int) -> str:
    return f"{PAGES}{name}/{number:016x}"


def _take_pages(
    connection: Connection, name: str, line: Line, need: int, count: int
) -> list[Change]:
    """Add up to `count` pages to a line, until it lists `need` jobs. Returns their removals."""
    scan = connection.scan(f"{PAGES}{name}/", count, _page_key(name, line.first_paged - 1))
    used, now = [], connection.clock.now()
    pages = {key: value for key, value in islice(scan, count) if _read_page(value)}
    following = next(iter(pages), None)
    # The line's own time moves on with every new page, so it would never end a wait for an old one.
    expected_by = entries_in(pages[following])[0].expected_by if following else line.expected_by
    if not line.jobs and now > expected_by:  # pass over those of a producer that has died
        line.first = min(int(following[-16:], 16), line.end) if following else line.end
    while len(line.jobs) < need and (key := _page_key(name, line.first_paged)) in pages:
        line.jobs += entries_in(pages[key])
        used.append(Change(key, pages[key], None))
    return used
