"""What is particular to MongoDB: its documents, its query plans, and lost replies."""

import math
import secrets
import threading
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from functools import partial
from itertools import islice

import pytest
from pymongo import MongoClient

from servers.mongo import Mongo
from taskhub.backend import (
    FORMAT,
    PAGE_BYTES,
    Change,
    Counts,
    FormatError,
    Record,
    State,
    Unavailable,
)
from taskhub.errors import Failure
from taskhub.testing.contract.kit import changed, done, eventually, ids
from taskhub_mongo import MongoDB, parallel


@pytest.fixture(scope="module")
def server():
    """Not the shared one, since these tests switch on fail points and the profiler."""
    with Mongo(ttlMonitorSleepSecs=1) as server:
        yield server


@pytest.fixture
def name():
    return f"t{secrets.token_hex(4)}"


@pytest.fixture
def db(server):
    with MongoClient(server.url) as client:
        yield client.get_default_database()


@pytest.fixture
def connect(server, name):
    with ExitStack() as stack:
        yield lambda url=server.url, name=name: stack.enter_context(closing(MongoDB(url, name)))


@pytest.fixture
def store(connect):
    store = connect()
    store.now()
    return store


def jobs(count, prefix="j", **fields):
    return [Record(f"{prefix}{i:05}", "q", **fields) for i in range(count)]


def around_next(store, method, before=lambda: None, after=lambda: None):
    """Time a fault to one write of jobs, which still goes to the server."""
    real, pending = getattr(store._connection.jobs, method), [True]

    def write(*args, **options):
        if not (pending and pending.pop()):
            return real(*args, **options)
        before()
        result = real(*args, **options)
        after()
        return result

    setattr(store._connection.jobs, method, write)


def lose_reply(store, method):
    def break_connection():
        admin = store._connection.jobs.database.client.admin
        fault = {"failCommands": ["ping"], "closeConnection": True}
        admin.command("configureFailPoint", "failCommand", mode={"times": 1}, data=fault)
        admin.command("ping")

    around_next(store, method, after=break_connection)


def test_a_job_is_a_readable_document(store, db, name):
    def read(*fields):
        return [db[f"{name}_jobs"].find_one("a")[field] for field in fields]

    body = '{"$set": {"a.b": "é"}}'
    store.put([Record("a", "$q.r", task="shop.report", body=body.encode(), priority=3)])
    assert read("task", "queue", "state", "priority") == ["shop.report", "$q.r", "queued", 3]
    [hold] = store.claim("$q.r", 1, "$token", 60).holds
    assert read("state", "token") == ["running", "$token"]
    store.settle([changed(hold, state=State.FAILED, due=1.0, error=Failure("KeyError", "$x"))])
    assert read("state", "error", "body") == ["failed", "KeyError: $x", body]


def test_documents_that_are_not_records_do_not_stop_a_claim(store, db, name):
    place = {"queue": "q", "rank": 11, "at": 0}
    db[f"{name}_jobs"].insert_many(
        [{"_id": "a", "body": "hello", **place}, {"_id": "b", "record": b"\xc1", **place}]
    )
    store.claim("q", 5, "lapsing", 0)
    plain, damaged = (hold.record for hold in store.claim("q", 5, "t", 60).holds)
    assert (plain.task, plain.body, damaged.body) == ("", b"hello", b"\xc1")


def test_the_url_names_the_database_and_the_namespace_the_collections(server, db, connect):
    url = server.url.replace("/taskhub", "/shop")
    connect(url, "system..a.").swap([Change("k", None, b"v")])
    assert set(db.client.shop.list_collection_names()) == {
        "taskhub_format",
        *(f"system~~a~_{kind}" for kind in ("jobs", "keys", "signals")),
    }


@pytest.mark.parametrize("level", ["majority", "linearizable", "snapshot"])
def test_reads_see_the_latest_writes_whatever_the_url_asks(server, db, name, connect, level):
    store = connect(f"{server.url}?readConcernLevel={level}")
    store.put(jobs(2))
    db.command("profile", 2)
    try:
        assert ids(store.claim("q", 2, "t", 60).holds) == ids(jobs(2))
    finally:
        db.command("profile", 0)
    reads = db.system.profile.find({"ns": f"{db.name}.{name}_jobs", "op": "query"})
    assert {read["command"]["readConcern"]["level"] for read in reads} == {"local"}


