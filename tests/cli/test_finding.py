"""Finding jobs and acting on them from the command line."""

import io
import sqlite3
import subprocess
from contextlib import closing
from urllib.request import urlopen

import pytest

from taskhub import Hub
from taskhub.core.events import WorkerReport
from taskhub.features import presence


def test_failures_are_grouped_and_their_jobs_found_by_name_text_and_tag(sh, shop):
    shop.hub.enqueue_many(shop.divide.call(n, 0) for n in range(3))
    id = sh("enqueue", "shop.shout", "ada\x1b[2J", "--tag", "user:7", "--tag", "vip").out.strip()
    shop.hub.run_pending()
    groups = [(g["task"], g["error"], g["count"]) for g in sh("failures", "--json").json]
    assert groups == [("shop.divide", "ZeroDivisionError", 3), ("shop.shout", "ValueError", 1)]
    table = sh("failures").out
    assert (id in table, "\x1b" in table) == (True, False)
    for words in (["--tag", "vip"], ["--search", "ADA"], ["--error-name", "ValueError"]):
        assert sh("jobs", "--ids", *words).out.split() == [id]
    assert sh("jobs", "--count", "--search", "by zero").out == "3\n"
    page = sh("jobs", "--search", "by zero", "--offset", "1", "-n", "1")
    assert (len(page.out.splitlines()), "--offset 2" in page.err) == (2, True)
    assert sh("retry", "--tag", "user:7", "--json").json == {"retried": 1}
    shop.hub.run_pending()
    shown = sh("show", id).out
    assert ("user:7, vip" in shown, shown.count("\nfailed ")) == (True, 2)
    assert [each["outcome"] for each in sh("show", id, "--json").json["history"]] == ["failed"] * 2


def test_a_search_writes_its_hits_on_a_terminal(sh, hub):
    last = hub.enqueue_many(hub.call("any", [f"user{n}"]) for n in range(3))[-1]
    shown = sh.on_terminal("jobs", "--search", "user2")
    assert ("Searching" in shown, shown.count(last.id)) == (True, 1)


def test_show_has_the_results_of_finished_steps(sh, shop):
    job = shop.divide.call(7, 2).then(shop.divide.call(1, 0), pass_result=False).enqueue()
    shop.hub.run_pending()
    assert "3.5" in sh("show", job.id).out.partition("Finished steps")[2].splitlines()[2]


def test_a_waiting_job_says_why_and_can_be_run_now(sh, hub):
    id = sh("enqueue", "any", "--delay", "1h").out.strip()
    assert "waits for the end of its delay" in sh("jobs").out
    assert sh("run-now", id, "--json").json == {"ready": 1}
    assert "no worker serves the queue 'default'" in sh("run-now", id, code=1).err


def test_a_bulk_cancel_asks_first_with_the_true_count(sh, hub):
    hub.enqueue_many(hub.call("any", tags=[tag]) for tag in "aab")
    assert "give either ids" in sh("cancel", code=2).err
    assert "Cancel 2 matching jobs in all queues" in sh.run("cancel", "--tag", "a", code=1).err
    assert hub.count("queued") == 3
    assert sh("cancel", "--tag", "a", "--yes", "--json").json == {"cancelled": 2}
    assert sh("purge", "-s", "cancelled", "--tag", "a", "-y", "--json").json == {"purged": 2}


@pytest.mark.parametrize("command", ["cancel", "purge"])
def test_the_question_counts_committed_jobs_that_are_still_in_the_outbox(sh, monkeypatch, command):
    monkeypatch.setenv("TASKHUB_OUTBOX", "sqlite:///app.db")
    with Hub() as hub, closing(sqlite3.connect("app.db")) as db:
        hub.call("any").enqueue()
        hub.enqueue_many([hub.call("any"), hub.call("any")], transaction=db)
        db.commit()
        monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
        ran = sh(command, "--state", "queued", "--json")
        assert ("3 queued jobs in all queues" in ran.err, [*ran.json.values()]) == (True, [3])


def test_a_schedule_is_paused_run_and_resumed(sh, hub):
    hub.scheduler.add(hub.call("report"), every=600, id="daily")
    assert sh("schedules", "--pause", "daily").out == "Paused daily.\n"
    id = sh("schedules", "--run-now", "daily").out.strip()
    row = sh("schedules").out.splitlines()[1]
    assert ("paused" in row, f"queued {id}" in row) == (True, True)
    sh("schedules", "--resume", "daily")
    assert not sh("schedules", "--json").json[0]["paused"]
    sh("schedules", "--pause", "typo", code=4)
    sh("schedules", "--pause", "daily", "--resume", "daily", code=2)


def test_a_dead_worker_is_flagged(sh, hub, monkeypatch):
    hub._app.features.get(presence.Presence).on_worker_start(WorkerReport("w", ["q"], 1, 1))
    monkeypatch.setattr(presence, "_SILENCE", -1)
    assert sh("workers").out.splitlines()[1].split()[:2] == ["w", "dead"]
    assert (sh("workers", "--json").json, len(sh("workers", "--json", "--dead").json)) == ([], 1)


def test_metrics_are_served_with_no_worker_and_a_drained_queue_stays_at_zero(sh, hub):
    hub.queue("mail").put_many(range(3))
    queued = 'taskhub_jobs{queue="mail",state="queued"}'
    assert f"{queued} 3.0" in sh("metrics", "--once").out
    url = sh.start("metrics", "--port", "0", stdout=subprocess.PIPE).stdout.readline().split()[-1]

    def scrape():
        with urlopen(url, timeout=60) as response:
            return response.read().decode()

    sh.until(lambda: f"{queued} 3.0" in scrape())
    hub.purge("queued")
    hub.scheduler.add(hub.call("report"), every=0.01)
    sh.until(lambda: f"{queued} 0.0" in (text := scrape()) and "ready_chores 1.0" in text)
