"""A worker dies, stalls, or loses a request or a reply, at each call to the backend in turn."""

import itertools
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from taskhub import Hub, Unavailable
from taskhub.backend import new_id
from taskhub.core import internal_jobs, leases
from taskhub.core.attempt.reports import Report
from taskhub.core.claim import Claimer
from taskhub.core.events import WorkerReport
from taskhub.core.outcome import apply_report
from taskhub.core.rules import lifecycle
from taskhub.core.rules.lifecycle import INTERNAL
from taskhub.core.rules.units import DAY
from taskhub.core.settle import settle
from taskhub.features.presence import Presence

LEASE = 30
WRITES = ("put", "claim", "extend", "settle", "seize", "swap", "forget", "apply")
READS = ("lookup", "get", "scan")


class Died(BaseException):
    pass


def maintain(hub):
    """Do one round of what workers do in the background."""
    for feature in hub._app.features.all:
        if not isinstance(feature, Presence):
            feature.maintain(WorkerReport("worker", [], 1, 1))


class Stage:
    """A hub on a real database, with one fault after the database's `at`-th write.

    Unless it is `batching`, the writes of a plan are made one by one, as on a plainer backend.
    """

    def __init__(self, fault, at, batching=False):
        self.hub, self.ran = Hub("memory://", lease=LEASE), []
        self.connection = self.hub._app.connection
        self.fault, self._left, self._depth = fault, at, 0
        if not batching:
            self.connection.backend.apply = None

    def arm(self):
        calls = WRITES + READS * (self.fault is lose_request)
        for name in filter(partial(getattr, self.connection.backend), calls):
            setattr(self.connection.backend, name, self._wrap(name))

    def skip(self, seconds):
        self.connection.backend.skew += seconds
        self.connection.clock.sync()

    def litter(self):
        """The table's entries for groups and unique jobs, once every job is gone."""
        self.hub.purge(state="failed")
        maintain(self.hub)
        prefixes = ("group/", "join/", "result/", "stash/", "unique/", "line", "debounce/")
        prefixes += ("gate/", "waiting/")
        return [key for prefix in prefixes for key, _ in self.connection.scan(prefix)]

    def _wrap(self, name):
        write = getattr(self.connection.backend, name)

        def wrapped(*args):
            self._depth += 1
            try:
                answer = write(*args)
            finally:
                self._depth -= 1
            if self._depth:  # a part of `apply`
                return answer
            self._left -= 1
            if self._left == 0:
                self.fault(self)
            return answer

        return wrapped

    @property
    def has_struck(self):
        return self._left <= 0


class Before(Stage):
    """The fault strikes before the write, which a process that dies does not make."""

    def _wrap(self, name):
        write = getattr(self.connection.backend, name)

        def wrapped(*args):
            if not self._depth and name != "claim":
                self._left -= 1
                if self._left == 0:
                    self.fault(self)
            self._depth += 1
            try:
                return write(*args)
            finally:
                self._depth -= 1

        return wrapped


def die(stage):
    raise Died


def lose_reply(stage):
    raise Unavailable("the reply was lost")


def lose_request(stage):
    """The call, which may also be a read, is never made, and the process goes on."""
    raise Unavailable("the request was lost")


def stall(stage):
    stage.skip(LEASE + 1)


def be_overtaken(stage):
    """Another worker does all that it can meanwhile, and then this one dies."""
    stage.skip(2)
    stage.hub.run_pending()
    raise Died


def fall_behind(stage):
    """Another worker does all that it can meanwhile, and then this one goes on, still in time."""
    stage.skip(LEASE - 5)
    stage.hub.run_pending()


def each_point(fault, scenario, batching):
    """`scenario` sets up, yields the work that is to be disturbed, and then checks the end."""
    for at in itertools.count(1):
        stage = (Before if fault is lose_request else Stage)(fault, at, batching)
        with stage.hub:
            steps = scenario(stage)
            work = next(steps)
            stage.arm()
            with suppress(Died, Unavailable):
                work()
            if not stage.has_struck:
                assert at > 5
                return
            for _ in range(6):
                stage.skip(LEASE + 1)
                stage.hub.run_pending()
            next(steps, None)
            stage.skip(2 * DAY)
            assert stage.litter() == []


