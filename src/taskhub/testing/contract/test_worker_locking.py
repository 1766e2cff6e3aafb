"""Leases and shutdown, with workers that are killed, frozen and told to stop."""

import ctypes
import signal
import subprocess
import time

from taskhub import current_job
from taskhub.testing.contract.harness import SHORT_LEASE, expect_stats, is_dead
from taskhub.testing.contract.kit import eventually


def test_a_lease_is_renewed_while_the_task_holds_the_gil(make_hub, workers, trail):
    hub = make_hub(lease=SHORT_LEASE)

    @hub.task
    async def hog():
        trail.mark("start")
        ctypes.PyDLL(None).sleep(int(2 * SHORT_LEASE))
        trail.mark("end")

    workers.start(hub)
    workers.start(hub)
    hog.enqueue()
    trail.expect("end")
    expect_stats(hub)
    assert len(trail.marks("start")) == 1


def test_a_killed_workers_job_runs_again_uncharged_and_nothing_outlives_it(
    make_hub, workers, trail
):
    hub = make_hub(lease=SHORT_LEASE)

    @hub.task(attempts=1)
    def work():
        if trail.marks("child"):
            return trail.mark("again", current_job().attempt)
        trail.mark("child", subprocess.Popen(["sleep", "600"]).pid)
        return ctypes.PyDLL(None).sleep(600)

    work.enqueue()
    first = workers.start(hub)
    [child] = trail.expect("child")
    first.kill()
    eventually(lambda: is_dead(child.pid) and is_dead(child.value), promise="runners die too")
    workers.start(hub)
    assert trail.expect("again")[0].value == 1
    expect_stats(hub)


def test_a_frozen_workers_outcome_is_rejected(make_hub, workers, trail):
    hub = make_hub(lease=SHORT_LEASE)

    @hub.task(attempts=1)
    def work():
        trail.mark("start")
        if len(trail.marks("start")) == 1:
            trail.block("thawing")
            raise RuntimeError("from the frozen one")
        trail.block()

    work.enqueue()
    frozen = workers.start(hub)
    trail.expect("start")
    frozen.signal(signal.SIGSTOP)
    workers.start(hub)
    trail.expect("start", 2)
    trail.mark("thawing")
    frozen.signal(signal.SIGCONT)
    frozen.stop()
    expect_stats(hub, running=1)
    trail.mark("go")
    expect_stats(hub)


def test_sigterm_lets_the_running_job_end_and_claims_no_more(hub, workers, trail):
    fast = hub.task(name="fast")(lambda: None)

    @hub.task
    def slow():
        trail.mark("start")
        trail.block()
        trail.mark("end")

    hub.enqueue_many([fast.call()] * 50 + [slow.call()] * 6)
    worker = workers.start(hub)
    trail.expect("start")
    worker.signal(signal.SIGTERM)
    expect_stats(hub, running=1, queued=5)
    trail.mark("go")
    worker.join()
    assert len(trail.marks("end")) == 1
    expect_stats(hub, queued=5)


def test_what_outlasts_the_grace_is_handed_back_uncharged(hub, workers, trail):
    @hub.task(attempts=1)
    def endless():
        trail.mark("start", [current_job().attempt, current_job().delivery["redelivered"]])
        try:
            time.sleep(3600)
        finally:
            trail.mark("finally")

    endless.enqueue()
    worker = workers.start(hub, grace=0.1, kill_after=20)
    trail.expect("start")
    worker.stop()
    assert len(trail.marks("finally")) == 1
    expect_stats(hub, queued=1)

    worker = workers.start(hub, grace=3600)
    assert trail.expect("start", 2)[1].value == [1, False]
    worker.signal(signal.SIGTERM)
    worker.signal(signal.SIGINT)
    worker.join()
    expect_stats(hub, queued=1)


def test_workers_stopped_in_mid_stream_lose_nothing_and_repeat_nothing(hub, workers, trail):
    note = hub.task(name="note", attempts=1)(lambda n: trail.mark("ran", n))
    hub.enqueue_many(note.call(n) for n in range(200))
    for count in (1, 50):
        pair = [workers.start(hub, threads=2), workers.start(hub)]
        trail.expect("ran", count)
        for worker in pair:
            worker.stop()
    workers.burst(hub)
    assert sorted(trail.values("ran")) == list(range(200))
