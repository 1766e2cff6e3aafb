"""`ordered` and `fair`, and what they mean beside other options."""

import time

import pytest

from taskhub import Abort, Fixed, Hub, Invalid, Unavailable, current_job
from taskhub.core.claim import Claimer
from taskhub.core.rules import lifecycle
from taskhub.core.settle import settle
from taskhub.core.submit import Submission
from taskhub.features.lines import InLines, joining, line
from taskhub.testing import Sandbox
from taskhub.testing.contract.kit import LONG, PATIENCE
from taskhub.testing.contract.test_keys import left_of_keys


@pytest.fixture
def box():
    with Sandbox(Hub(backoff=Fixed(60))) as box:
        yield box


@pytest.fixture
def ran():
    return []


@pytest.fixture
def step(box, ran):
    @box.hub.task(ordered="{key}")
    def step(key, name, failures=0):
        ran.append(name)
        if failures < 0:
            raise Abort
        if current_job().attempt <= failures:
            raise RuntimeError

    return step


def test_a_front_that_backs_off_holds_up_its_own_key_only(box, step, ran):
    step.enqueue("a", "front", 1)
    behind = step.using(priority=10).enqueue("a", "behind")
    step.enqueue("b", "other")
    box.advance(59)
    assert ran == ["front", "other"]
    assert behind.status() == "scheduled"
    assert behind.info().waiting_for == "earlier jobs in the ordered line of its key 'a'"
    box.advance(2)
    assert ran[2:] == ["front", "behind"]
    assert left_of_keys(box.hub) == []


def test_a_job_that_fails_expires_or_is_cancelled_lets_the_next_go(box, step, ran):
    failed = step.enqueue("a", "fails", -1)
    step.using(expires=0).enqueue("a", "expires")
    cancelled = [step.enqueue("a", "cancelled") for _ in range(100)]
    step.using(keep=0).enqueue("a", "forgotten")
    step.enqueue("a", "last", 1)
    for job in cancelled:
        job.cancel()
    box.advance(1)
    assert failed.retry()
    box.advance(60)
    assert ran == ["fails", "forgotten", "last", "last", "fails"]


@pytest.mark.parametrize("option", ["ordered", "fair"])
def test_counts_and_purge_see_a_line_and_leave_nothing_of_it(box, option):
    work = box.hub.task(name="work", **{option: "one"})(lambda: "ran")
    box.hub.enqueue_many([work.call()] * 2500)
    assert box.hub.stats()["default"].total == 2500
    assert box.hub.purge(state="scheduled") + box.hub.purge(state="queued") == 2500
    assert left_of_keys(box.hub) == []
    job = work.enqueue()
    box.advance(0)
    assert job.result(0) == "ran"


@pytest.mark.parametrize("option", ["ordered", "fair"])
def test_a_backlog_on_one_key_is_not_in_the_queue(box, option):
    work = box.hub.task(name="work", **{option: "{key}"})(lambda key: None)
    box.hub.enqueue_many([work.call("x" * 10_000)] * 100)
    for _ in range(100):
        work.enqueue("x" * 10_000)
    work.enqueue("other")
    assert box.hub.stats()["default"].queued == 2
    assert box.advance(0) == 201


def test_a_delayed_job_joins_its_line_when_it_is_due(box, step, ran):
    step.using(delay=30).enqueue("a", "delayed")
    step.enqueue("a", "front", 1)
    step.enqueue("a", "second")
    box.advance(40)
    step.enqueue("a", "last")
    box.advance(30)
    assert ran == ["front", "front", "second", "delayed", "last"]


