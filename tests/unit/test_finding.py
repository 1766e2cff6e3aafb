"""Tags, searches, totals and bulk actions, in the corners that need no server."""

import asyncio
from datetime import UTC, datetime

import pydantic
import pytest

from taskhub import Failure, Invalid, Snooze, State, Unavailable, current_job
from taskhub.backend import BATCH, Change
from taskhub.core import failures
from taskhub.features.tags import Tags
from taskhub.testing import Sandbox


def ids(jobs):
    return [job.id for job in jobs]


def keys(hub, prefix):
    return [key for key, _ in hub._app.connection.scan(prefix)]


def totals(hub):
    return [(group.task, group.error, group.count) for group in hub.failures()]


def fail_unseen(hub, count, error, task="old"):
    """Fail jobs as the released version does, with no entry in the index."""
    backend = hub._app.connection.backend
    hub.enqueue_many(hub.call(task, [n]) for n in range(count))
    while holds := backend.claim("default", BATCH, "token", 60).holds:
        for record in (hold.record for hold in holds):
            record.state, record.error = State.FAILED, Failure(error, "why")
            record.due = record.ended = record.started = backend.now()
            record.attempts = 1
        backend.settle(holds)


def forbid_reading(hub, monkeypatch):
    browse = hub._app.connection.backend.browse

    def only_one(queue, state, limit):
        assert limit == 1, "the jobs were read through"
        return browse(queue, state, limit)

    monkeypatch.setattr(hub._app.connection.backend, "browse", only_one)


def test_a_few_failures_are_found_by_index_among_thousands_of_others(hub, monkeypatch):
    fail_unseen(hub, 3, "Rare")
    fail_unseen(hub, 2100, "Common")
    assert totals(hub) == [("old", "Common", 2100), ("old", "Rare", 3)]
    hub.task(name="new", attempts=1, queue="other")(lambda: 1 / 0).enqueue()
    hub.run_pending()
    forbid_reading(hub, monkeypatch)
    rare = hub.jobs("failed", error_name="Rare")
    group = hub.failures()[1]
    assert (len(rare), group.last_at, group.queues) == (3, rare[0].ended_at, {"default": 3})
    assert (group.last_job, group.message) == (rare[0].id, "why")
    assert hub.count("failed", task="old") == hub.counts(task="old")["failed"] == 2103
    assert hub.retry(error_name="Common") == 2100
    assert totals(hub) == [("old", "Rare", 3), ("new", "ZeroDivisionError", 1)]


def test_large_totals_are_reused_only_while_nothing_changes(hub, monkeypatch):
    monkeypatch.setattr(failures, "_MANY", 0)
    fail_unseen(hub, 3, "A")
    assert totals(hub) == totals(hub) == [("old", "A", 3)]
    with monkeypatch.context() as patch:
        patch.setattr(hub._app.connection, "count_keys", None)
        assert totals(hub) == [("old", "A", 3)]
    assert hub.purge("failed", ids=ids(hub.jobs("failed"))[1:2]) == 1
    fail_unseen(hub, 1, "B")
    assert totals(hub) == [("old", "A", 2), ("old", "B", 1)]
    assert hub.failures("other") == []


def test_a_store_that_cannot_count_gives_the_same_answers(hub, monkeypatch):
    monkeypatch.setattr(hub._app.connection, "_counting", None)
    fail_unseen(hub, 3, "A")
    fail_unseen(hub, 2, "B")
    hub.task(name="fine", tags=["t"])(lambda: None).enqueue()
    hub.run_pending()
    assert totals(hub) == totals(hub) == [("old", "A", 3), ("old", "B", 2)]
    assert hub.counts(within=60) == dict.fromkeys(State, 0) | {"failed": 5, "succeeded": 1}
    assert hub.count(tag="t") == 1


def test_failures_are_true_on_a_server_that_refuses_writes(hub, monkeypatch):
    def refuse(changes):
        raise Unavailable("read only")

    fail_unseen(hub, 3, "A")
    monkeypatch.setattr(hub._app.connection.backend, "swap", refuse)
    assert totals(hub) == [("old", "A", 3)]
    assert len(hub.jobs("failed", error_name="A")) == 3