def test_a_refused_put_is_not_blamed_on_a_harmless_duplicate(store, db, name):
    store.put(jobs(1))
    db.command("collMod", f"{name}_jobs", validator={"task": ""})
    with pytest.raises(Unavailable, match="failed validation"):
        store.put([*jobs(1), *jobs(1, "other", task="refused")])


def test_a_newer_format_is_refused_and_left_alone(store, db, name, connect):
    assert db.taskhub_format.find_one(name)["format"] == FORMAT
    db.taskhub_format.update_one({"_id": name}, {"$inc": {"format": 1}})
    with pytest.raises(FormatError, match="upgrade taskhub"):
        connect().put(jobs(1))
    assert db[f"{name}_jobs"].find_one() is None


def test_an_open_store_notices_a_newer_format_when_it_reads_the_time(store, db, name):
    db.taskhub_format.update_one({"_id": name}, {"$inc": {"format": 1}})
    with pytest.raises(FormatError, match="upgrade taskhub"):
        store.now()


def test_no_query_reads_past_its_batch_however_many_jobs_are_scheduled(store, db, name):
    now = store.now()
    for priority in range(-2, 3):
        store.put(jobs(1000, f"later{priority}", due=now + 3600 + priority, priority=priority))
    store.put(jobs(500, priority=-1))
    db.command("profile", 2)
    holds = store.claim("q", 10, "a", 60).holds
    store.extend(holds, 60)
    store.extend(holds, 60, save=True)
    store.settle([*map(done, holds[:5]), *(changed(h, state=State.FAILED) for h in holds[5:9])])
    store.extend(holds[9:], 0)
    assert store.claim("q", 10, "b", 60).holds[0].record.lapses == 1
    assert store.claim("q", 1, "lone", 60).holds
    store.seize("q", ids(holds), [State.FAILED, State.QUEUED], "c", 60)
    store.lookup(ids(holds))
    for state in State:
        list(islice(store.browse("q", state, 10), 3))
    assert store._jobs.next_due("q", now + 100) == now + 3598
    db.command("profile", 0)

    # The profiler holds the plan and the cost of each statement, as `explain` would give them.
    statements = list(db.system.profile.find({"ns": f"{db.name}.{name}_jobs"}))
    assert {statement["op"] for statement in statements} == {"query", "update", "remove", "command"}
    for statement in statements:
        assert statement["planSummary"].startswith("IXSCAN"), statement
        assert not statement.get("hasSortStage"), statement
        assert statement["keysExamined"] <= 30, statement
        if statement["op"] == "query":
            query = {key: statement["command"].get(key) for key in ("filter", "sort", "hint")}
            query = {key: value for key, value in query.items() if value}
            plan = db.command(
                "explain", {"find": f"{name}_jobs", **query}, verbosity="queryPlanner"
            )
            assert "IXSCAN" in str(plan["queryPlanner"]["winningPlan"])
            assert "SORT" not in str(plan["queryPlanner"]["winningPlan"])


@pytest.mark.parametrize("state", [State.QUEUED, State.SCHEDULED, State.FAILED])
def test_a_late_page_reads_no_more_than_the_first(store, db, name, state):
    due = store.now() + 3600 if state is State.SCHEDULED else 1.0
    records = [*jobs(150, "a", due=due, priority=1), *jobs(150, "b", due=due)]
    store.put(records)
    if state is State.FAILED:
        store.settle([changed(hold, state=state) for hold in store.claim("q", 300, "t", 60).holds])
        records.reverse()
    db.command("profile", 2)
    listed = [record.id for page in store.browse("q", state, 40) for record in page]
    db.command("profile", 0)
    assert listed == ids(records)
    statements = list(db.system.profile.find({"ns": f"{db.name}.{name}_jobs"}))
    assert sum(statement["keysExamined"] for statement in statements) < 350


