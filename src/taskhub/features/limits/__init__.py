"""Holding jobs to `concurrency` and `rate`, across all workers.

A job that its limit has no room for is blocked, and joins the limit's waiting list. Whoever frees
room wakes the first on the list. So does one timer for each crowded limit, for room that time alone
frees.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from taskhub.backend import Change, Record, State, new_id
from taskhub.core.app import App
from taskhub.core.claimed import ClaimedJob
from taskhub.core.definitions import Definition
from taskhub.core.events import WorkerReport
from taskhub.core.feature import Feature, PerCall
from taskhub.core.internal_jobs import subject_of
from taskhub.core.rules import lifecycle
from taskhub.errors import Failure, Invalid, Unavailable, Unsupported
from taskhub.features.limits import backlogs, seats, turns, waiting_list
from taskhub.features.limits.options import LimitOptions
from taskhub.features.limits.seats import GATE, SEAT, TERMS, Seat, Seated
from taskhub.features.limits.turns import Usages
from taskhub.features.limits.usage import Usage
from taskhub.storage.entries import Round
from taskhub.storage.plan import Plan
from taskhub.values.steps import Step

__all__ = ["FEATURE", "LimitOptions"]

_TIMER = "~gate"
_TIMER_PRIORITY = -1
"""There can be thousands of timers, and none may hold up other internal jobs."""

_FRESH = 0.05
"""Usage that was written this recently has probably not changed."""


class Limits(Feature):
    """Admits jobs when they are claimed, and passes their room on when they are settled."""

    options = LimitOptions
    fields = (GATE, TERMS)
    internal_task = _TIMER

    def __init__(self, app: App) -> None:
        self._app, self._round = app, Round(waiting_list.PREFIX)

    def prepare(self, task: Definition, options: dict[str, Any]) -> PerCall | None:
        if not (key := options.get("key")):
            return None
        task.check_template("key", key)
        if task.function and not (options.get("concurrency") or options.get("rate")):
            raise Invalid("key needs concurrency or rate, the limit that it divides")

        def check_key(args: Sequence[Any], kwargs: Mapping[str, Any], step: Step) -> None:
            if not step.piped and (task.function or not task.name):
                task.fill(key, args, kwargs)

        return check_key

    def on_bulk(self, records: list[Record], plan: Plan) -> None:
        if "backlogs" not in plan.notes:
            now = self._app.connection.clock.now()
            plan.notes["backlogs"] = backlogs.find(self._app, records, now)
            backlogs.put_off(self._app, plan.notes["backlogs"], now)
        plan.afterwards.append(partial(backlogs.put_on_lists, self._app, plan.notes["backlogs"]))

    def on_claim(self, jobs: list[ClaimedJob], plan: Plan) -> None:
        if not plan.tries:
            self._find_limits([job for job in jobs if job.may_start], plan)
        by_name = seats.by_limit(job for job in jobs if job.may_start and not _has_slot(job))
        if not by_name:
            return
        undecided = {n: own for n, own in by_name.items() if turns.key_of(n) not in plan.made}
        usages = self._usages(undecided)
        for name, own in undecided.items():
            ids, token = [job.record.id for job, _ in own], own[0][0].hold.token
            in_turn = {job.record.id for job, seat in own if seat.in_turn}
            admitted = usages.by_name[name].admit(ids, in_turn, token, plan.lease, usages.now)
            for job, seat in own:
                seat.admitted = usages.now if job.record.id in admitted else 0.0
        # Jobs are listed before the limit says that it is crowded, so that none is passed over.
        refused = []
        for job, seat in (pair for own in by_name.values() for pair in own):
            if not seat.admitted:
                seat.entry = waiting_list.key_of(seat.name, job.record)
                refused.append((job, seat))
                plan.cleanups.pop(seat.entry, None)  # an earlier try may have found room
            elif seat.entry in plan.made:  # by an earlier try, which found no room
                entry = Change(seat.entry, waiting_list.value_of(job.hold), None)
                plan.cleanups[seat.entry] = job.record.id, entry
        waiting_list.add(self._app.connection, {s.entry: job.hold for job, s in refused}, plan)
        usages.save(plan)
        plan.afterwards.append(partial(seats.block, refused))

    def on_renew(self, jobs: list[ClaimedJob], plan: Plan) -> None:
        by_name = seats.by_limit(job for job in jobs if "concurrency" in job.policy.features)
        by_name = {n: own for n, own in by_name.items() if turns.key_of(n) not in plan.made}
        usages = self._usages(by_name)
        for name, own in by_name.items():
            for job, _ in own:
                usages.by_name[name].renew(job.record.id, job.hold.token, usages.now + plan.lease)
        usages.save(plan)

    def on_settle(self, jobs: list[ClaimedJob], plan: Plan) -> None:
        self._leave_lists(jobs, plan)
        by_name = seats.by_limit(jobs)
        known = {} if plan.tries else _as_last_stored(by_name)
        usages, to_look_at = self._usages(by_name, known), set()
        turns.take_back_slots(usages, plan)
        for name, own in by_name.items():
            usage, repeated = usages.by_name[name], turns.key_of(name) in plan.made
            for job, seat in own:
                _leave(usage, job, seat, usages.now, repeated or job.unsure)
            waiting = [job.record for job, _ in own if job.record.state is State.QUEUED]
            if queues := {record.queue for record in waiting if seats.waits(record)}:
                usage.queues = sorted(queues.union(usage.queues))[:2]
                if not (repeated and usage.crowded):
                    usage.crowd()
                usage.timer = usage.timer or new_id()
                # Room that is freed before they are stored as blocked cannot go to them.
                to_look_at.add(name)
        blocking = {name: usages.by_name.pop(name) for name in to_look_at}
        to_look_at.update(turns.give_turns(self._app, usages, plan))
        usages.by_name |= blocking
        usages.save(plan)
        plan.puts += [_timer(name, usage, usages.now) for name, usage in blocking.items()]
        if to_look_at:
            plan.afterwards.append(partial(turns.look_again, self._app, to_look_at))

    def on_due(self, jobs: list[ClaimedJob]) -> None:
        usages, unfinished = turns.look_again(self._app, set(map(subject_of, jobs)))
        now = self._app.connection.clock.now()
        for timer in jobs:
            usage = usages.get(name := subject_of(timer))
            if usage and usage.timer == timer.record.id:
                timer.record.priority = _TIMER_PRIORITY
                due = now if name in unfinished else usage.next_look(now, len(jobs))
                lifecycle.postpone(timer.record, due)
            else:
                lifecycle.purge(timer.record, now)

    def describe(self, record: Record) -> Mapping[str, Any]:
        if record.state is not State.QUEUED or not seats.waits(record):
            return {}
        terms = TERMS.get(record)
        return {"waiting_for": "room in its limit" + (f" ({terms})" if terms else "")}

    def has_blocked_jobs(self, queues: Collection[str]) -> bool:
        return self._app.offers() and waiting_list.any_in(self._app.connection, queues)

    def maintain(self, worker: WorkerReport) -> None:
        if self._app.offers():
            turns.clear_deserted_lists(self._app, self._round.next_page(self._app.connection))

    def _usages(
        self, by_name: Mapping[str, list[Seated]], known: Mapping[str, bytes] | None = None
    ) -> Usages:
        limits = {name: own[0][1].limit for name, own in by_name.items()}
        return Usages(self._app.connection, limits, known)

    def _find_limits(self, jobs: list[ClaimedJob], plan: Plan) -> None:
        """Give each job a seat if it is under a limit, or fail it if that cannot be told."""
        now, outdated = self._app.connection.clock.estimate(), set()
        for job in jobs:
            record, line = job.record, GATE.get(job.record)
            try:
                name, limit = seats.limit_of(self._app, job.definition, job.policy.features, record)
            except Unavailable:
                raise
            except Exception as error:
                kind = "Unsupported" if isinstance(error, Unsupported) else "Undecodable"
                job.refuse(Failure(kind, str(error)), now)
                continue
            if (seat := job.recall(SEAT)) and seat.name != name:
                job.may_start = False  # it gives that slot back, and comes again by the queue
                continue
            if line:
                GATE.set(record, "")
                TERMS.set(record, None)
                if line != name:
                    outdated.add(line)
            lifecycle.unblock(record, now)
            if limit and not seat:
                job.start_soon = bool(limit.rate)
                job.remember(SEAT, Seat(name, limit, record.due, in_turn=line == name))
        for name in outdated:
            turns.disperse(self._app, name)

    def _leave_lists(self, jobs: list[ClaimedJob], plan: Plan) -> None:
        """Take jobs that end while they wait, as by a cancel or a purge, off their lists."""
        ended = [j.record for j in jobs if j.record.blocked and j.record.state is not State.QUEUED]
        entries = {waiting_list.key_of(GATE.get(record), record): record.id for record in ended}
        waiting_list.remove(self._app.connection, entries, plan)


def _has_slot(job: ClaimedJob) -> bool:
    return bool((seat := job.recall(SEAT)) and seat.handed_on)


def _as_last_stored(by_name: Mapping[str, list[Seated]]) -> dict[str, bytes]:
    """The usage that need not be read again, since a quick job has had the only slot."""
    return {
        name: seat.usage
        for name, own in by_name.items()
        for job, seat in own
        if seat.usage and seat.limit.concurrency == 1 and job.duration < _FRESH
    }


def _leave(usage: Usage, job: ClaimedJob, seat: Seat, now: float, repeated: bool) -> None:
    """Free a job's room. If it is going back to its place, keep that room, and its turn, for it."""
    record = job.record
    usage.leave(record.id, job.hold.token)
    if seat.admitted and job.outcome is None and not repeated:
        usage.refund(seat.admitted, now)
    if (seat.admitted or seat.in_turn) and (record.state, record.due) == (State.QUEUED, seat.place):
        GATE.set(record, seat.name)
        if usage.crowded:
            usage.call([record.id], now)


def _timer(name: str, usage: Usage, now: float) -> Record:
    due, body = usage.next_look(now), name.encode()
    return Record(usage.timer, lifecycle.INTERNAL, _TIMER_PRIORITY, due, task=_TIMER, body=body)


FEATURE = Limits