def nested_groups(stage):
    one = stage.hub.task(name="one")(lambda: 1)
    total = stage.hub.task(name="total")(lambda parts: sum(parts))
    inner = stage.hub.group([one.call(), one.call()]).then(total)
    job = stage.hub.group([inner, one.call()]).then(total).enqueue()
    yield stage.hub.run_pending
    assert job.result(0) == 3


def failing_group(stage):
    broken = stage.hub.task(name="broken", attempts=1)(lambda: 1 / 0)
    alert = stage.hub.task(name="alert")(lambda failure: stage.ran.append(failure))
    job = stage.hub.group([broken.call(), broken.call()]).catch(alert).enqueue()
    yield stage.hub.run_pending
    assert job.status() == "failed"
    assert stage.ran


def large_results(stage):
    big = stage.hub.task(name="big")(lambda: "x" * 2**20)
    sizes = stage.hub.task(name="sizes")(lambda parts: [len(part) for part in parts])
    first = big.using(unique=True).call()
    job = first.then(stage.hub.group([big.call(), big.call()]), pass_result=False).then(sizes)
    job = job.enqueue()
    yield stage.hub.run_pending
    assert job.result(0) == [2**20] * 2


def crowded_limit(stage):
    app, alone = stage.hub._app, stage.hub.task(name="alone", concurrency=1)(lambda: None)
    jobs = [alone.enqueue() for _ in range(3)]

    def work():
        batch = Claimer(app).claim("default", 3)
        settle(app, batch.aside)
        batch.raise_error()
        apply_report(app.features, batch.ready[0], Report(), "worker", stage.connection.clock.now())
        settle(app, batch.ready)
        stage.hub.run_pending()

    yield work
    assert [job.status() for job in jobs] == ["succeeded"] * 3


