"""Order, turns, slots and the last change, with a fault after each call to the backend in turn."""

from contextlib import suppress

import pytest

from faults.taking import Taker
from faults.test_crash_points import (
    Died,
    be_overtaken,
    die,
    each_point,
    fall_behind,
    lose_reply,
    lose_request,
    stall,
)
from taskhub import Unavailable
from taskhub.core import submit
from taskhub.core.claim import Claimer
from taskhub.core.settle import settle
from taskhub.features.debounce import keys
from taskhub.features.lines import line


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    monkeypatch.setattr(line, "_PAGE", 2)
    monkeypatch.setattr(submit, "_BULK", 5)
    monkeypatch.setattr(keys, "_STORING", 0.0)
    monkeypatch.setattr(keys, "_REWRITE_LEASE", 0.05)


def nothing_waits(stage):
    return all(counts.total == 0 for counts in stage.hub.stats().values())


def running_a_line(option, keep):
    def scenario(stage):
        step = stage.hub.task(name="step", keep=keep, **{option: "one"})(
            lambda n: stage.ran.append(n)
        )
        jobs = stage.hub.enqueue_many(step.call(n) for n in range(6))
        jobs[3].cancel()
        yield stage.hub.run_pending
        assert {*stage.ran} == {0, 1, 2, 4, 5}
        assert option == "fair" or stage.ran == sorted(stage.ran)
        assert nothing_waits(stage)

    return scenario


def filling_a_line(option):
    def scenario(stage):
        step = stage.hub.task(name="step", **{option: "one"})(lambda n: stage.ran.append(n))
        confirmed = []

        def produce():
            for numbers in ([0, 1, 2], [3], [4, 5, 6], [7], [8], [9]):
                with suppress(Died, Unavailable):
                    stage.hub.enqueue_many(step.call(n) for n in numbers)
                    confirmed.extend(numbers)

        yield produce
        assert [n for n in stage.ran if n in confirmed] == confirmed
        assert nothing_waits(stage)

    return scenario


def joining_when_claimed(option):
    """A step of a chain joins its line only when a worker has claimed it."""

    def scenario(stage):
        first = stage.hub.task(name="first")(lambda n: n)
        step = stage.hub.task(name="step", queue="later", **{option: "one"})(
            lambda n: stage.ran.append(n)
        )
        stage.hub.enqueue_many(first.call(n).then(step) for n in range(6))
        stage.hub.run_pending(["default"])

        def work():
            batch = Claimer(stage.hub._app).claim("later", 6)
            settle(stage.hub._app, batch.aside + batch.ready)
            stage.hub.run_pending()

        yield work
        assert {*stage.ran} == {*range(6)}
        assert nothing_waits(stage)

    return scenario


def handing_on(**options):
    def scenario(stage):
        step = stage.hub.task(name="step", **options)(lambda n: stage.ran.append(n))
        jobs = stage.hub.enqueue_many(step.call(n) for n in range(4))
        jobs[2].cancel()
        taker = Taker(stage.hub)

        def work():
            taker.work()
            assert taker.taken or stage.has_struck

        yield work
        assert {*stage.ran} == {0, 1, 3}
        assert "ordered" not in options or stage.ran == sorted(stage.ran)
        assert nothing_waits(stage)

    return scenario


def listing_a_backlog(stage):
    step = stage.hub.task(name="step", concurrency=1)(lambda n: stage.ran.append(n))
    confirmed = []
    yield lambda: confirmed.extend(stage.hub.enqueue_many(step.call(n) for n in range(5)))
    was_never_sent = stage.fault is lose_request and not (confirmed or stage.ran)
    assert sorted(stage.ran) == [*range(5)] or was_never_sent
    assert nothing_waits(stage)


def debouncing(stage):
    index = stage.hub.task(name="index", unique="one", debounce=1)(lambda n: stage.ran.append(n))
    confirmed = []

    def work():
        for n in range(4):
            with suppress(Died, Unavailable):
                index.enqueue(n)
                confirmed.append(n)
                stage.skip(2 * (n % 2))
                stage.hub.run_pending()
            stage.skip(1.1 * stage.has_struck)

    yield work
    assert stage.ran == sorted(stage.ran)
    assert stage.ran[-1] >= confirmed[-1]
    assert nothing_waits(stage)


SCENARIOS = {
    "ordered": running_a_line("ordered", keep=60),
    "ordered, with no records kept": running_a_line("ordered", keep=0),
    "fair": running_a_line("fair", keep=0),
    "enqueueing in order": filling_a_line("ordered"),
    "enqueueing fairly": filling_a_line("fair"),
    "joining in order when claimed": joining_when_claimed("ordered"),
    "joining fairly when claimed": joining_when_claimed("fair"),
    "handing a line on": handing_on(ordered="one"),
    "handing a slot on": handing_on(concurrency=1),
    "enqueueing a backlog": listing_a_backlog,
    "debounce": debouncing,
}


@pytest.mark.parametrize("fault", [die, lose_request, lose_reply, stall, be_overtaken, fall_behind])
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("batching", [False, True], ids=["plain", "batching"])
def test_the_promises_hold_wherever_the_fault_strikes(fault, scenario, batching):
    each_point(fault, SCENARIOS[scenario], batching)
