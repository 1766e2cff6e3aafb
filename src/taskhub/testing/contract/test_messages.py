"""Plain messages, claimed by hand or given to a consumer."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from taskhub import LeaseLost, current_job
from taskhub.testing.contract.harness import SHORT_LEASE, expect_stats, failed
from taskhub.testing.contract.kit import PATIENCE

DOCUMENT = {"_id": 1, "attempts": "mine", "priority": None, "$set": {"a.b": ["{é}", 1.5]}}


def test_any_document_is_a_message_and_priority_comes_first(hub):
    queue = hub.queue("crawl: {$é}.x")
    assert queue.claim() is None
    queue.put_many([DOCUMENT, [2]])
    queue.put("urgent", priority=10)
    expect_stats(hub, queue.name, queued=3)
    leases = [queue.claim("box-7", wait=PATIENCE) for _ in range(3)]
    assert [lease.body for lease in leases] == ["urgent", DOCUMENT, [2]]
    expect_stats(hub, queue.name, running=3)
    for lease in leases:
        lease.complete()
    expect_stats(hub, queue.name)


def test_a_message_fails_after_its_attempts_and_keeps_the_last_error(hub):
    queue = hub.queue("crawl", attempts=2)
    queue.put(DOCUMENT)
    queue.claim(wait=PATIENCE).release()
    queue.claim(wait=PATIENCE).fail("first")
    lease = queue.claim(wait=PATIENCE)
    assert (lease.attempt, lease.last_error) == (2, "first")
    with pytest.raises(KeyError), lease:
        raise KeyError("second")
    [job] = failed(hub)
    assert (job.last_error, job.arguments()) == ("KeyError: 'second'", ([DOCUMENT], {}))
    assert queue.claim() is None


def test_an_expired_lease_returns_the_message_and_cannot_settle_it(hub):
    queue = hub.queue("crawl", attempts=1)
    queue.put(1)
    first = queue.claim(wait=PATIENCE)
    first.extend(0.1)
    second = queue.claim(wait=PATIENCE)
    assert (second.id, second.attempt, second.delivery["redelivered"]) == (first.id, 1, True)
    with pytest.raises(LeaseLost):
        first.complete()
    second.complete()
    with pytest.raises(LeaseLost):
        second.complete()
    expect_stats(hub, "crawl")


def test_a_with_block_renews_its_lease(hub):
    queue = hub.queue("crawl", lease=SHORT_LEASE)
    queue.put(1)
    with queue.claim(wait=PATIENCE):
        assert queue.claim(wait=1.5 * SHORT_LEASE) is None
    expect_stats(hub, "crawl")


def test_threads_drain_each_message_once_with_those_put_meanwhile(hub):
    queue, seen = hub.queue("crawl"), []
    queue.put(1)
    expect_stats(hub, "crawl", queued=1)

    def work(_):
        for lease in queue.drain():
            with lease:
                seen.append(lease.body)
                if lease.body < 16:
                    queue.put_many([2 * lease.body, 2 * lease.body + 1])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert sorted(seen) == list(range(1, 32))


def test_a_waiting_claim_gets_a_delayed_message_and_not_early(hub):
    async def wait_for_it():
        began = time.monotonic()
        await hub.queue("crawl").aput("late", delay=0.3)
        async with await hub.queue("crawl").aclaim(wait=PATIENCE) as lease:
            return lease.body, time.monotonic() - began >= 0.3

    assert asyncio.run(wait_for_it()) == ("late", True)


def test_a_consumer_gets_messages_and_garbage_fails_with_its_body_kept(
    hub, make_hub, workers, trail
):
    @hub.queue("poke").consumer(codec="json")
    def poke(message: dict[str, str]):
        trail.mark("poke", [message, current_job().delivery["queue"]])

    publisher = make_hub().queue("poke")
    publisher.put(b"\xff{", codec="raw")
    publisher.put(b'{"a": "b"}', codec="raw")
    publisher.put({"c": "d"})
    workers.burst(hub)
    assert trail.values("poke") == [[{"a": "b"}, "poke"], [{"c": "d"}, "poke"]]
    [garbage] = failed(hub)
    assert (garbage.failure.error, garbage.body, garbage.attempts) == ("Undecodable", b"\xff{", 1)