def retried_group(stage):
    """One member has failed and one was cancelled. An operator retries until it is accepted."""
    attempts = itertools.count()
    one = stage.hub.task(name="one")(lambda: 1)
    flaky = stage.hub.task(name="flaky", attempts=1)(lambda: 1 // min(next(attempts), 1))
    job = stage.hub.group([flaky.call(), one.call()]).enqueue()
    cancelled = stage.hub.job(job.members()[1].id)
    cancelled.cancel()
    stage.hub.run_pending()
    yield lambda: job.retry() and stage.hub.run_pending()
    if job.status() == "failed" and len(job.members()) == 1:
        return  # the process died between removing the cancelled member and putting it again
    job.retry()
    stage.hub.run_pending()
    assert job.result(0) == [1, 1]


def schedule(stage):
    tick = stage.hub.task(name="tick")(lambda: stage.ran.append(1))
    stage.hub.scheduler.add(tick.call(), every=10, repeats=3)
    stage.skip(11)
    yield stage.hub.run_pending
    assert len(stage.ran) >= 3
    assert stage.hub.scheduler.list() == []


@pytest.mark.parametrize("fault", [die, lose_request, lose_reply, stall, be_overtaken, fall_behind])
@pytest.mark.parametrize(
    "scenario",
    [nested_groups, failing_group, large_results, crowded_limit, retried_group, schedule],
)
@pytest.mark.parametrize("batching", [False, True], ids=["plain", "batching"])
def test_the_work_ends_wherever_the_fault_strikes(fault, scenario, batching):
    each_point(fault, scenario, batching)


@pytest.fixture
def stage():
    stage = Stage(die, at=1)
    with stage.hub:
        yield stage


def test_a_group_whose_producer_died_is_swept_but_none_that_waits_or_can_be_retried(stage):
    hub, attempts = stage.hub, itertools.count()
    one = hub.task(name="one")(lambda: 1)
    flaky = hub.task(name="flaky", attempts=1)(lambda: 1 / next(attempts))
    waiting = hub.group([one.call(), one.using(delay=3 * DAY).call()]).enqueue()
    failed = hub.group([one.call(), flaky.call()]).enqueue()
    hub.run_pending()
    stage.arm()
    with pytest.raises(Died):
        hub.group([one.call()]).enqueue()

    for skip, joins in ((DAY / 2, 3), (DAY, 2)):
        stage.skip(skip)
        maintain(stage.hub)
        assert len(list(stage.connection.scan("join/"))) == joins
    stage.skip(2 * DAY)
    failed.retry()
    hub.run_pending()
    assert hub.results([waiting, failed], 0) == [[1, 1], [1, 1]]


@pytest.mark.parametrize("ending", ["retried", "purged"])
def test_a_failed_member_keeps_its_large_input_after_its_workflow_has_ended(stage, ending):
    hub, attempts = stage.hub, itertools.count()
    big = hub.task(name="big")(lambda: "x" * 2**20)
    size = hub.task(name="size", attempts=1)(lambda parts: len(parts[0]) // next(attempts))
    job = hub.group([big.call()]).then(hub.group([size], allow_failures=True)).enqueue()
    hub.run_pending()
    [failure] = job.result(0)
    stage.skip(2 * DAY)
    maintain(stage.hub)

    if ending == "retried":
        assert hub.retry() == hub.run_pending() == 1
        assert hub.job(failure.job_id).result(0) == 2**20
    assert stage.litter() == []


@pytest.mark.parametrize("options", [{}, {"concurrency": 1, "key": "{name}"}])
def test_an_outage_while_a_large_input_is_read_is_not_held_against_the_job(stage, options):
    hub, backend = stage.hub, stage.connection.backend
    big = hub.task(name="big")(lambda: "x" * 2**20)
    size = hub.task(name="size", queue="sizes", attempts=1, **options)(
        lambda parts, name="any": len(parts[0])
    )
    job = hub.group([big.call()]).then(size).enqueue()
    hub.run_pending(["default"])

    def fail_once(*_):
        del backend.scan
        lose_reply(stage)

    backend.scan = fail_once
    with suppress(Unavailable):
        hub.run_pending()
    stage.skip(LEASE + 1)
    hub.run_pending()
    assert (job.result(0), job.info().attempts) == (2**20, 1)


def test_a_schedule_whose_first_timer_gave_up_on_it_gets_another(stage):
    tick = stage.hub.task(name="tick")(lambda: stage.ran.append(1))
    stage.fault = fall_behind
    stage.arm()
    stage.hub.scheduler.add(tick.call(), every=10, repeats=1)
    for _ in range(2):
        stage.skip(60)
        maintain(stage.hub)
        stage.hub.run_pending()
    assert stage.ran == [1]


def test_leases_that_run_out_before_a_job_is_started_are_not_held_against_it(stage):
    job = stage.hub.task(name="one", attempts=1)(lambda: 1).enqueue()
    for _ in range(10):
        assert Claimer(stage.hub._app).claim("default", 1).ready
        stage.skip(LEASE + 1)
    stage.hub.run_pending()
    assert job.result(0) == 1


def test_claims_whose_replies_were_lost_are_not_held_against_a_job(stage):
    job = stage.hub.task(name="one", attempts=1)(lambda: 1).enqueue()
    for _ in range(4):
        for _ in range(6):
            assert stage.connection.backend.claim("default", 1, "unheard", LEASE).holds
            stage.skip(LEASE + 1)
        [run] = Claimer(stage.hub._app).claim("default", 1).ready
        lifecycle.release(run.record)
        settle(stage.hub._app, [run])
    stage.hub.run_pending()
    assert job.result(0) == 1


@pytest.mark.parametrize("options", [{}, {"rate": "1/m"}, {"concurrency": 1}])
def test_a_job_that_keeps_killing_its_whole_worker_fails(stage, options):
    app, starts = stage.hub._app, 0
    job = stage.hub.task(name="one", **options)(lambda: 1).enqueue()
    for _ in range(30):
        internal_jobs.run(app, internal_jobs.claim(app).ready)
        batch = Claimer(app).claim("default", 1)
        settle(app, batch.aside)
        for run in batch.ready:
            leases.put_on_trial(app, run)
            starts += 1  # and the worker dies with it
        stage.skip(LEASE + 1)
    assert (starts, job.status(), job.info().crashes) == (5, "failed", 3)
    assert "Crash" in job.info().last_error


def test_a_bare_broker_gets_one_copy_of_a_timer_that_stays_overdue(amqp_url):
    with Hub(amqp_url, namespace=f"mend-{new_id()}") as hub:
        hub.scheduler.add(hub.call("tick"), start=datetime.now(UTC) - timedelta(hours=1))
        connection, timers = hub._app.connection, []
        for _ in range(4):
            maintain(hub)
            timers.append(connection.backend.counts()[INTERNAL].queued)
    assert timers == [1, 2, 2, 2]
