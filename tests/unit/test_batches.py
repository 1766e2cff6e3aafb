"""Tasks and consumers that take many items in one call."""

import os
import signal
import time
from dataclasses import dataclass
from datetime import date

import pytest

from taskhub import Fixed, Hub, Invalid, JobFailed, Snooze, current_job
from taskhub.backend import new_id
from taskhub.testing.contract.harness import expect_stats
from taskhub.testing.contract.kit import LONG, PATIENCE, eventually


@dataclass
class Doc:
    day: date


def test_an_item_is_typed_as_one_in_and_one_out(hub):
    @hub.batch(size=3)
    def index(docs: list[Doc]) -> list[date]:
        sizes.append(len(docs))
        return [doc.day for doc in docs]

    sizes, days, events = [], [date(2030, 1, n) for n in range(1, 8)], []
    hub.on_event(lambda event: events.append(event.job_id))
    jobs = hub.enqueue_many(index.call(Doc(day)) for day in days)
    assert hub.run_pending() == 7
    assert (hub.results(jobs, 0), sizes, events) == (days, [3, 3, 1], [job.id for job in jobs])
    assert index([Doc(days[0])]) == days[:1]
    for wrong in ([[Doc(days[0])]], [], [Doc(days[0])] * 2):
        with pytest.raises(Invalid):
            index.enqueue(*wrong)


@pytest.mark.parametrize("attempts", [2, 3, 6])
def test_one_item_that_makes_the_batch_raise_is_the_only_one_to_fail(hub, attempts):
    invert = hub.batch(name="invert", size=20, attempts=attempts)(lambda ns: [1 / n for n in ns])
    bad, *good = hub.enqueue_many(invert.call(n) for n in range(20))
    hub.run_pending()
    assert (bad.status(), bad.info().attempts) == ("failed", attempts)
    assert hub.results(good, 0) == [1 / n for n in range(1, 20)]
    assert max(job.info().attempts for job in good) <= max(attempts - 1, 2)


@pytest.mark.parametrize("way", ["crash", "hang"])
def test_one_item_that_crashes_or_hangs_is_the_only_one_to_fail(hub, workers, way):
    @hub.batch(size=5, timeout=0.2, attempts=2)
    def work(numbers):
        if 2 in numbers:
            os._exit(1) if way == "crash" else time.sleep(LONG)

    jobs = hub.enqueue_many(work.call(n) for n in range(5))
    workers.burst(hub)
    assert [job.status() == "succeeded" for job in jobs] == [True, True, False, True, True]
    assert jobs[2].status() == "failed"


@pytest.mark.parametrize("returned", [[1], "ab", {0: 1, 1: 2}])
def test_a_wrong_return_completes_no_item(hub, returned):
    work = hub.batch(name="work")(lambda items: returned)
    jobs = [work.enqueue(n) for n in range(2)]
    hub.run_pending()
    for job in jobs:
        with pytest.raises(JobFailed, match="a list of 2 results"):
            job.result(0)


def test_items_that_cannot_run_are_left_out_and_no_batch_is_empty(hub):
    @hub.queue("docs", keep=60).consumer(size=10)
    def index(numbers: list[int]) -> None:
        seen.append(numbers)

    seen, queue = [], hub.queue("docs")
    good, bad, cancelled = queue.put_many([1, "text", 3])
    queue.put(4, expires=0)
    cancelled.cancel()
    hub.run_pending()
    queue.put("text")
    hub.run_pending()
    assert (seen, good.status(), bad.status()) == ([[1]], "succeeded", "failed")


def test_a_batch_can_snooze_but_takes_no_durable_steps(hub):
    @hub.batch(attempts=3)
    def work(items):
        if items[0] == "snoozes":
            raise Snooze(LONG)
        current_job().step("count", len, items)

    snoozing = [work.enqueue("snoozes") for _ in range(2)]
    hub.run_pending()
    assert {(job.status(), job.info().attempts) for job in snoozing} == {("scheduled", 0)}
    stepping = work.enqueue("steps")
    hub.run_pending()
    with pytest.raises(JobFailed, match="cannot take durable steps"):
        stepping.result(0)
    assert stepping.info().attempts == 1


def test_large_items_close_a_batch_early(hub):
    count = hub.batch(name="count", size=100)(lambda texts: [len(texts)] * len(texts))
    jobs = hub.enqueue_many(count.call("x" * 3 * 2**20) for _ in range(3))
    hub.run_pending()
    assert hub.results(jobs, 0) == [2, 2, 1]


