"""The part of a hub that operators use. It needs no task's code."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Any, NamedTuple, Unpack

from msgspec import Struct
from msgspec.structs import astuple

from taskhub.api.info import JobInfo, title_of
from taskhub.api.job import Job, describe
from taskhub.api.matching import Filters
from taskhub.api.search import Search
from taskhub.api.selection import Selection, state_named
from taskhub.backend import BATCH, Counts, Record, State, batches, group_by, redact
from taskhub.core import bulk
from taskhub.core.app import HubBase
from taskhub.core.cancel import LIVE, cancel
from taskhub.core.rules.lifecycle import INTERNAL, shown
from taskhub.core.rules.units import Duration, label, seconds, whole
from taskhub.core.twins import twin
from taskhub.errors import Invalid, JobNotFound
from taskhub.features.outbox import Outboxes
from taskhub.features.outbox.base import Backlog
from taskhub.features.presence import Activity, Presence, WorkerInfo
from taskhub.storage import failed

OnProgress = Callable[[int], object]


class FailureGroup(Struct, frozen=True, kw_only=True):
    """The failed jobs that share a task and the name of an error."""

    task: str
    """Their `title`."""
    error: str
    """The error's name, such as "KeyError", as the filter `error_name` takes it."""
    count: int
    queues: dict[str, int]
    """How many of them each queue has. Jobs that their groups have failed are under ""."""
    last_job: str
    """The id of the one that failed last."""
    last_at: datetime
    message: str
    """The start of that job's error message."""


class Stats(dict[str, Counts]):
    """Counts by queue. A queue without jobs has zeros."""

    failed_groups = 0
    """Jobs that their groups have failed. They are in no queue."""
    ready_chores = 0
    """Ticks of schedules, and other work of taskhub's own, that only wait for any worker."""

    def __missing__(self, queue: str) -> Counts:
        return Counts()

    def overall(self, queue: str | None = None) -> Counts:
        """The counts of all queues and the failed groups together, or else of one queue."""
        parts = [self[queue]] if queue else [*self.values(), Counts(failed=self.failed_groups)]
        return Counts(*map(sum, zip(*map(astuple, parts), strict=True)))


class Sample(NamedTuple):
    """What `Hub.sample` found."""

    jobs: list[JobInfo]
    complete: bool
    """Whether these are all the jobs in the state."""
    stats: Stats
    """The counts by which the queues were chosen, which are slow to take again in a backlog."""
    counts: dict[State, int | None]
    """What `Hub.counts` gives for the queue, from the same counting."""


