"""`debounce` and `debounce_max`."""

import pytest

from taskhub import Abort, Fixed, Hub, Invalid, JobCancelled
from taskhub.core.submit import Submission
from taskhub.testing import Sandbox
from taskhub.testing.contract.test_keys import left_of_keys


@pytest.fixture
def box():
    with Sandbox(Hub(backoff=Fixed(600))) as box:
        yield box


@pytest.fixture
def ran():
    return []


@pytest.fixture
def index(box, ran):
    @box.hub.task(unique="{doc}", debounce=5, debounce_max=12)
    def index(doc, text):
        ran.append(text)
        if text in ("fails", "aborts"):
            raise RuntimeError if text == "fails" else Abort
        return text

    return index


def test_the_job_starts_after_the_last_enqueue_with_its_arguments(box, index, ran):
    first = index.enqueue(1, "old")
    box.advance(4)
    last = index.enqueue(1, "new")
    box.advance(4)
    assert (ran, last.id, last.duplicate) == ([], first.id, True)
    assert first.info().waiting_for == "its debounce"
    box.advance(2)
    assert (ran, first.result(0), left_of_keys(box.hub)) == (["new"], "new", [])


def test_calls_that_never_stop_put_it_off_no_longer_than_the_maximum(box, index, ran):
    for n in range(12):
        index.enqueue(1, n)
        box.advance(2.1)
    assert ran == [5, 11]


def test_the_last_of_a_bulk_wins_and_each_has_a_handle(box, index, ran):
    other = box.hub.task(name="other", unique="{doc}", debounce=5)(lambda doc: "other")
    jobs = box.hub.enqueue_many([index.call(1, "a"), other.call(1), index.call(1, "b")])
    box.advance(6)
    assert box.hub.results(jobs, 0) == ["b", "other", "b"]
    assert ran == ["b"]


def test_a_rewrite_can_move_the_job_earlier_and_to_another_queue(box, index):
    job = index.enqueue(1, "old")
    index.using(debounce=1, queue="other").enqueue(1, "new")
    box.advance(2)
    assert (job.result(0), job.info().queue) == ("new", "other")


def test_a_job_that_is_due_but_unclaimed_is_still_rewritten(box, index, ran):
    box.hub.queue("default").pause()
    job = index.enqueue(1, "old")
    box.advance(6)
    assert index.enqueue(1, "new") == job
    box.hub.queue("default").resume()
    box.advance(6)
    assert ran == ["new"]


def test_a_job_in_backoff_is_superseded_by_one_with_all_its_attempts(box, index, ran):
    old = index.enqueue(1, "fails")
    box.advance(6)
    new = index.enqueue(1, "new")
    box.advance(1000)
    assert (ran, new.info().attempts, new.info().last_error) == (["fails", "new"], 1, None)
    with pytest.raises(JobCancelled, match="superseded"):
        old.result(0)


def test_an_older_call_that_arrives_late_changes_nothing(box, index, ran):
    older = Submission(box.hub._app, [index.call(1, "old")._guarded()])
    box.advance(1)
    job = index.enqueue(1, "new")
    assert older.store() == {older.jobs[0].id: job.id}
    box.advance(6)
    assert ran == ["new"]


@pytest.mark.parametrize("ending", ["cancel", "purge", "expire", "abort"])
def test_every_way_of_ending_frees_the_key(box, index, ending):
    job = index.using(expires=1 if ending == "expire" else None).enqueue(1, "aborts")
    if ending == "cancel":
        job.cancel()
    elif ending == "purge":
        box.hub.purge(state="scheduled")
    box.advance(6)
    assert left_of_keys(box.hub) == []
    assert not index.enqueue(1, "new").duplicate


def test_a_failed_job_is_not_retried_while_a_newer_one_has_its_key(box, index):
    failed = index.enqueue(1, "aborts")
    box.advance(6)
    newer = index.enqueue(1, "new")
    assert not failed.retry()
    newer.cancel()
    assert failed.retry()


def test_a_message_that_is_held_is_followed_by_one_more_even_after_a_cancel(hub):
    queue = hub.queue("docs", unique="{doc}", debounce=0.001)
    queue.put({"doc": 1, "text": "first"})
    lease = queue.claim(wait=5)
    queue.put({"doc": 1, "text": "cancelled"}).cancel()
    queue.put({"doc": 1, "text": "last"})
    assert queue.claim(wait=0.1) is None
    lease.complete()
    assert queue.claim(wait=5).body["text"] == "last"


def test_the_last_chain_is_the_one_that_runs(box, index):
    twice = box.hub.task(name="twice")(lambda text: text * 2)
    job = index.enqueue(1, "a")
    index.call(1, "b").then(twice).enqueue()
    box.advance(6)
    assert job.result(0) == "bb"
    with pytest.raises(Invalid, match=r"first call.*using\(unique=False, debounce=False\)"):
        box.hub.group([index.call(1, "a")]).enqueue()
    group = box.hub.group([index.using(debounce=False, unique=False).call(1, "a")]).enqueue()
    box.advance(0)
    assert group.result(0) == ["a"]


def test_a_job_that_waits_for_a_limit_is_rewritten(box, index, ran):
    limited = index.using(rate="1/m")
    limited.enqueue(1, "first")
    job = limited.enqueue(2, "old")
    box.advance(10)
    assert limited.enqueue(2, "new") == job
    box.advance(70)
    assert ran == ["first", "new"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"debounce": 5}, "needs a key"),
        ({"unique": True, "debounce_max": 5}, "needs debounce"),
        ({"unique": True, "debounce": 5, "debounce_max": 1}, "less than"),
        ({"unique": True, "debounce": 5, "delay": 1}, "debounce or delay"),
        ({"unique_for": 9, "debounce": 5}, "debounce or unique_for"),
        ({"unique": True, "debounce": 5, "ordered": "a"}, "debounce or ordered"),
        ({"unique": True, "debounce": 5, "fair": "a"}, "debounce or fair"),
    ],
)
def test_what_has_no_meaning_is_refused_where_it_is_declared(hub, options, message):
    with pytest.raises(Invalid, match=message):
        hub.task(name="work", **options)(lambda key: None)
