import re
import threading
import time
from datetime import UTC, datetime

import pytest

from servers.redis import Redis
from taskhub import Activity, Hub, State
from taskhub.cli.output import note
from taskhub.core.events import Tally, WorkerReport
from taskhub.dashboard import Dashboard, charts, listing, text
from taskhub.features.presence import Presence
from taskhub.testing import Sandbox


def test_an_empty_hub_has_every_page(visitor):
    assert "No queue has jobs" in visitor.read("/")
    assert "Nothing has failed" in visitor.read("/failures")
    assert "No schedules" in visitor.read("/schedules")
    assert "No worker is alive" in visitor.read("/workers")
    for state in State:
        assert f"No {state} jobs" in visitor.read("/jobs", state=state)


def test_the_overview_counts_each_queue(hub, visitor):
    hub.queue("mail").put_many(range(3))
    hub.queue("crawl").put_many(range(2), delay=60)
    words = visitor.read("/")
    assert "Queued 3 Running 0 Scheduled 2 Failed 0" in words
    assert "mail no worker 3 0 0 0" in words
    assert "Queued 0 Running 0 Scheduled 2" in visitor.read("/", queue="crawl")


def test_activity_falls_into_columns():
    def bucket(ago, **queues):
        return Activity(datetime.fromtimestamp(time.time() - ago, UTC), queues)

    activity = [bucket(900, a=Tally(9)), bucket(-60, a=Tally(3, 1, 2.0), b=Tally(1, 0, 8.0))]
    history = charts.History(activity, charts.MINUTES)
    assert history.columns("a") == [*[charts.Column()] * 59, charts.Column(3, 1, 2.0)]
    assert history.columns(None)[-1].wait == 2.0
    assert sum(c.succeeded for c in charts.History(activity, charts.HOUR).columns("a")) == 12


def test_jobs_are_filtered_and_paged(hub, divide, visitor):
    hub.enqueue_many(divide.call(n) for n in range(60))
    hub.call("other", ["elsewhere"], queue="far").enqueue()
    assert "of 61" in visitor.read("/jobs")
    second = visitor.read("/jobs", task="divide", state="queued", offset=50)
    assert re.findall(r"divide (\d+) ", second) == [str(n) for n in range(50, 60)]
    assert "divide 0" not in visitor.read("/jobs", queue="far")
    assert "elsewhere" in visitor.read("/jobs", task="other", offset=500)


def test_failures_are_grouped_and_a_retry_takes_just_that_group(hub, divide, visitor):
    @hub.task(name="raise")
    def raise_(name, message):
        raise type(name, (Exception,), {})(message)

    group = [raise_.enqueue("Late", f"by {n} s") for n in range(5)]
    others = [raise_.enqueue("LateError", "Late"), divide.enqueue(1)]
    hub.run_pending()
    words = visitor.read("/failures")
    assert "5 jobs Late in raise" in words
    assert "7 jobs of 3 kinds" in words
    assert "1 job ZeroDivisionError in divide division by zero" in words
    visitor.press("Retry these", "/failures")
    assert "Retried 5 jobs" in visitor.finished()
    assert [job.status() for job in group + others] == 5 * ["queued"] + 2 * ["failed"]


def test_totals_groups_and_filters_are_true_beyond_what_a_list_holds(fail, visitor, monkeypatch):
    monkeypatch.setattr(listing, "SAMPLE", 10)
    fail("rare", 3)
    fail("common", 40)
    words = visitor.read("/failures")
    assert re.search("43 jobs of 2 kinds.* 40 jobs .* common .* 3 jobs ValueError in rare", words)
    assert "The list ends after the first 10 jobs" in visitor.read("/jobs", state="failed")
    words = visitor.read("/jobs", state="failed", task="rare", error="ValueError")
    assert sorted(re.findall(r"rare (\d)", words)) == ["0", "1", "2"]
    visitor.press("Retry all", "/jobs", state="failed", task="common")
    assert "Retried 40 jobs" in visitor.finished()


