"""The rules that are the same in every store, whatever it keeps its jobs in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from taskhub.backend.protocols import ENDINGS, Broker, Reports
from taskhub.backend.record import OVER, QUEUED, Record, State
from taskhub.backend.writes import Write


def is_kept(record: Record) -> bool:
    """Whether `settle` stores this record. If not, it removes the job."""
    return record.due != 0 or record.state not in OVER


def topics_of(records: Iterable[Record]) -> set[str]:
    """The topics to signal once these records have been put or settled."""
    return {record.queue if record.state is QUEUED else ENDINGS for record in records}


def show_lease(record: Record, token: str, live: bool) -> None:
    """Make the record of a leased job what `lookup` and `browse` return."""
    record.state, record.holder = (State.RUNNING, token) if live else (State.QUEUED, "")
    record.lapses += not live


def browse_by_id(
    store: Reports, queue: str, ids: Sequence[str], limit: int
) -> Iterator[list[Record]]:
    """Yield pages of those of these jobs that are still running in the queue.

    This is `browse` for running jobs, where a cursor fails because each renewal moves a job in the
    index. Read all their ids first, and pass them here.
    """
    done = 0
    while done < len(ids):
        records = store.lookup(ids[done : done + limit], queue)
        done += len(records)
        if page := [r for r in records if r and r.state is State.RUNNING and r.queue == queue]:
            yield page


def apply_in_order(backend: Broker, writes: Sequence[Write]) -> list[list[bool]]:
    """`apply`, for a store that has opened a transaction which its plain methods will join."""
    answers = []
    for write in writes:
        answers.append(write.make(backend))
        if not all(answers[-1]):
            break
    return answers
