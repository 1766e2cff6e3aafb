"""A job with durable steps is disturbed before, and after, each write to the backend in turn."""

import itertools
from contextlib import suppress

import pytest

from faults import durable
from faults.checker import Evidence
from faults.history import Run
from faults.test_crash_points import (
    LEASE,
    Before,
    Died,
    Stage,
    be_overtaken,
    die,
    fall_behind,
    lose_reply,
    lose_request,
    stall,
)
from taskhub import JobFailed, Unavailable, WaitTimeout, current_job
from taskhub.api import pending
from taskhub.core.rules.units import DAY
from taskhub.features.durable import requests


class After(Stage):
    """Claims are passed over: most find nothing, and the next write follows any that does."""

    def _wrap(self, name):
        return self.connection.backend.claim if name == "claim" else super()._wrap(name)


@pytest.fixture(autouse=True)
def one_process_for_many(monkeypatch):
    """A death inside a task takes its worker too, and workers do not share round trips."""
    apply_report = pending.apply_report

    def unless_dead(features, job, report, *rest):
        if report.failure and report.failure.error == "Died":
            raise Died
        apply_report(features, job, report, *rest)

    monkeypatch.setattr(pending, "apply_report", unless_dead)
    monkeypatch.setattr(requests.Write, "make", lambda write: requests._write_all([write]))
    monkeypatch.setattr(requests, "_PAUSE", 0)


def go_on(stage, rounds=5):
    for _ in range(rounds):
        stage.skip(LEASE + 1)
        stage.hub.run_pending()


def stepping(stage):
    """Returns a function that takes a step, and checks all that is promised of one."""
    results, keys, values = {}, {}, itertools.count()

    def effect(name):
        assert name not in results, "a finished step ran again"
        assert keys.setdefault(name, current_job().step_key) == current_job().step_key
        stage.ran.append(name)
        return next(values)

    def step(name):
        value = current_job().step(name, effect, name)
        assert results.setdefault(name, value) == value

    return step


def steps_and_waits(stage):
    step = stepping(stage)

    @stage.hub.task(attempts=1)
    def flow():
        job = current_job()
        step("a")
        with suppress(ZeroDivisionError):
            job.step("broken", lambda: 1 / 0)
        step("b")
        job.sleep("nap", 10)
        received = [job.receive("go"), job.receive("go")]
        with suppress(WaitTimeout):
            received.append(job.receive("go", timeout=5))
        step("c")
        return received

    job, confirmed = flow.enqueue(), []

    def work():
        for value in (1, 2):
            go_on(stage, 2)
            job.signal("go", value)
            confirmed.append(value)
        go_on(stage, 2)

    yield work
    # A signal whose sender died may have been stored. If it was, the job must not need another.
    sent = sum("/signal/" in key for key, _ in stage.connection.scan("durable/"))
    assert sent - len(confirmed) in (0, 1)
    assert sum(step.result in (1, 2) for step in of_kind(job, "signal")) == sent
    for value in (1, 2)[sent:]:
        job.signal("go", value)
    go_on(stage)
    assert job.result(0) == [1, 2]
    assert len(stage.ran) <= 4


def of_kind(job, kind):
    return [step for step in job.info().checkpoints if step.kind == kind]


def children(stage):
    hub, step, started = stage.hub, stepping(stage), set()
    one = hub.task(name="one", keep=0)(lambda: started.add(current_job().id) or 1)
    broken = hub.task(name="broken", attempts=1)(lambda: 1 / 0)
    two = hub.task(name="two")(lambda: 2)

    @hub.task(attempts=1)
    def flow():
        job = current_job()
        found = [job.child("one", one.call()), job.child("both", hub.group([two, two]))]
        with suppress(JobFailed):
            found.append(job.child("broken", broken.call()))
        step("last")
        return found

    job = flow.enqueue()
    yield hub.run_pending
    assert (job.result(0), len(started)) == ([1, [2, 2]], 1)


def cancelled_parent(stage):
    hub = stage.hub
    late = hub.task(name="late", delay=DAY)(lambda: stage.ran.append("late"))
    job = hub.task(name="flow")(lambda: current_job().child("late", late.call())).enqueue()
    yield lambda: (hub.run_pending(), job.cancel())
    job.cancel()
    go_on(stage)
    assert hub.stats().overall().total == 0
    assert (job.status(), stage.ran) == ("cancelled", [])


@pytest.mark.parametrize("scenario", [steps_and_waits, children, cancelled_parent])
@pytest.mark.parametrize(
    ("kind", "fault", "batching"),
    [
        (Before, die, False),
        (Before, fall_behind, False),
        (Before, lose_request, False),
        (Before, stall, True),
        (After, be_overtaken, False),
        (After, die, True),
        (After, lose_reply, True),
    ],
)
def test_the_job_ends_as_it_should_wherever_the_fault_strikes(kind, fault, batching, scenario):
    for at in itertools.count(1):
        stage = kind(fault, at, batching)
        with stage.hub:
            steps = scenario(stage)
            work = next(steps)
            stage.arm()
            with suppress(Died, Unavailable):
                work()
            if not stage.has_struck:
                assert at > 3
                return
            go_on(stage)
            next(steps, None)
            stage.hub.purge(state="failed")
            for _ in range(2):
                stage.skip(2 * DAY)
                stage.hub.run_pending()
            assert list(stage.connection.scan("durable/")) == []


def test_a_stalled_run_that_is_overtaken_leaves_the_first_stored_value():
    stage = Before(lambda stage: (stall(stage), stage.hub.run_pending()), at=0)
    values = itertools.count()

    def effect():
        if (value := next(values)) == 0:
            stage._left = 2  # the lease is checked, and the fault comes before the entry's write
        return value

    with stage.hub:
        stage.connection.backend.apply = None
        job = stage.hub.task(name="flow")(lambda: current_job().step("a", effect)).enqueue()
        stage.arm()
        stage.hub.run_pending()
        assert job.result(0) == job.info().checkpoints[0].result == 1


@pytest.mark.parametrize(
    ("runs", "lost", "repeated"),
    [
        ([("durable 0", ""), ("durable 1", "x"), ("durable", "b.0 a.0 a.1 a.2")], 0, 0),
        ([("durable", "a.0 a.2")], 1, 0),
        ([("durable", "a.1 a.0 a.2")], 1, 0),
        ([("durable", "a.0 a.1 a.1 a.2")], 0, 1),
        ([("durable 1", "x"), ("durable 1", "y")], 0, 1),
        ([("durable 0", ""), ("durable 1", "x"), ("durable 0", "")], 0, 1),
    ],
)
def test_the_checks_of_the_fault_harness_can_fail(runs, lost, repeated):
    runs = [Run("job", step, 1, key, "w", 1, at) for at, (step, key) in enumerate(runs, 1)]
    evidence = Evidence([], runs, [], [], {})
    assert len([*durable.lost_signals(evidence)]) == lost
    assert len([*durable.repeats(evidence)]) == repeated