def test_a_damaged_or_stray_entry_is_put_right(hub):
    fail_unseen(hub, 2, "A")
    hub.failures()
    connection = hub._app.connection
    (key, value), _ = connection.scan("failed/")
    connection.store.swap([Change(key, value, b"\xc1"), Change(key + "x", None, value)])
    assert totals(hub) == [("old", "A", 2)]
    assert [value for _, value in connection.scan("failed/")] == [value, value]


def test_a_failed_group_and_a_refused_retry_stay_in_the_index(hub, monkeypatch):
    broken = hub.task(name="broken", attempts=1)(lambda: 1 / 0)
    hub.group([broken.call()]).enqueue()
    first = broken.using(unique=True).enqueue()
    hub.run_pending()
    broken.using(unique=True, delay=60).enqueue()
    assert not first.retry()
    monkeypatch.setattr(failures, "_recount", None)
    assert totals(hub) == [("broken", "ZeroDivisionError", 2), ("(group)", "ZeroDivisionError", 1)]
    assert hub.failures()[1].queues == {"": 1}
    assert hub.retry(task="(group)") == 1
    assert totals(hub) == [("broken", "ZeroDivisionError", 1)]


def test_a_search_reads_a_little_at_a_time_and_can_be_stopped(hub):
    hub.enqueue_many(hub.call("any", [f"user{n}"]) for n in range(2500))
    search = hub.search(search="USER1", keep=10)
    assert (search.advance(0), search.read, search.total, len(search.hits)) == (
        False,
        1000,
        2500,
        10,
    )
    assert asyncio.run(search.aadvance(60))
    assert (search.counts["queued"], len(search.hits)) == (1111, 10)
    assert hub.counts(search="user1", within=0)["queued"] is None
    with hub.search(search="x") as stopped:
        stopped.advance(0)
    with pytest.raises(Invalid, match="closed"):
        stopped.advance()


def test_a_search_sees_what_an_operator_is_shown_and_no_secret(hub):
    @hub.task(attempts=3)
    def work(text: object, password: pydantic.SecretStr | None = None):
        if text == "flaky" and current_job().attempt < 3:
            raise OSError(f"trouble {current_job().attempt}")

    quoted, flaky = work.enqueue({"say": 'a "b"\\c'}), work.enqueue("flaky")
    packed = work.using(codec="msgpack").enqueue("Straße")
    dated = work.enqueue(datetime(2031, 5, 6, tzinfo=UTC), pydantic.SecretStr("hunter2"))
    hub.run_pending()
    for text, expected in {
        '"b"\\c': [quoted],
        "STRASSE": [packed],
        "2031-05-06": [dated],
        "trouble 1": [flaky],
        "hunter2": [],
        "%": [],
    }.items():
        assert ids(hub.jobs(search=text)) == ids(expected), text


@pytest.mark.parametrize("codec", ["json", "msgpack"])
def test_a_search_finds_the_same_in_any_codec_and_nothing_of_its_syntax(hub, codec):
    hub.call("t", ["Ada", None, True, 1e-7], {"to": [41, 42]}, codec=codec).enqueue()
    shown = ["ada", "None", "True", "1e-07", "to", "42"]
    stored = ["null", "args", '"', "[", "41,42", ":"]
    assert [text for text in shown + stored if hub.count(search=text)] == shown


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda hub: hub.jobs(tags="a"), "did you mean 'tag'"),
        (lambda hub: hub.purge("failed", tag=""), "tag must be text"),
        (lambda hub: hub.purge("failed", search=""), "search must be some text"),
        (lambda hub: hub.cancel(error=""), "error must be some text"),
        (lambda hub: hub.retry(ids="abc"), "ids must be a list"),
        (lambda hub: hub.retry(ids=7), "ids must be a list"),
        (lambda hub: hub.cancel(), "say which jobs"),
        (lambda hub: hub.cancel(tag=None), "say which jobs"),
        (lambda hub: hub.cancel(state="failed"), "purge them instead"),
        (lambda hub: hub.call("a", tags="order:7"), "tags must be a list"),
        (lambda hub: hub.call("a", tags=["x" * 257]), "longer than the limit"),
        (lambda hub: hub.call("a", tags=list(map(str, range(33)))), "at most 32 tags"),
        (
            lambda hub: hub.task(name="a", tags=["{idd}"])(lambda id: 0).call(1),
            "names no parameter",
        ),
    ],
)
def test_what_is_wrong_is_refused(hub, call, message):
    with pytest.raises(Invalid, match=message):
        call(hub)