def test_a_few_large_jobs_are_found_without_reading_all_that_are_asked_for(store, db, name):
    large = jobs(20, "large", body=bytes(PAGE_BYTES // 2), codec="bytes")
    store.put([*large[:5], *jobs(50)])
    for start in range(5, 20, 5):
        store.put(large[start : start + 5])
    asked = [*ids(jobs(50)), "unknown", *reversed(ids(large))]
    assert [record.id if record else "unknown" for record in store.lookup(asked)] == asked[:53]
    db.command("profile", 2)
    assert ids(store.lookup(asked[51:])) == asked[51:53]
    db.command("profile", 0)
    statements = db.system.profile.find({"ns": f"{db.name}.{name}_jobs"})
    assert sum(statement["responseLength"] for statement in statements) < 20 * PAGE_BYTES // 2


def test_counts_read_no_document(store, db, name):
    store.put([*jobs(50), *jobs(20, "later", due=store.now() + 3600, priority=2)])
    db.command("profile", 2)
    assert store.counts() == {"q": Counts(queued=50, scheduled=20)}
    db.command("profile", 0)
    statements = db.system.profile.find({"ns": f"{db.name}.{name}_jobs"})
    assert {statement["docsExamined"] for statement in statements} == {0}


def test_leases_follow_the_servers_clock(store, monkeypatch):
    true = time.time
    store.put(jobs(1))
    monkeypatch.setattr(time, "time", lambda: true() - 3600)
    holds = store.claim("q", 1, "a", 60).holds
    monkeypatch.setattr(time, "time", lambda: true() + 3600)
    assert abs(store.now() - true()) < 60
    assert store.claim("q", 1, "b", 60).holds == []
    assert store.settle([done(hold) for hold in holds]) == [True]


def test_a_put_sent_again_after_a_lost_reply_makes_no_second_job(store):
    lose_reply(store, "insert_many")
    with pytest.raises(Unavailable):
        store.put(jobs(3))
    store.claim("q", 1, "t", 60)
    store.put(jobs(4))
    assert store.counts() == {"q": Counts(queued=3, running=1)}


def test_a_claim_and_a_settle_are_read_back_after_a_lost_reply(store):
    store.put(jobs(5))
    lose_reply(store, "update_many")
    holds = store.claim("q", 4, "t", 60).holds
    assert ids(holds) == ids(jobs(4))
    lose_reply(store, "delete_many")
    assert store.settle([done(hold) for hold in holds[:2]]) == [True, True]
    lose_reply(store, "update_many")
    assert store.settle([changed(hold, state=State.FAILED) for hold in holds[2:]]) == [True, True]
    assert store.counts() == {"q": Counts(queued=1, failed=2)}


def test_a_claim_of_one_is_read_back_after_a_lost_reply(store):
    store.put(jobs(2))
    lose_reply(store, "find_one_and_update")
    assert ids(store.claim("q", 1, "t", 60).holds) == ids(jobs(1))
    assert store.counts() == {"q": Counts(queued=1, running=1)}


def test_a_lost_reply_does_not_let_an_expired_lease_jump_the_queue(store):
    store.put(jobs(1, "old"))
    store.extend(store.claim("q", 1, "dead", 60).holds, 0)
    store.put(jobs(1, "urgent", priority=1))
    lose_reply(store, "find_one_and_update")
    with pytest.raises(Unavailable):
        store.claim("q", 1, "t", 60)
    found = [store.claim("q", 1, "t", 60).holds[0].record for _ in range(2)]
    assert [(record.priority, record.lapses) for record in found] == [(1, 0), (0, 1)]


def test_a_claim_that_loses_its_whole_batch_takes_the_next(store, connect):
    store.put(jobs(4))
    around_next(store, "update_many", lambda: connect().claim("q", 2, "rival", 60))
    assert ids(store.claim("q", 2, "t", 60).holds) == ids(jobs(4))[2:]
    assert store.scan("", "", 10) == [], "the turn that it booked shows up as a key"


def test_a_claim_passes_a_worker_that_died_in_line_and_then_takes_a_share(store, db, name):
    store.put(jobs(320))
    assert len(store.claim("q", 100, "first", 60).holds) == 100
    keys, line = db[f"{name}_keys"], {"_id": {"claims": "q"}}
    keys.insert_one({**line, "line": ["dead"], "expires": datetime(2100, 1, 1, tzinfo=UTC)})
    store._jobs._turns._in_line_until["q"] = math.inf  # however slow this machine is
    assert ids(store.claim("q", 1000, "second", 60).holds) == ids(jobs(300))[100:]
    assert not (keys.find_one(line) or {}).get("line")


def test_a_batch_in_portions_is_read_back_after_one_lost_reply(store):
    store.put(jobs(120))
    lose_reply(store, "update_many")
    holds = store.claim("q", 120, "t", 60).holds
    assert ids(holds) == ids(jobs(120))
    lose_reply(store, "update_many")
    assert store.settle([changed(hold, state=State.FAILED) for hold in holds]) == [True] * 120
    assert store.counts() == {"q": Counts(failed=120)}


def test_an_interrupt_in_one_portion_is_not_lost_behind_the_failure_of_another():
    caller, both, failed = threading.current_thread(), threading.Barrier(2), []

    def write(portion):
        if threading.current_thread() is not caller:
            failed.append(threading.current_thread())
            both.wait()
            raise Unavailable("down")
        both.wait()
        failed[0].join()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        parallel.total(write, ["a", "b"])


def test_a_batch_fails_if_any_of_its_portions_is_refused(store, db, name):
    store.put(jobs(120))
    holds = [changed(hold, state=State.FAILED) for hold in store.claim("q", 120, "t", 60).holds]
    db.command("collMod", f"{name}_jobs", validator={"_id": {"$ne": holds[70].record.id}})
    with pytest.raises(Unavailable, match="failed validation"):
        store.settle(holds)


def test_a_claim_never_returns_a_record_that_was_rewritten_under_it(store, connect):
    def rival():
        other = connect()
        other.settle([changed(other.claim("q", 1, "rival", 60).holds[0], task="second step")])

    store.put(jobs(1, task="first step"))
    around_next(store, "update_many", rival)
    assert store.claim("q", 2, "t", 60).holds[0].record.task == "second step"


def test_a_claim_of_one_puts_expired_leases_back_in_their_places_first(store):
    store.put(jobs(2, "old"))
    store.extend(store.claim("q", 2, "dead", 60).holds, 0)
    store.put(jobs(1, "urgent", priority=1))
    found = [store.claim("q", 1, "t", 60).holds[0].record for _ in range(3)]
    assert [(r.id, r.lapses) for r in found] == [
        ("urgent00000", 0),
        ("old00000", 1),
        ("old00001", 1),
    ]


def test_a_job_seized_during_a_settle_is_not_settled(store, connect):
    store.put(jobs(2))
    holds = [changed(hold, state=State.FAILED) for hold in store.claim("q", 2, "t", 60).holds]
    seize = partial(connect().seize, "q", ids(holds[:1]), [State.RUNNING], "rival", 60)
    around_next(store, "update_many", seize)
    assert store.settle(holds) == [False, True]


def test_ended_jobs_and_dead_keys_are_freed(store, db, name):
    store.put(jobs(3))
    a, b, c = store.claim("q", 3, "t", 60).holds
    now = store.now()
    store.settle(
        [
            changed(a, state=State.SUCCEEDED, due=now),
            changed(b, state=State.SUCCEEDED, due=now + 3600),
            changed(c, state=State.FAILED, due=now),
        ]
    )
    store.swap([Change("expired", None, b"", now), Change("removed", None, b"")])
    store.swap([Change("removed", b"", None), Change("kept", None, b"")])
    eventually(lambda: db[f"{name}_jobs"].distinct("_id"), ids([b, c]))
    eventually(lambda: db[f"{name}_keys"].distinct("_id"), ["kept"])


def test_listeners_wake_when_a_signals_cover_ends_even_if_they_came_after_it(connect, db, name):
    with closing(connect().listen(["q"])) as early:
        over = time.monotonic() + 0.5
        db[f"{name}_signals"].insert_one({"topics": ["q"], "cover": 0.5})
        with closing(connect().listen(["q"])) as late:
            for listener in (early, late):
                eventually(lambda listener=listener: listener.wait(1) and time.monotonic() >= over)


def test_a_dropped_database_is_set_up_again(server, db, connect):
    store = connect(server.url.replace("/taskhub", "/dropped"))
    store.now()
    db.client.drop_database("dropped")
    store.put(jobs(1))
    with pytest.raises(Unavailable, match="index"):
        store.claim("q", 1, "t", 60)
    with closing(store.listen(["q"])):
        assert len(store.claim("q", 1, "t", 60).holds) == 1


def test_a_crash_loses_no_confirmed_job_and_listeners_carry_on(server, store):
    with closing(store.listen(["q", "quiet"])) as listener:
        store.put(jobs(3))
        server.kill()
        server.start()
        eventually(lambda: "quiet" in listener.wait(1))
        assert store.counts() == {"q": Counts(queued=3)}
