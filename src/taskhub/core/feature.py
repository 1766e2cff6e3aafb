"""What a feature can declare and do, and how the core finds the features that a job uses."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, ClassVar, TypeVar

from taskhub.backend import Change, Record
from taskhub.backend.record import Value
from taskhub.core.claimed import ClaimedJob
from taskhub.core.definitions import Definition
from taskhub.core.events import WorkerReport
from taskhub.core.fields import Field
from taskhub.core.rules.options import LeaseOption, Option, PlainOptions, declared_in
from taskhub.storage.plan import Plan
from taskhub.values.shape import Shape
from taskhub.values.steps import Step

T = TypeVar("T")
F = TypeVar("F", bound="Feature")

CLOSED_QUEUES_AGE = 0.5
"""Seconds for which a claimer may rely on what it last heard of closed queues."""

PerCall = Callable[[Sequence[Any], Mapping[str, Any], Step], object]
"""Takes a call's arguments and its step, whose options it may replace. It may raise `Invalid`."""

Offer = Callable[[Record], object]
"""Shows a new job to the hub's enqueue hooks."""

Duty = Generator[Callable[[], object], None, None]
"""Yields steps of at most about a second. A worker does them on a thread until it stops."""


class Feature:
    """The base of every feature. Each hook does nothing unless it is overridden.

    A job uses a feature if it has one of its fields, or one of its options that the worker
    resolves. A hook that takes jobs is given only those. One that takes a plan may read from the
    backend, adds its writes to the plan, and is called again if the plan loses a race.
    """

    options: ClassVar[type | None] = None
    """A TypedDict of `Annotated[type, Option(...)]`, for hubs, tasks, queues and calls."""
    task_options: ClassVar[type | None] = None
    """The same, for options that only the decorator of a task takes."""
    fields: ClassVar[Sequence[Field[Any]]] = ()
    internal_task: ClassVar[str | None] = None
    """The task of its own jobs in the internal queue, which come to `on_due`."""
    codecs: ClassVar[Collection[str]] = ()
    """The codecs of the stored values that `read_value` decodes."""
    interval: ClassVar[float] = 20.0
    """Seconds between a worker's calls of `maintain`."""

    def __init__(self, app: object) -> None:
        """Each hub makes one of each feature, and gives it its `App`, which is not yet bound."""

    # Where a job is defined and enqueued.

    def on_task(self, name: str, options: dict[str, Any], call: Callable[[], Step]) -> None:
        """A task is defined with some of `task_options`. `call` encodes it with no arguments."""

    def prepare(self, task: Definition, options: dict[str, Any]) -> PerCall | None:
        """Check, and perhaps complete, merged options that include one of this feature's."""

    def on_step(self, record: Record, options: Mapping[str, Any], now: float) -> None:
        """Set the fields of a record that is given a call, from the call's options."""

    def expand(
        self, record: Record, work: list[Step], offer: Offer | None, now: float
    ) -> list[Record] | None:
        """Fill a new record in with work that is not one call. Return the other jobs it starts."""

    def on_submit(self, records: list[Record], duplicates: dict[str, str], plan: Plan) -> None:
        """New jobs are about to be put. One that `duplicates` maps to another's id will not be."""

    def on_bulk(self, records: list[Record], plan: Plan) -> None:
        """Many new jobs are about to be put that have no field, but an option that needs a store.

        Every feature is asked, since only a worker resolves such options as a rule.
        """

    def entries_of(self, records: list[Record]) -> list[Change]:
        """What the table must have before these new jobs are stored, whoever has started them."""
        return []

    # Where a job is claimed and run.

    def closed_queues(self, within: float) -> Collection[str]:
        """The queues from which nothing may be claimed, as of at most `within` seconds ago."""
        return ()

    def on_claim(self, jobs: list[ClaimedJob], plan: Plan) -> None:
        """To keep a job from starting, rewrite its record and clear `may_start`.

        If the plan meets an outage, the job is settled as it then is. So block a job only once
        whatever will wake it has been written.
        """

    def on_admit(self, jobs: list[ClaimedJob], wanted: int, claimed: int, plan: Plan) -> None:
        """Every feature has let these jobs start. Their claim got `claimed` jobs of `wanted`."""

    def on_renew(self, jobs: list[ClaimedJob], plan: Plan) -> None:
        """The jobs' leases have been renewed, for `plan.lease` seconds."""

    def read_value(self, value: Value, shape: Shape) -> Any:
        """Decode an input or a result that has one of `codecs`."""

    def copy_value(self, value: Value) -> Value:
        """Such a value, made to stand alone, for keeping beyond its job. It may raise `Invalid`."""
        return value

    def steps_of(self, job: Any) -> Any:
        """The `Steps` of a `RunningJob`, which asks when it first uses one."""

    def check_child(self, parent: Record, child: list[Step]) -> None:
        """A running job is about to wait for this work. Raise `InvalidStep` if it never could."""

    def on_success(
        self, job: ClaimedJob, result: Value | None, more: list[Step] | None, now: float
    ) -> bool:
        """Rewrite the record and return True, if the job does not simply end. It must not block.

        `more` is work that the task returned. With that, every feature is asked.
        """
        return False

    def on_settle(self, jobs: list[ClaimedJob], plan: Plan) -> None:
        """The jobs are about to be stored as their records now are, for whatever reason."""

    def on_due(self, jobs: list[ClaimedJob]) -> None:
        """Do the work of internal jobs, and rewrite their records. The core then settles them."""

    # For operators, and in a worker's background.

    def on_retry(self, records: list[Record], refused: set[str], plan: Plan) -> None:
        """Failed jobs are about to run again. One whose id is added to `refused` stays failed."""

    def on_run_now(self, record: Record, plan: Plan) -> None:
        """A leased job that was waiting for a time is about to be made ready."""

    def on_forget(self, records: list[Record]) -> None:
        """These finished jobs have been purged."""

    def describe(self, record: Record) -> Mapping[str, Any]:
        """What `JobInfo` shows of the feature's fields, and why the job is waiting, if it is."""
        return {}

    def has_blocked_jobs(self, queues: Collection[str]) -> bool:
        """Whether it will wake a job of these queues in time, so that a burst should go on."""
        return False

    def has_jobs_to_come(self) -> bool:
        """Whether jobs are on their way to the backend, so that a burst should go on."""
        return False

    def duties(self) -> list[Duty]:
        """What a worker does for it without pause. An error here stops the worker."""
        return []

    def on_worker_start(self, worker: WorkerReport) -> None:
        """A worker has connected, and has claimed nothing yet. An error here stops it."""

    def maintain(self, worker: WorkerReport) -> None:
        """Called in each worker every `interval` seconds. It should do a bounded piece of work."""

    def on_worker_stop(self, worker: WorkerReport) -> None:
        """A worker has settled its last job."""