def test_a_batch_has_one_item_of_each_ordered_key_and_limits_count_items(hub, workers, trail):
    @hub.batch(size=10, wait=LONG, ordered="{items[0]}", concurrency=2)
    def work(items):
        trail.mark("batch", items)

    jobs = hub.enqueue_many(work.call([key, n]) for key in "abc" for n in range(3))
    workers.start(hub)
    hub.results(jobs, PATIENCE)
    batches = trail.values("batch")
    assert all(len({key for key, _ in items}) == len(items) <= 2 for items in batches)
    assert [n for items in batches for key, n in items if key == "a"] == [0, 1, 2]


def test_each_item_goes_on_with_its_own_chain_or_group(hub):
    double = hub.batch(name="double")(lambda numbers: [2 * n for n in numbers])
    job = hub.group(double.call(n).then(double) for n in range(3)).enqueue()
    hub.run_pending()
    assert job.result(0) == [0, 4, 8]


def test_a_trickle_starts_once_its_oldest_item_has_waited(hub, workers):
    @hub.batch(size=100, wait=0.5)
    async def stamp(items: list[int]) -> list[float]:
        return [time.time()] * len(items)

    workers.start(hub)
    began, jobs = time.time(), [stamp.enqueue(0)]
    while jobs[0].status() != "succeeded":
        jobs.append(stamp.enqueue(0))
        time.sleep(0.05)
    assert jobs[0].result(0) >= began + 0.45
    assert len(jobs) < 100


def test_a_filling_batch_holds_up_nothing_and_is_handed_back_or_flushed(tmp_path, workers):
    with Hub(f"sqlite:///{tmp_path}/jobs.db", lease=0.5, backoff=Fixed(0)) as hub:
        count = hub.batch(name="count", size=10, wait=LONG)(lambda ns: [len(ns)] * len(ns))
        plain = hub.task(name="plain")(lambda: time.sleep(0.8))
        jobs = hub.enqueue_many(count.call(n) for n in range(3))
        worker = workers.start(hub)
        plain.enqueue().result(PATIENCE)
        expect_stats(hub, running=3)
        worker.stop()
        expect_stats(hub, queued=3)
        workers.burst(hub)
        assert hub.results(jobs, 0) == [3] * 3
        assert {(job.info().attempts, job.info().crashes) for job in jobs} == {(1, 0)}


def test_an_item_whose_lease_ended_while_its_batch_filled_does_not_run_there(
    redis_url, workers, trail
):
    with Hub(redis_url, namespace=new_id(), lease=2) as hub:
        work = hub.batch(name="work", size=2, wait=LONG)(lambda items: trail.mark("ran", items))
        work.enqueue(1)
        worker = workers.start(hub)
        expect_stats(hub, running=1)
        worker.signal(signal.SIGSTOP)
        eventually(hub.run_pending)
        jobs = hub.enqueue_many([work.call(2), work.call(3)])
        worker.signal(signal.SIGCONT)
        hub.results(jobs, PATIENCE)
        assert [sorted(items) for items in trail.values("ran")] == [[1], [2, 3]]


def test_batches_stay_full_beside_another_batch_task_and_a_plain_one(hub, workers):
    def sizes(items):
        assert len(set(items)) == 1
        return [len(items)] * len(items)

    one, two = (hub.batch(name=name, size=50, wait=LONG)(sizes) for name in ("one", "two"))
    plain = hub.task(name="plain")(lambda: 50)
    jobs = hub.enqueue_many([one.call(1), two.call(2), plain.call()] * 200)
    workers.start(hub)
    assert set(hub.results(jobs, PATIENCE)) == {50}


def test_cancelling_one_item_of_a_running_batch_spares_the_rest(tmp_path, workers, trail):
    with Hub(f"sqlite:///{tmp_path}/jobs.db", lease=0.6) as hub:

        @hub.batch(size=2)
        def work(items):
            trail.mark("start")
            trail.block()
            time.sleep(0.7)

        cancelled, spared = work.enqueue(1), work.enqueue(2)
        workers.start(hub)
        trail.expect("start")
        cancelled.cancel()
        trail.mark("go")
        assert (spared.wait(PATIENCE), cancelled.status()) == ("succeeded", "cancelled")
        assert len(trail.marks("start")) == 1


@pytest.mark.parametrize(
    ("options", "function", "message"),
    [
        ({"size": 0}, lambda items: None, "size must be"),
        ({"wiat": 1}, lambda items: None, "did you mean 'wait'"),
        ({}, lambda items, other: None, "one argument"),
    ],
)
def test_a_wrong_batch_is_refused_where_it_is_declared(hub, options, function, message):
    with pytest.raises(Invalid, match=message):
        hub.batch(**options)(function)
