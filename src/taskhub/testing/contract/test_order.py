"""Which jobs a claim returns, and when: priority, age and delays."""

import json
import random

from taskhub.backend import NEVER, PRIORITIES, new_id
from taskhub.testing.contract.kit import (
    LONG,
    PAST,
    TICK,
    Q,
    changed,
    claim,
    eventually,
    expect_counts,
    ids,
    job,
    lapse,
    ready,
    running,
    wait_until,
)

YEAR = 365 * 86_400


def expect_to_overtake(backend, id, priority):
    """The job comes although one of this lower priority is always waiting.

    A queue-only broker may make a job ready a little late, so its exact turn is not known.
    """
    backend.put([job(priority=priority)])

    def turn():
        backend.put([job(priority=priority)])
        return ids(claim(backend))

    eventually(turn, [id], promise="a job keeps its priority")


def test_a_claim_on_an_unknown_queue_is_empty_and_does_not_wait(backend):
    found = backend.claim(Q, 10, new_id(), LONG)
    assert (found.holds, found.next_due) == ([], None)


def test_a_claim_takes_only_from_its_queue(backend):
    backend.put([job("a", "other", priority=10), job("b")])
    assert ids(ready(backend)) == ["b"]


def test_a_claim_takes_no_more_than_its_limit(backend, connect):
    backend.put([job(id) for id in "abcde"])
    first = ids(backend.claim(Q, 2, new_id(), LONG).holds)
    assert first in (["a"], ["a", "b"])
    assert first + ids(claim(connect(), 5 - len(first))) == list("abcde")


def test_a_hold_names_its_queue_and_token(backend):
    hold = running(backend, token="mine")
    assert (hold.queue, hold.record.queue, hold.token, hold.record.lapses) == (Q, Q, "mine", 0)
    assert isinstance(json.loads(json.dumps(hold.delivery)), dict | None)


def test_the_highest_priority_comes_first(backend):
    backend.put([job(priority=p) for p in random.Random(0).sample(PRIORITIES, len(PRIORITIES))])
    holds = claim(backend) + claim(backend, 5) + claim(backend, len(PRIORITIES) - 6)
    assert [hold.record.priority for hold in holds] == list(PRIORITIES)


def test_within_a_priority_the_oldest_comes_first(backend):
    records = [job(due=PAST + index) for index in range(12)]
    backend.put(records[:6])
    backend.put(records[6:])
    assert ids(claim(backend) + claim(backend, 11)) == ids(records)


def test_an_urgent_job_overtakes_a_backlog(backend, connect):
    backend.put([job() for _ in range(50)])
    claim(backend, 2)
    connect().put([job("urgent", priority=1, due=PAST + 1)])
    assert ids(claim(backend)) == ["urgent"]


def test_a_store_orders_by_due_then_id_whatever_the_order_of_arrival(sorting_store):
    dues = {"late": PAST + 0.01, "b": PAST, "a9": PAST, "a10": PAST, "B": PAST, "z": PAST - 0.01}
    for id, due in dues.items():
        sorting_store.put([job(id, due=due)])
    assert ids(claim(sorting_store, 2) + ready(sorting_store)) == [
        "z",
        "B",
        "a10",
        "a9",
        "b",
        "late",
    ]


def test_a_store_returns_a_lapsed_job_to_its_old_place(sorting_store):
    sorting_store.put([job("b", due=PAST + 1), job("c", due=PAST + 2)])
    holds = claim(sorting_store)
    sorting_store.put([job("a")])
    lapse(sorting_store, holds)
    assert ids(ready(sorting_store)) == ["a", "b", "c"]


def test_a_lapsed_job_keeps_its_priority(backend):
    hold = running(backend, job("lapsed", priority=5))
    lapse(backend, [hold])
    backend.put([job("high", priority=6)])
    assert ids(claim(backend)) == ["high"]
    expect_to_overtake(backend, "lapsed", priority=4)


def test_a_delayed_job_is_never_early(backend):
    now = backend.now()
    backend.put([job(due=now + delay) for delay in (0.45, 0.05, 0.2)])
    for _ in range(3):
        [hold] = claim(backend)
        assert backend.now() >= hold.record.due - TICK


def test_a_job_settled_with_a_delay_is_never_early(backend):
    hold = running(backend)
    due = backend.now() + 0.3
    backend.settle([changed(hold, due=due)])
    claim(backend)
    assert backend.now() >= due - TICK


def test_a_long_delay_holds_up_no_other_job(backend):
    now = backend.now()
    distant = [job(priority=10, due=due) for due in (NEVER, now + YEAR, now + LONG)]
    backend.put([*distant, job("soon", due=now + 0.05), job("now", priority=-10)])
    assert set(ids(claim(backend, 2))) == {"now", "soon"}
    assert ready(backend) == []
    expect_counts(backend, scheduled=3, running=2)


def test_a_delayed_job_keeps_its_priority(backend):
    due = backend.now() + 0.05
    backend.put([job("high", priority=6), job("delayed", priority=5, due=due)])
    wait_until(backend, due)
    assert ids(claim(backend)) == ["high"]
    expect_to_overtake(backend, "delayed", priority=4)


def test_a_store_gives_a_delayed_job_its_place_as_soon_as_it_is_due(sorting_store):
    due = sorting_store.now() + 0.05
    sorting_store.put([job("low"), job("older", priority=1), job("due", priority=1, due=due)])
    wait_until(sorting_store, due)
    assert ids(ready(sorting_store)) == ["older", "due", "low"]