def test_the_tabs_count_what_the_filter_matches(hub, divide, visitor):
    def tabs(**query):
        words = visitor.read("/jobs", **query)
        counts = re.findall(rf"({'|'.join(['All', *map(str.title, State)])}) (\d+)", words)
        return {name: int(count) for name, count in counts if count != "0"}

    mine = divide.using(tags=["order:7"])
    mine.enqueue(1), mine.enqueue(1, 1), divide.enqueue(4242)
    hub.run_pending()
    mine.enqueue(4242), divide.using(queue="unserved").enqueue(1).cancel()
    assert tabs() == {"Queued": 1, "Failed": 2, "Succeeded": 1, "Cancelled": 1}
    assert tabs(tag="order:7") == {"All": 3, "Queued": 1, "Failed": 1, "Succeeded": 1}
    assert tabs(search="4242", state="failed") == {"All": 2, "Queued": 1, "Failed": 1}
    assert tabs(search="DIVISION", tag="order:7") == {"All": 1, "Failed": 1}


def test_a_cancelled_job_is_listed_though_no_worker_serves_its_queue(hub, visitor):
    hub.call("far.away", [1], queue="unserved").enqueue().cancel()
    assert "far.away 1 unserved" in visitor.read("/jobs", state="cancelled")


def test_a_chain_shows_the_results_of_its_finished_steps(hub, divide, visitor):
    job = divide.call(9, 2).then(divide).enqueue()
    hub.run_pending()
    assert re.search("succeeded divide .* → 4.5 failed divide", visitor.read("/job", id=job.id))


def test_a_long_retry_holds_up_no_page_and_starts_once(visit):
    go, retries = threading.Event(), []

    class Held(Hub):
        def retry(self, *args, **options):
            retries.append(go.wait())
            return super().retry(*args, **options)

    with Held("memory://") as hub:
        hub.queue("mail", attempts=1).put("hello")
        hub.queue("mail").claim().fail("no")
        visitor = visit(Dashboard(hub, authorize=lambda request: True))
        for _ in range(2):
            assert visitor.press("Retry all", "/failures").count("Retrying: 0 jobs so far") == 1
        assert "Nothing more was started" in visitor.press("Retry all", "/failures")
        go.set()
        assert "Retried 1 job." in visitor.finished()
    assert retries == [True]


def test_a_jobs_page_tells_its_story(hub, divide, visitor):
    failed, fine = divide.enqueue(6), divide.enqueue(6, b=4)
    hub.run_pending()
    words = visitor.read("/job", id=failed.id)
    for part in ["ZeroDivisionError division by zero", "return a / b", "Log dividing 6"]:
        assert part in words
    assert "Arguments 6 b=4 Result 1.5" in visitor.read("/job", id=fine.id)
    assert "queued again" in visitor.press("Retry", "/job", id=failed.id)
    assert "was cancelled" in visitor.press("Cancel", "/job", id=failed.id)
    assert failed.status() == "cancelled"


def test_a_workflow_is_a_tree_from_above_and_below(hub, divide, visitor):
    job = hub.group([divide.call(1, 1), hub.group([divide.call(2)])]).then(divide).enqueue()
    hub.run_pending()
    assert (
        "failed (group) 2 members succeeded divide 1, 1 → 1.0 failed (group) 1 member "
        "failed divide 2 then divide"
    ) in visitor.read("/job", id=job.id)
    assert "failed (group) 2 members failed (group) 1 member failed divide 2" in visitor.read(
        "/job", id=job.info().failure.job_id
    )


