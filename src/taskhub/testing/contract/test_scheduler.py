"""Schedules fire once for each tick, on any number of workers."""

from datetime import UTC, datetime, timedelta

import pytest

from taskhub.testing.contract.harness import expect_stats, run_until
from taskhub.testing.contract.kit import eventually

pytestmark = pytest.mark.usefixtures("table")

HOUR = timedelta(hours=1)


def ids(hub):
    return [schedule.id for schedule in hub.scheduler.list()]


def test_each_tick_makes_one_job_however_many_workers_there_are(hub, workers, trail):
    note = hub.task(name="note")(lambda name: trail.mark(name))
    for _ in range(4):
        workers.start(hub)
    start = datetime.now(UTC) + timedelta(seconds=0.3)
    hub.scheduler.add(note.call("tick"), start=start, every=0.2, repeats=5, catch_up=True)
    hub.scheduler.add(hub.call("note", ["once"]), start=start)
    trail.expect("tick", 5)
    trail.expect("once")
    eventually(lambda: ids(hub), [], promise="a finished schedule goes")
    expect_stats(hub)
    times = sorted(mark.time for mark in trail.marks("tick"))
    assert (len(times), len(trail.marks("once"))) == (5, 1)
    assert all(time >= start.timestamp() + 0.2 * n for n, time in enumerate(times))


def test_missed_ticks_run_once_unless_they_are_to_be_caught_up(hub):
    ran = []
    note = hub.task(name="note")(lambda name: ran.append(name))
    start = datetime.now(UTC).replace(microsecond=0) - 2.5 * HOUR
    hub.scheduler.add(note.call("once"), start=start, every=HOUR, id="a")
    hub.scheduler.add(note.call("each"), start=start, every=HOUR, catch_up=True, id="b")
    run_until(hub, lambda: len(ran) >= 4)
    assert sorted(ran) == ["each", "each", "each", "once"]
    assert [schedule.next_run for schedule in hub.scheduler.list()] == [start + 3 * HOUR] * 2


def test_schedules_are_listed_replaced_and_removed_from_any_process(hub, make_hub):
    other, call = make_hub(), hub.call("digest")
    assert hub.scheduler.add(call, every=HOUR, id="digest") == "digest"
    [before] = other.scheduler.list()
    hub.scheduler.add(call, every=HOUR, id="digest")
    assert other.scheduler.list() == [before]
    hub.scheduler.add(call, cron="30 2 * * *", tz="Asia/Tokyo", id="digest")
    [after] = other.scheduler.list()
    assert (after.next_run.hour, after.next_run.minute) == (17, 30)
    assert other.scheduler.remove("digest")
    assert not hub.scheduler.remove("digest")
    assert ids(hub) == []


def test_a_removed_schedule_fires_no_more(hub):
    ran = []
    note = hub.task(name="note")(lambda name: ran.append(name))
    now = datetime.now(UTC)
    hub.scheduler.remove(hub.scheduler.add(note.call("removed"), start=now))
    hub.scheduler.add(note.call("kept"), start=now + timedelta(seconds=0.2))
    run_until(hub, lambda: ran)
    assert ran == ["kept"]


def test_a_schedule_goes_on_when_its_pending_job_is_purged(hub):
    hub.scheduler.add(hub.call("note", queue="unserved"), every=0.1)
    for _ in range(2):
        eventually(lambda: (hub.run_pending(["default"]), hub.purge("queued", "unserved"))[1])
    assert len(ids(hub)) == 1


def test_a_tick_can_be_skipped_while_the_last_job_has_not_ended(hub, store):
    hub.scheduler.add(hub.call("note", queue="unserved"), every=0.05, overlap=False)
    ticks = set()

    def tick():
        hub.run_pending(["default"])
        ticks.add(hub.scheduler.list()[0].next_run)
        return len(ticks) > 3

    for runs in (1, 2):
        ticks.clear()
        eventually(tick)
        [job] = hub.jobs("queued")
        assert hub.scheduler.list()[0].runs == runs
        assert hub.job(job.id).cancel()


def test_schedules_in_code_follow_the_newest_code_through_a_rolling_deploy(make_hub, workers):
    old, new = make_hub(), make_hub()
    old.task(name="changed", every=HOUR)(lambda: None)
    old.task(name="deleted", cron="@daily")(lambda: None)
    new.task(name="changed", every=2 * HOUR)(lambda: None)
    old.scheduler.add(old.call("changed"), every=HOUR, id="by hand")
    workers.burst(old)
    assert ids(old) == ["by hand", "changed", "deleted"]
    for hub in (new, old):
        workers.burst(hub)
        periods = {schedule.id: schedule.every for schedule in hub.scheduler.list()}
        assert periods == {"by hand": 3600, "changed": 7200}
