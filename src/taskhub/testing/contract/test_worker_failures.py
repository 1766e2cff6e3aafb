"""Retries, timeouts, crashes, and jobs that cannot be run."""

import asyncio
import os
import signal
import time

from taskhub import Abort, Fixed, Retry, current_job
from taskhub.testing.contract.harness import expect_stats, failed


def test_a_retry_waits_out_its_backoff_in_the_backend(hub, workers, trail):
    @hub.task(attempts=3, backoff=Fixed(0.3))
    def flaky():
        trail.mark("try", current_job().attempt)
        raise ValueError("again")

    patient = hub.task(name="patient", backoff=Fixed(600), queue="slow")(lambda: 1 / 0)
    flaky.enqueue()
    workers.burst(hub, queues=["default"])
    first, second, third = trail.marks("try")
    assert [first.value, second.value, third.value] == [1, 2, 3]
    assert min(second.time - first.time, third.time - second.time) >= 0.3
    [job] = failed(hub)
    assert (job.attempts, job.last_error) == (3, "ValueError: again")
    assert 'raise ValueError("again")' in job.traceback

    patient.enqueue()
    worker = workers.start(hub)
    expect_stats(hub, "slow", scheduled=1)
    worker.kill()
    expect_stats(hub, "slow", scheduled=1)


def test_retry_abort_and_retry_on_decide_the_next_attempt(hub, workers, trail):
    errors = {"retry": Retry(delay=0.05), "abort": Abort("no"), "key": KeyError(), "os": OSError()}

    @hub.task(attempts=2, retry_on=LookupError)
    def throw(name):
        trail.mark("try", name)
        raise errors[name]

    hub.enqueue_many(throw.call(name) for name in errors)
    workers.burst(hub)
    assert sorted(trail.values("try")) == ["abort", "key", "key", "os", "retry", "retry"]
    failed(hub, 4)


def test_a_timeout_interrupts_the_task_and_is_a_failed_attempt(hub, workers, trail):
    @hub.task(timeout=0.2, attempts=2)
    def sleeper():
        try:
            time.sleep(3600)
        except Exception:
            trail.mark("caught")
        finally:
            trail.mark("finally")

    @hub.task(timeout=0.2, attempts=1)
    async def dreamer():
        try:
            await asyncio.sleep(3600)
        finally:
            trail.mark("finally")

    hub.enqueue_many([sleeper.call(), dreamer.call()])
    workers.burst(hub, kill_after=20)
    assert (len(trail.marks("finally")), trail.marks("caught")) == (3, [])
    assert len({mark.pid for mark in trail.marks("finally")}) == 1
    jobs = failed(hub, 2)
    assert {job.last_error for job in jobs} == {"Timeout: timed out after 0.2 s"}
    last_frames = [job.traceback.rpartition("File ")[2] for job in jobs]
    assert any("in sleeper" in frame for frame in last_frames)


def test_a_task_that_will_not_stop_is_killed_and_its_neighbour_is_not_charged(hub, workers, trail):
    @hub.task(timeout=0.3, attempts=1)
    def stubborn():
        trail.expect("neighbour")
        while True:
            try:
                time.sleep(3600)
            except BaseException:
                continue

    @hub.task(attempts=1)
    def neighbour():
        trail.mark("neighbour", current_job().attempt)
        if len(trail.marks("neighbour")) == 1:
            time.sleep(3600)

    neighbour.enqueue()
    worker = workers.start(hub, burst=True, threads=2, kill_after=0.2)
    trail.expect("neighbour")
    stubborn.enqueue()
    worker.join()
    assert trail.values("neighbour") == [1, 1]
    [job] = failed(hub)
    assert job.task.endswith("stubborn")
    assert "killed" in job.last_error


def test_a_job_that_keeps_killing_its_process_fails_alone(hub, workers, trail):
    @hub.task(attempts=1)
    def poison():
        print("last words")
        os.kill(os.getpid(), signal.SIGKILL)

    @hub.task(attempts=1)
    def innocent(n):
        time.sleep(0.05)
        trail.mark("done", n)

    hub.enqueue_many([innocent.call(0), innocent.call(1), poison.call(), innocent.call(2)])
    workers.burst(hub, threads=4)
    assert sorted(trail.values("done")) == [0, 1, 2]
    [job] = failed(hub)
    assert job.task.endswith("poison")
    assert (job.attempts, job.crashes) == (0, 3)
    assert "died under it 3 times" in job.last_error
    assert "SIGKILL" in job.last_error


def test_an_unknown_task_waits_uncharged_for_a_worker_that_has_it(make_hub, workers, trail):
    old, new = make_hub(), make_hub()
    known = old.task(name="known")(lambda: trail.mark("known"))
    fresh = new.task(name="os.system", attempts=1)(
        lambda _: trail.mark("new", current_job().attempt)
    )
    fresh.enqueue("false")
    known.enqueue()
    workers.burst(old)
    assert (len(trail.marks("known")), trail.marks("new")) == (1, [])
    workers.start(new)
    assert trail.expect("new")[0].value == 1


def test_an_undecodable_job_fails_at_once_with_its_body_kept(hub, make_hub, workers, trail):
    @hub.task(name="add")
    def add(a: int, b: int):
        trail.mark("sum", a + b)

    stranger = make_hub()
    for args in (["x", 1], [1], [1, 2]):
        stranger.call("add", args).enqueue()
    workers.burst(hub)
    assert trail.values("sum") == [3]
    jobs = failed(hub, 2)
    assert {(job.body, job.attempts) for job in jobs} == {(b'["x",1]', 1), (b"[1]", 1)}


def test_every_outcome_reaches_the_event_hooks(hub, workers, trail):
    hub.on_event(lambda event: 1 / 0)
    hub.on_event(lambda event: trail.mark("event", [event.task, event.outcome, event.state]))
    tasks = {
        "fine": lambda: None,
        "wrong": lambda: 1 / 0,
        "slow": lambda: time.sleep(3600),
        "deadly": lambda: os._exit(1),
    }
    for name, function in tasks.items():
        hub.task(name=name, attempts=1, timeout=0.2 if name == "slow" else None)(function).enqueue()
    hub.call("fine", expires=0).enqueue()
    workers.burst(hub)
    assert sorted(trail.values("event")) == [
        ["deadly", "crashed", "failed"],
        ["deadly", "crashed", "queued"],
        ["deadly", "crashed", "queued"],
        ["fine", "expired", "cancelled"],
        ["fine", "succeeded", "succeeded"],
        ["slow", "timeout", "failed"],
        ["wrong", "failed", "failed"],
    ]