def test_a_failed_group_is_counted_found_and_retried(hub, divide, visitor):
    job = hub.group([divide.call(1)]).enqueue()
    hub.run_pending()
    words = visitor.read("/")
    assert "Failed 2 The failed jobs include 1 group" in words
    assert "Failed 1 Throughput" in visitor.read("/", queue="default")
    assert "Failed 2" in visitor.read("/jobs")
    assert job.id in visitor.get("/jobs", params={"state": "failed", "task": "(group)"}).text
    visitor.press("Retry all", "/jobs", state="failed", task="(group)")
    assert "Retried 1 job." in visitor.finished()
    assert [job.status(), job.members()[0].state] == ["running", "queued"]


def test_lists_have_a_heading_over_each_cell(hub, divide, visitor):
    divide.enqueue(1)
    hub.scheduler.add(divide.call(1), every=60)
    for page in ["/", "/jobs", "/schedules"]:
        head, row = re.findall(r"(?s)<tr[ >](.*?)</tr>", visitor.get(page).text)
        assert len(re.findall("<t[hd][ >]", head)) == row.count("<td") > 3


def test_a_large_group_is_paged(hub, divide, visitor):
    job = hub.group(divide.call(n) for n in range(70)).enqueue()
    words = visitor.read("/job", id=job.id, offset=50)
    assert re.findall(r"queued divide (\d+)", words) == [str(n) for n in range(50, 70)]


def test_a_dead_worker_is_flagged_and_serves_no_queue(hub, visitor):
    with Sandbox(hub) as sandbox:
        presence = hub._app.features.get(Presence)
        presence.on_worker_start(WorkerReport("killed", ["mail"], 1, 1))
        sandbox.advance(11)
        presence.on_worker_start(WorkerReport("alive", ["other"], 1, 1))
        hub.queue("mail").put(1)
        assert re.search("killed dead .* went silent .* alive idle", visitor.read("/workers"))
        assert re.search("1 worker went silent .* mail no worker", visitor.read("/"))


def test_schedules_come_soonest_first(hub, divide, visitor):
    hub.scheduler.add(divide.call(1), start=datetime(2099, 1, 2, tzinfo=UTC), id="a")
    hub.scheduler.add(divide.call(1), cron="30 2 * * *", tz="Europe/Berlin", id="b")
    expected = r"b 30 2 \* \* \* Europe/Berlin 0 .* a once .* 2099-01-02 00:00:00 UTC"
    assert re.search(expected, visitor.read("/schedules"))


@pytest.mark.parametrize(
    ("page", "status"),
    [
        *((page, 404) for page in ["/job?id=x", "/job", "/nowhere", "/static/x", "/count/x"]),
        *((page, 400) for page in ["/jobs?state=x", "/jobs?offset=x", "/count/retry"]),
    ],
)
def test_a_bad_request_gets_a_plain_page(visitor, page, status):
    response = visitor.get(page)
    assert response.status_code == status
    assert "<nav>" in response.text


def test_an_outage_is_a_plain_page_without_the_password(visit):
    with Redis(password="hunter2") as server, Hub(server.url) as hub:
        visitor = visit(Dashboard(hub, authorize=lambda request: True))
        assert "hunter2" not in visitor.get("/").text
        server.kill()
        response = visitor.get("/")
        assert response.status_code == 503
        assert "The backend is not answering" in response.text
        assert "hunter2" not in response.text
        server.start()
        assert "No queue has jobs" in visitor.read("/")