def test_no_ids_means_no_jobs(hub):
    job = hub.enqueue_many([hub.call("a"), hub.call("a")])[0]
    assert (
        hub.cancel(ids=[]) == hub.purge("queued", ids=[]) == hub.cancel("other", ids=[job.id]) == 0
    )
    assert hub.cancel(ids=[job.id, job.id, "gone", "\0"]) == 1


def test_cancelling_queued_jobs_spares_one_that_starts_meanwhile(hub):
    first, second = hub.enqueue_many([hub.call("a"), hub.call("a")])

    def start_first(job):
        return job.id != first.id or hub._app.connection.backend.claim("default", 1, "token", 60)

    assert hub.cancel(state="queued", where=start_first) == 1
    assert (first.status(), second.status()) == ("running", "cancelled")


def test_a_job_that_starts_as_it_is_cancelled_has_that_attempt(hub, monkeypatch):
    job, connection = hub.call("a").enqueue(), hub._app.connection
    seize = connection.store.seize

    def start_and_seize(*args):
        connection.backend.claim("default", 1, connection.token("there"), 60)
        return seize(*args)

    monkeypatch.setattr(connection.store, "seize", start_and_seize)
    assert job.cancel()
    assert [(each.outcome, each.worker) for each in job.info().history] == [("cancelled", "there")]


def test_a_bulk_cancel_takes_a_whole_line(hub):
    step = hub.task(name="step", ordered="{key}")(lambda key: None)
    hub.enqueue_many(step.call(key) for key in "aaaab")
    assert hub.cancel(search="a") == 4
    assert hub.run_pending() == 1


def test_later_steps_members_and_handlers_are_found_by_their_tags(hub):
    first = hub.task(name="first", tags=["first"])(lambda: 1)
    member = hub.task(name="member", tags=["n:{n}", "of:{last}"])(lambda last, n: n)
    broken = hub.task(name="broken", tags=["broken"], attempts=1)(lambda values: 1 / 0)
    alert = hub.task(name="alert", tags=["alert"])(lambda failure: None)
    group = hub.group([member.call(1), member.call(2)])
    job = first.call().then(group).then(broken).catch(alert).enqueue()
    hub.run_pending()
    assert ids(hub.jobs(tag="first")) == ids(hub.jobs(tag="broken")) == [job.id]
    assert [each.tags for each in hub.jobs(tag="n:2")] == [["n:2"]]
    assert [each.task for each in hub.jobs(tag="alert")] == ["alert"]


def test_a_debounced_job_has_the_tags_of_its_last_call_and_strays_are_swept(hub):
    index = hub.task(name="index", unique="{doc}", debounce=60, tags=["v:{v}"])(lambda doc, v: 0)
    job, _ = index.enqueue(1, 1), index.enqueue(1, 2)
    assert (hub.jobs(tag="v:1"), ids(hub.jobs(tag="v:2"))) == ([], [job.id])
    for left in (2, 1, 1):
        hub._app.features.get(Tags).maintain(None)
        assert len(keys(hub, "tag/")) == left


def test_entries_last_as_long_as_the_record(hub):
    work = hub.task(name="work", tags=["t"], keep=1000, attempts=1)(lambda by: 1 / by)
    with Sandbox(hub) as sandbox:
        work.using(keep=0).enqueue(1), work.enqueue(1), work.enqueue(0)
        sandbox.advance(900)
        assert len(keys(hub, "tag/")) == hub.count(tag="t") == 2
        sandbox.advance(101)
        assert len(keys(hub, "tag/")) == hub.count("failed", tag="t") == 1


def test_a_cancelled_member_that_runs_again_keeps_its_tag(hub):
    @hub.task(tags=["t"])
    def work():
        raise Snooze(10**6)

    with Sandbox(hub) as sandbox:
        group = hub.group([work.call()]).enqueue()
        assert hub.cancel(tag="t") == 1
        assert group.retry()
        sandbox.advance(2 * 86400)
        assert hub.count("scheduled", tag="t") == 1