class Operations(HubBase):
    """The methods of `Hub` for looking at jobs and putting them right."""

    @property
    def location(self) -> str:
        """The backend's URL, with any password hidden."""
        return redact(self._app.url)

    @property
    def namespace(self) -> str:
        """The name that keeps this hub's jobs apart from others on the same server."""
        return self._app.namespace

    def has_store(self) -> bool:
        """False on a bare broker, where what needs state by key raises `Unsupported`."""
        return self._app.connection.has_store

    def job(self, id: str) -> Job[Any]:
        """The handle of a job. Raises `JobNotFound`."""
        try:
            job: Job[Any] = Job(self._app, label("id", id), None)
        except Invalid as error:
            raise JobNotFound(f"there is no such job: its {error}") from None
        job.status()
        return job

    def stats(self) -> Stats:
        """Counts for each queue that has jobs, is paused, or has a task here."""
        return self._stats(self._app.connection.backend.counts())

    def _stats(self, counted: dict[str, Counts]) -> Stats:
        app = self._app
        declared = app.queues() if app.runnable() else []
        counts = dict.fromkeys([*declared, *self.paused()], Counts())
        counts.update(counted)
        stats = Stats(sorted(item for item in counts.items() if not item[0].startswith("~")))
        stats.failed_groups = counts.get(INTERNAL, Counts()).failed if app.offers() else 0
        stats.ready_chores = counts.get(INTERNAL, Counts()).queued
        return stats

    def outbox(self) -> Backlog | None:
        """The depth and age of what waits in the outbox. None if the hub has no outbox."""
        return self._outboxes.backlog()

    def paused(self) -> frozenset[str]:
        """The names of the paused queues."""
        return frozenset(self._app.features.closed_queues(within=0))

    def jobs(
        self,
        state: State | str | None = None,
        queue: str | None = None,
        *,
        offset: int = 0,
        limit: int = 50,
        **filters: Unpack[Filters],
    ) -> list[JobInfo]:
        """A page of jobs, queue by queue: waiting ones in line, and ended ones latest first.

        Without a state, it goes through all that the backend can list, from running and failed
        jobs to finished ones. Jobs with a `tag`, and failed ones by `task` or `error_name`, come
        from an index, newest first. Other filters read through the jobs that they pass over.
        """
        offset, limit = whole("offset", offset, least=0), whole("limit", limit)
        chosen = Selection(self._app, queue, filters)
        sparse = chosen.filters.keys() - {"tag"} or (chosen.filters and (state or queue))
        size = BATCH if sparse else min(max(offset + limit, 50), BATCH)
        with closing(chosen.pages(chosen.states(state), size)) as pages:
            records = (hit.record for page in pages for hit in page.hits)
            return describe(self._app, islice(records, offset, offset + limit))

    def search(
        self,
        state: State | str | None = None,
        queue: str | None = None,
        *,
        keep: int = BATCH,
        **filters: Unpack[Filters],
    ) -> Search:
        """Like `jobs`, a little at a time and with progress. Nothing is read until `advance`."""
        chosen = Selection(self._app, queue, filters)
        return Search(chosen, chosen.states(state), whole("keep", keep, least=0))

    def count(
        self, state: State | str | None = None, queue: str | None = None, **filters: Unpack[Filters]
    ) -> int:
        """How many jobs match. Where no index tells, it reads them all."""
        chosen = Selection(self._app, queue, filters)
        sizes = {each: chosen.known_size(each) for each in chosen.states(state)}
        unknown = [each for each, size in sizes.items() if size is None]
        read = sum(len(page.hits) for page in chosen.pages(unknown)) if unknown else 0
        return read + sum(filter(None, sizes.values()))

    def counts(
        self, queue: str | None = None, *, within: Duration = 0.1, **filters: Unpack[Filters]
    ) -> dict[State, int | None]:
        """How many jobs match in each state, or None where `within` is too short to read them."""
        chosen, within = Selection(self._app, queue, filters), seconds("within", within)
        listable = chosen.states(None)
        countable = (
            [*LIVE, State.FAILED] if not (self._app.offers() or chosen.filters) else listable
        )
        sizes = dict.fromkeys(State) | {state: chosen.known_size(state) for state in countable}
        unknown = [state for state in listable if sizes[state] is None]
        if chosen.is_direct:
            parts = [unknown]
        else:  # the short lists first, so that a long one leaves the fewest unknown
            parts = sorted(([state] for state in unknown), key=chosen.to_read)
        until = time.monotonic() + within
        for states in parts:
            with Search(chosen, states, keep=0) as search:
                if not search.advance(max(until - time.monotonic(), 0)):
                    break
                sizes |= search.counts
        return sizes

    def failures(self, queue: str | None = None) -> list[FailureGroup]:
        """All failed jobs, counted by task and the name of their error. The largest comes first."""
        kinds = Selection(self._app, queue, {}).census.failed
        kinds.sort(key=lambda kind: kind.key[failed.WIDTH :])
        groups = []
        for own in group_by(
            kinds, lambda kind: f"{_title(kind.latest)}\n{kind.latest.error}"
        ).values():
            key, latest = own[0].key, own[0].latest
            queues = {shown(k.latest.queue): k.size for k in own}
            groups.append(
                FailureGroup(
                    task=_title(latest),
                    error=latest.error,
                    count=sum(queues.values()),
                    queues=dict(sorted(queues.items())),
                    last_job=failed.id_in(key),
                    last_at=datetime.fromtimestamp(failed.time_in(key), UTC),
                    message=latest.message,
                )
            )
        return sorted(groups, key=lambda group: -group.count)

    def sample(self, state: State | str, queue: str | None = None, *, size: int = BATCH) -> Sample:
        """The first jobs of each queue, `size` at most, so that a long queue hides no other."""
        chosen, size = Selection(self._app, queue, {}), whole("size", size)
        [state], stats = chosen.states(state_named(state)), self._stats(chosen.census.live)
        # Short queues go first, and leave the rest of their shares to the long ones.
        names = sorted(chosen.census.queues(state), key=lambda q: getattr(stats[q], state, 0))
        records: list[Record] = []
        complete = True
        for index, name in enumerate(names):
            share = (size - len(records)) // (len(names) - index)
            with closing(bulk.pages(self._app, name, state, min(share + 1, BATCH))) as pages:
                found = chain.from_iterable(pages)
                records += islice(found, share)
                complete &= next(found, None) is None
        counts = {each: chosen.census.size(each) for each in State}
        return Sample(describe(self._app, records), complete, stats, counts)

    def retry(
        self,
        queue: str | None = None,
        *,
        on_progress: OnProgress | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Run the failed jobs that match again, a batch at a time, and say how many there were."""
        app, chosen = self._app, Selection(self._app, queue, filters)
        if chosen.filters.keys() == {"ids"} and not chosen.is_direct:  # taking them finds them
            queues, ids = chosen.census.queues(State.FAILED), chosen.filters["ids"] or ()
            return _total(
                (bulk.retry(app, q, some) for q in queues for some in batches(ids)), on_progress
            )
        pages = _in_bulk(chosen, [State.FAILED], lambda q, rs: bulk.retry(app, q, _ids(rs)))
        return _total(pages, on_progress)

    def cancel(
        self,
        queue: str | None = None,
        *,
        state: State | str | None = None,
        on_progress: OnProgress | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Cancel the scheduled, queued and running jobs that match, and say how many there were."""
        app = self._app
        app.require("cancel")
        chosen = Selection(app, queue, filters)
        if queue is None and state is None and not chosen.filters:
            raise Invalid("say which jobs to cancel: give a queue, a state or a filter such as tag")
        states = LIVE if state is None else chosen.states(state)
        if states[0] not in LIVE:
            raise Invalid(
                f"{states[0]} jobs have ended, and cannot be cancelled: purge them instead"
            )
        self._relay()
        began, total = app.connection.clock.now(), 0

        def act(queue: str, records: list[Record]) -> int:
            return len(cancel(app, _ids(records), queue, running=State.RUNNING in states))

        # While one state is read, a job can move to another that has been read already.
        while done := _total(_in_bulk(chosen, states, act, began), on_progress):
            total += done
        return total

    def purge(
        self,
        state: State | str,
        queue: str | None = None,
        *,
        on_progress: OnProgress | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Delete the jobs in a state that match, and say how many there were."""
        if (named := state_named(state)) is State.RUNNING:
            raise Invalid("running jobs cannot be purged: cancel them instead")
        app, chosen = self._app, Selection(self._app, queue, filters)
        if named in LIVE:
            self._relay()
        if named is State.QUEUED and not chosen.filters:
            each = (bulk.purge_ready(app, name) for name in chosen.census.queues(named))
            return _total(chain.from_iterable(each), on_progress)
        pages = _in_bulk(chosen, chosen.states(named), lambda q, rs: bulk.purge(app, q, named, rs))
        return _total(pages, on_progress)

    @property
    def _outboxes(self) -> Outboxes:
        return self._app.features.get(Outboxes)

    def _relay(self) -> None:
        """With no worker running, committed jobs are still in the outbox, and would be missed."""
        while self._outboxes.relay_some():
            pass

    def workers(self, *, dead: bool = False) -> list[WorkerInfo]:
        """The workers that have reported in the last ten seconds.

        With `dead`, also those that have fallen silent in the last hour without having stopped.
        """
        return self._app.features.get(Presence).workers(dead)

    def activity(self) -> list[Activity]:
        """What workers have done over the last hour, oldest first."""
        return self._app.features.get(Presence).activity()

    ajob, astats, apaused, ajobs = twin(job), twin(stats), twin(paused), twin(jobs)
    aretry, apurge, aworkers, aactivity = twin(retry), twin(purge), twin(workers), twin(activity)
    asample, ahas_store, aoutbox = twin(sample), twin(has_store), twin(outbox)
    acount, acounts, afailures, acancel = twin(count), twin(counts), twin(failures), twin(cancel)


def _in_bulk(
    chosen: Selection,
    states: Sequence[State],
    act: Callable[[str, list[Record]], int],
    began: float | None = None,
) -> Iterator[int]:
    """Act on the matching jobs of each page, by queue, and yield how many that changed.

    Jobs that come or end meanwhile are left out, such as retried ones that fail again.
    """
    began = began or chosen.app.connection.clock.now()
    with closing(chosen.pages(states)) as pages:
        for page in pages:
            hits = [hit for hit in page.hits if max(hit.record.ended, hit.record.enqueued) <= began]
            hits.sort(key=lambda hit: hit.queue == INTERNAL)  # a group acts on its members too
            by_queue = group_by(hits, lambda hit: hit.queue).items()
            yield sum(act(queue, [hit.record for hit in own]) for queue, own in by_queue)


def _ids(records: list[Record]) -> list[str]:
    return [record.id for record in records]


def _title(summary: failed.Summary) -> str:
    return title_of(summary.task, summary.queue)


def _total(counts: Iterable[int], on_progress: OnProgress | None) -> int:
    total = 0
    for count in counts:
        total += count
        if on_progress:
            on_progress(count)
    return total