def test_a_jobs_text_loses_colours_passwords_and_excess():
    assert text.plain("\x1b[31mno\x1b[0m pg://app:p@ss@db/x a@b") == "no pg://app:***@db/x a@b"
    assert text.plain("pg://app:secret@db", 12) == "pg://app:***…"


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://example.com:8443?mail=a@b.com", None),
        ("https://example.com:8443/users/a@b.com", None),
        ("https://example.com?at=9:30&mail=a@b.com", None),
        ("http://[::1]:8443?mail=a@b.com", None),
        ("https://ada:pw@example.com?mail=a@b.com", "https://ada:***@example.com?mail=a@b.com"),
        ("redis://:1234@cache", "redis://:***@cache"),
        ("pg://app:12?x#y@z@db", "pg://app:***@db"),
        ("no redis://u:123?a=b@h today", "no redis://u:***@h today"),
        ("amqp://u:a/b@h/v", "amqp://u:***@h/v"),
        ("redis://u:hunter 2@h", "redis://u:***@h"),
        ("redis://h/0?password=pw&db=1", "redis://h/0?password=***&db=1"),
        ("https://u:123#pw@h", "https://u:***@h"),
        ('["https://a/b","redis://u:123?a=b@h"]', '["https://a/b","redis://u:***@h"]'),
        ("redis://u:one;token=two@three", "redis://***"),
    ],
)
def test_only_passwords_are_hidden_on_a_page_and_on_a_terminal(given, shown, capsys):
    note(given)
    assert text.plain(given) == capsys.readouterr().err.rstrip() == (shown or given)


@pytest.mark.parametrize(
    "given",
    [
        '["http://example.com:80","a@b.com"]',
        "no answer from http://api:8000, so a@b.com got no mail",
        "redis://h:6379 failed for a@b.com",
        "http://[::1]:8443 failed for a@b.com",
    ],
)
def test_a_page_leaves_an_address_that_follows_a_port(given):
    assert text.plain(given) == given


def test_a_page_leaves_the_values_that_follow_a_token():
    assert text.plain("['https://h/x?token=S','b']") == "['https://h/x?token=***','b']"


def test_a_terminal_hides_a_password_that_starts_like_a_port(capsys):
    note("https://u:123 SECRET@h/x")
    assert capsys.readouterr().err == "https://u:***@h/x\n"


@pytest.mark.parametrize("part", ["token", "token-", "a", "a:", "a@", "?a", ",a", "://", " "])
def test_a_long_text_that_only_looks_like_a_secret_is_read_to_its_end(part):
    long = f"redis://h?{part * 200_000}\n"
    assert text.plain(f"{long}pg://app:secret@db", 2 * len(long)).endswith("\npg://app:***@db")


def test_a_groups_message_that_is_cut_within_a_password_does_not_show_it(hub, visitor):
    mail = hub.queue("mail", attempts=1)
    mail.put(1)
    mail.claim().fail(f"{150 * 'x'} pg://app:{20 * 'secret'}@db")
    words = visitor.read("/failures")
    assert ("pg://app:***" in words, "secret" in words) == (True, False)


def test_a_password_in_long_bytes_is_hidden_wherever_a_line_would_end():
    for before in range(100):
        assert "pg://app:***@db" in text.pretty([b"x" * before + b" pg://app:secret@db"])


def test_bare_amqp_shows_what_exists_and_says_what_a_store_would_add(amqp_url, visit):
    options = {"namespace": f"bare-{time.time_ns()}", "attempts": 1}
    with Hub(amqp_url, **options) as app, Hub(amqp_url, **options) as hub:
        task = app.task(name="divide")(lambda n: print("dividing") or n / 0)
        job = task.enqueue(7)
        app.run_pending()
        app.scheduler.add(task.call(1), every=3600)
        visitor = visit(Dashboard(hub, authorize=lambda request: True))
        for page in ["/", "/workers", "/jobs?state=queued"]:
            assert "A store would add" in visitor.read(page)
        assert "Pause" not in visitor.read("/")
        assert "every 1 h" in visitor.read("/schedules")
        assert "divide 7" in visitor.read("/jobs")
        assert re.search("Arguments 7 Attempts .* Log dividing", visitor.read("/job", id=job.id))
        assert "1 job ZeroDivisionError in divide" in visitor.read("/failures")
        assert "divide 7" in visitor.read("/jobs", search="by zero")
        assert "queued again" in visitor.press("Retry", "/job", id=job.id)
        assert "with a store" in visitor.get("/job", params={"id": job.id}).text
        app.run_pending()
        assert "was deleted" in visitor.press("Delete", "/job", id=job.id)
        assert hub.failures() == []