class Features:
    """A hub's features, in the order in which their hooks are called."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self.all = features
        self._by_kind: dict[type, Any] = {type(feature): feature for feature in features}
        self.options = declared_in(PlainOptions)
        """Every option that a call takes."""
        self.task_options: dict[str, Option] = {}
        self.fields: dict[str, Field[Any]] = {}
        self.shared_queues: dict[str, str] = {}
        """By queue, an option whose feature's `on_step` is given every job of that queue."""
        self._owners: dict[str, Feature] = {}
        self._users: dict[tuple[str, tuple[str, ...]], list[Feature]] = {}
        for feature in features:
            options, of_tasks = (
                declared_in(each) if each else {}
                for each in (feature.options, feature.task_options)
            )
            fields = {field.name: field for field in feature.fields}
            self.options |= options
            self.task_options |= of_tasks
            self.fields |= fields
            names = [*options, *of_tasks, *fields, *feature.codecs, feature.internal_task]
            self._owners |= {name: feature for name in names if name is not None}
        self.hub_options = self.options | declared_in(LeaseOption)
        self._closers = self.having("closed_queues")

    def get(self, kind: type[F]) -> F:
        """The hub's instance of a feature."""
        feature: F = self._by_kind[kind]
        return feature

    def having(self, hook: str) -> list[Feature]:
        """The features that override a hook."""
        return [
            each for each in self.all if getattr(type(each), hook) is not getattr(Feature, hook)
        ]

    def named(self, hook: str, names: tuple[str, ...]) -> list[Feature]:
        """The features that override a hook, and own any of these fields, options or codecs."""
        if (found := self._users.get((hook, names))) is None:
            if len(self._users) > 1000:  # only damaged records make so many
                self._users.clear()
            owners = [self._owners.get(name) for name in names]
            found = self._users[hook, names] = [f for f in self.having(hook) if f in owners]
        return found

    def split(
        self, hook: str, items: Iterable[T], names: Callable[[T], Any] = attrgetter("uses")
    ) -> Iterator[tuple[Feature, list[T]]]:
        """Yield each feature that overrides a hook, with those of the jobs that use it."""
        own: dict[Feature, list[T]] = {}
        for uses, run in groupby(items, names):
            some = list(run)
            for feature in self.named(hook, uses):
                own.setdefault(feature, []).extend(some)
        return ((feature, own[feature]) for feature in self.all if feature in own)

    def entries_of(self, records: Iterable[Record]) -> list[Change]:
        """What the table must have before these new jobs are stored."""
        users = self.split("entries_of", (record for record in records if record.extra), fields_of)
        return list({c.key: c for feature, own in users for c in feature.entries_of(own)}.values())

    def closed_queues(self, within: float | None = None) -> Collection[str]:
        """The queues from which nothing may be claimed."""
        within = CLOSED_QUEUES_AGE if within is None else within
        return [queue for feature in self._closers for queue in feature.closed_queues(within)]

    def has_blocked_jobs(self, queues: Collection[str]) -> bool:
        """Whether any feature will wake a job of these queues in time."""
        return any(feature.has_blocked_jobs(queues) for feature in self.all)

    def describe(self, record: Record) -> dict[str, Any]:
        """What the features say of a job, by the names of `JobInfo`'s attributes."""
        features = self.named("describe", fields_of(record))
        return {name: value for each in features for name, value in each.describe(record).items()}


def fields_of(record: Record) -> tuple[str, ...]:
    """The names of the features' fields that a record has."""
    return tuple(record.extra or ())