def test_a_job_that_came_due_with_no_worker_is_ahead_of_a_later_one(box, step, ran):
    box.hub.queue("default").pause()
    for name, delay in (("second", 20), ("first", 10), ("last", 40)):
        step.using(delay=delay, priority=delay // 10).enqueue("a", name)
    step.using(delay=5).enqueue("a", "cancelled").cancel()
    box.advance(30)
    step.using(priority=10).enqueue("a", "third")
    box.hub.queue("default").resume()
    box.advance(30)
    assert (ran, left_of_keys(box.hub)) == (["first", "second", "third", "last"], [])


def test_tasks_with_the_same_key_share_a_line_across_queues(box, step, ran):
    other = box.hub.task(name="other", queue="a-first", ordered="{id}")(lambda id: ran.append(id))
    step.enqueue(7, "step", 1)
    other.enqueue(7)
    box.advance(61)
    assert ran == ["step", "step", 7]


def test_ordered_keys_take_turns(box, step, ran):
    box.hub.enqueue_many([step.call("a", "a")] * 5)
    step.enqueue("b", "b")
    box.advance(0)
    assert ran.index("b") == 1


def test_a_chain_is_in_a_line_for_as_long_as_its_steps_have_the_key(box, step, ran):
    elsewhere = step.using(ordered=None, delay=10)
    chain = step.call("a", 1).then(step.call("a", 2), pass_result=False)
    chain = chain.then(elsewhere.call("a", 4), pass_result=False)
    chain.then(step.call("a", 5), pass_result=False).enqueue()
    step.enqueue("a", 3)
    box.advance(11)
    assert ran == [1, 2, 3, 4, 5]
    assert left_of_keys(box.hub) == []


def test_the_members_of_a_group_join_in_order(box, step, ran):
    members = [step.using(priority=n % 5).call("a", n) for n in range(40)]
    job = box.hub.group(members).enqueue()
    box.advance(1)
    assert (ran, job.status()) == ([*range(40)], "succeeded")


def test_a_duplicate_takes_no_place(box, step, ran):
    once = step.using(unique="{name}")
    jobs = box.hub.enqueue_many([once.call("a", name) for name in (1, 2, 1)])
    assert [jobs[2].duplicate, once.enqueue("a", 2).duplicate] == [True, True]
    once.enqueue("a", 3)
    box.advance(0)
    assert ran == [1, 2, 3]


def test_the_front_keeps_its_place_while_it_waits_for_a_rate(box, step, ran):
    box.hub.enqueue_many(step.using(rate="1/m").call("a", n) for n in range(2))
    step.enqueue("a", "unlimited")
    box.advance(30)
    assert ran == [0]
    box.advance(40)
    assert ran == [0, 1, "unlimited"]


def test_jobs_that_are_stored_again_under_their_ids_run_once_and_in_order(box, step, ran):
    def store(count):
        works = [step.call("a", n)._guarded() for n in range(count)]
        Submission(box.hub._app, works, ids=[f"job-{n}" for n in range(count)]).store()

    store(2)
    box.advance(1)
    store(40)
    store(50)
    box.advance(5)
    assert (ran, left_of_keys(box.hub)) == ([*range(50)], [])


@pytest.mark.parametrize("option", ["ordered", "fair"])
def test_a_job_whose_write_arrives_after_its_line_gave_up_on_it_still_runs(
    box, monkeypatch, option
):
    work = box.hub.task(name="work", **{option: "one"})(lambda: "ran")
    backend, late = box.hub._app.connection.backend, []

    def time_out(records):
        late.extend(records)
        raise Unavailable

    work.enqueue()
    with monkeypatch.context() as patch:
        patch.setattr(backend, "apply", None)
        patch.setattr(backend, "put", time_out)
        with pytest.raises(Unavailable):
            work.enqueue()
    following = work.enqueue()
    box.advance(40)
    assert following.result(0) == "ran"
    backend.put(late)
    box.hub._app.features.get(InLines).maintain(None)
    box.advance(1)
    assert box.hub.job(late[0].id).result(0) == "ran"


def test_a_line_passes_a_dead_producers_page_although_others_keep_joining(
    box, step, ran, monkeypatch
):
    hub = box.hub
    hub.enqueue_many(step.call("a", "early") for _ in range(40))

    def die(connection, plan, decide):
        decide(plan)
        connection.store.swap(plan.changes)  # it has its number, but writes no page
        raise Unavailable

    with monkeypatch.context() as patch:
        patch.setattr("taskhub.core.submit.carry_out", die)
        with pytest.raises(Unavailable):
            step.enqueue("a", "never stored")
    for number in range(6):
        step.enqueue("a", number)
        box.advance(20)
    assert ran == ["early"] * 40 + list(range(6))


def test_a_bulk_enqueue_does_little_between_reading_a_line_and_writing_it(
    box, step, ran, monkeypatch
):
    """Or it would lose every race with a worker that is moving the line on."""
    backend, listed, at_write = box.hub._app.connection.backend, [], []
    monkeypatch.setattr(joining, "Entry", lambda *a: listed.append(a) or line.Entry(*a))
    monkeypatch.setattr(backend, "apply", None)
    swap = backend.swap
    monkeypatch.setattr(backend, "swap", lambda cs: at_write.append(len(listed)) or swap(cs))
    box.hub.enqueue_many(step.call("a", n) for n in range(300))
    assert at_write[0] == 32
    box.hub.run_pending()
    assert ran == list(range(300))


def test_a_front_that_waits_keeps_its_place_but_not_its_slot(box, step, ran):
    @box.hub.task(ordered="a", concurrency=1, key="shared")
    def patient():
        current_job().sleep("rest", 100)
        ran.append(current_job().receive("word"))

    job = patient.enqueue()
    step.enqueue("a", "behind")
    step.using(concurrency=1, key="shared").enqueue("b", "other")
    box.advance(200)
    assert ran == ["other"]
    job.signal("word", "front")
    box.advance(1)
    assert (ran, left_of_keys(box.hub)) == (["other", "front", "behind"], [])


def test_a_late_holder_frees_no_place(hub):
    queue = hub.queue("work", ordered="one", lease=30)
    queue.put_many([{"n": n} for n in range(3)])
    late = queue.claim()
    hub._app.connection.backend.skew += 31
    hub._app.connection.clock.sync()
    current = queue.claim()
    with pytest.raises(Exception, match="lease"):
        late.complete()
    assert queue.claim() is None
    current.complete()
    assert queue.claim(wait=PATIENCE).body == {"n": 1}


def test_the_next_job_starts_once_a_cancelled_one_has_stopped(hub, workers, trail):
    @hub.task(ordered="one")
    def work(seconds):
        try:
            trail.mark("event", "start")
            for _ in range(int(100 * seconds)):
                time.sleep(0.01)
        finally:
            trail.mark("event", "stop")

    running, following = work.enqueue(LONG), work.enqueue(0)
    workers.start(hub, threads=2)
    trail.expect("event")
    running.cancel()
    following.result(20)
    assert trail.values("event") == ["start", "stop"] * 2


@pytest.mark.parametrize("option", ["ordered", "fair"])
def test_a_burst_runs_whole_lines(hub, workers, option):
    work = hub.task(name="work", **{option: "{key}"})(lambda key: key)
    jobs = hub.enqueue_many(work.call(n % 3) for n in range(300))
    workers.burst(hub)
    assert hub.results(jobs, 0) == [0, 1, 2] * 100
    assert left_of_keys(hub) == []


def test_turns_are_taken_within_a_priority(box, ran):
    work = box.hub.task(name="work", fair="{key}")(lambda key: ran.append(key))
    box.hub.enqueue_many([work.call("a")] * 3 + [work.call("b")] * 2)
    box.hub.enqueue_many([work.using(priority=1).call("urgent")] * 2)
    box.advance(0)
    assert ran == ["urgent", "urgent", "a", "b", "a", "b", "a"]


def test_turns_hold_under_a_limit_that_all_keys_share(box, ran):
    work = box.hub.task(name="work", fair="{key}", rate="1/m")(lambda key: ran.append(key))
    box.hub.enqueue_many([work.call("large")] * 50)
    box.advance(90)
    work.enqueue("small")
    box.advance(130)
    assert ran == ["large", "large", "large", "small"]


def test_turns_grow_to_fill_a_claim_and_a_newcomer_is_in_the_next(hub):
    work = hub.task(name="work", fair="{key}")(lambda key: None)
    hub.enqueue_many([work.call("large")] * 2000)

    def claim():
        batch = Claimer(hub._app).claim("default", 100)
        for job in batch.ready:
            lifecycle.purge(job.record, 0)
        settle(hub._app, batch.ready)
        return [job.record.id for job in batch.ready]

    assert [len(claim()), len(claim())] == [1, 100]
    assert work.enqueue("small").id in claim()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ordered": "{key}", "fair": "{key}"}, "ordered or fair"),
        ({"ordered": "{kye}"}, "did you mean 'key'"),
        ({"fair": True}, "template"),
    ],
)
def test_what_has_no_meaning_is_refused_where_it_is_declared(hub, options, message):
    with pytest.raises(Invalid, match=message):
        hub.task(name="work", **options)(lambda key: None)


def test_a_key_cannot_come_from_the_step_before(box, step):
    with pytest.raises(Invalid, match="step before"):
        step.call("a", 1).then(step.call("name")).enqueue()
