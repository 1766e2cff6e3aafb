"""What one script takes on: several writes where it can, and never an unbounded amount."""

from contextlib import closing

import pytest

from servers import free_port
from servers.redis import Cluster, Redis, until
from taskhub.backend import BATCH, Change, Counts, Extend, Put, Settle, State, Swap, Unavailable
from taskhub.plugins import open_backend
from taskhub.testing.contract.kit import (
    LONG,
    PAST,
    Q,
    changed,
    claim,
    done,
    ids,
    job,
    lapse,
    listed,
    ready,
    running,
)
from taskhub_redis import rows
from taskhub_redis.pipelining import PART

KEY = Swap([Change("key", None, b"1")])


@pytest.fixture
def server():
    with Redis() as server:
        yield server


@pytest.fixture
def store(server):
    with closing(open_backend(server.url, "shop")) as store:
        yield store


def scripts_run(server, action):
    server.call("CONFIG", "RESETSTAT")
    action()
    return server.call("INFO", "commandstats")["cmdstat_evalsha"]["calls"]


def test_writes_to_several_queues_and_the_table_share_a_script(server, store):
    a, b, c = (running(store, job(queue=queue)) for queue in (Q, "other", Q))
    lapse(store, [b])
    writes = [
        Extend([a, c], LONG),
        KEY,
        Swap([]),
        Put([job()]),
        Settle([*map(done, (a, b, c))]),
        KEY,
    ]
    answers = []
    assert scripts_run(server, lambda: answers.extend(store.apply(writes))) == 1
    assert answers == [[True, True], [True], [], [], [True, False, True]]


@pytest.mark.parametrize("refusal", ["NOSCRIPT", "NOREPLICAS"])
def test_a_put_in_parts_repeats_only_those_that_did_not_run(server, store, monkeypatch, refusal):
    """The first part is run and removed before the server refuses the second."""
    store.settle([done(running(store))])
    records, encode = [job() for _ in range(3 * PART)], rows.to_put

    def interfere(part):
        if part[0] is records[PART]:
            until(store.counts)
            store.settle([done(hold) for hold in ready(store)])
            server.call("CONFIG", "RESETSTAT")
            if refusal == "NOSCRIPT":
                server.call("SCRIPT", "FLUSH")
            else:
                server.call("CONFIG", "SET", "min-replicas-to-write", 1)
        elif part[0] is records[2 * PART]:
            until(lambda: f"errorstat_{refusal}" in server.call("INFO", "errorstats"))
            server.call("CONFIG", "SET", "min-replicas-to-write", 0)
        return encode(part)

    monkeypatch.setattr(rows, "to_put", interfere)
    store.put(records)
    assert ids(ready(store)) == ids(records[PART:])


def test_a_put_in_parts_is_refused_by_a_full_server(server, store):
    store.put([job()])
    server.call("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(Unavailable, match="OOM"):
        store.put([job() for _ in range(BATCH)])
    assert store.counts() == {Q: Counts(queued=1)}


def test_a_put_in_parts_opens_its_queue_and_takes_large_jobs(store):
    for _ in range(2):
        records = [job(body=bytes(2**20 * (n % 500 > 493))) for n in range(BATCH)]
        store.put(records)
        holds = claim(store, BATCH)
        assert [(h.record.id, h.record.body) for h in holds] == [(r.id, r.body) for r in records]


def test_a_put_to_a_new_queue_is_left_whole_to_the_plain_method(store):
    store.put([job()])
    assert store.apply([KEY, Put([job(), job(queue="new")])]) == [[True]]
    assert store.counts() == {Q: Counts(queued=1)}


def test_a_full_server_refuses_an_enqueue_with_its_key_and_takes_what_is_owed(server, store):
    hold = running(store)
    server.call("CONFIG", "SET", "maxmemory", 1)
    for queue in (Q, "new"):
        with pytest.raises(Unavailable, match="OOM"):
            store.apply([KEY, Put([job(queue=queue)])])
    kept = changed(hold, state=State.SUCCEEDED, due=store.now() + LONG)
    assert store.apply([KEY, Put([job()], owed=True), Settle([kept])]) == [[True], [], [True]]
    assert store.forget(Q, [hold.record.id]) == 1


def test_a_full_shard_refuses_an_enqueue_before_another_has_its_key():
    with Cluster(replicas=0) as cluster, closing(open_backend(cluster.url, "shop")) as store:
        table = cluster.primary("{shop}")
        queue = next(q for q in "abcdef" if cluster.primary(f"{{shop:{q}}}") is not table)
        writes = [KEY, Put([job(queue=queue)])]
        for full in (table, cluster.primary(f"{{shop:{queue}}}")):
            full.call("CONFIG", "SET", "maxmemory", 1)
            with pytest.raises(Unavailable, match="OOM"):
                store.apply(writes)
            full.call("CONFIG", "SET", "maxmemory", 0)
        assert store.apply(writes) == [[True]]


def test_shards_behind_one_address_get_one_slot_to_a_script():
    with Redis(cluster_enabled="yes", cluster_port=free_port()) as server:
        server.call("CLUSTER", "ADDSLOTSRANGE", 0, 2**14 - 1)
        until(lambda: b"cluster_state:ok" in server.call("CLUSTER", "INFO"))
        server.call("ACL", "SETUSER", "default", "-info")  # which would show it to be a cluster
        with closing(open_backend(server.url, "shop")) as store:
            store.put([job()])
            assert store.apply([KEY, Put([job()])]) == [[True]]


@pytest.mark.parametrize(("count", "size"), [(2500, 1), (3, 3 * 2**20)], ids=["many", "large"])
def test_expired_leases_return_over_several_scripts(server, store, count, size):
    records = [job(body=bytes(size)) for _ in range(count)]
    for start in range(0, count, BATCH):
        store.put(records[start : start + BATCH])
    while store.claim(Q, BATCH, "holder", LONG).holds:
        pass
    expired = [field for record in records for field in (1, record.id)]
    server.call("ZADD", "taskhub:{shop:jobs}:leases", *expired)
    assert scripts_run(server, lambda: next(store.browse(Q, State.QUEUED, 1))) == 3
    assert [(r.id, r.lapses) for r in listed(store, State.QUEUED)] == [
        (id, 1) for id in ids(records)
    ]


def test_large_ended_jobs_are_freed_over_several_scripts(server, store):
    names = [str(n) for n in range(18)]
    for name in names:
        server.call(
            "EVAL",
            "redis.call('HSET', KEYS[1], ARGV[1], ('x'):rep(1024):rep(8192))",
            1,
            "taskhub:{shop:jobs}:jobs",
            name,
        )
        server.call("ZADD", "taskhub:{shop:jobs}:succeeded", 1, name)
    store.put([job()])
    claim(store)
    assert server.call("ZCARD", "taskhub:{shop:jobs}:succeeded") == 10
    assert scripts_run(server, lambda: store.forget(Q, names)) == 2
    assert server.call("HLEN", "taskhub:{shop:jobs}:jobs") == 1


def test_a_scan_passes_expired_keys_over_several_scripts(server, store):
    for start in range(0, 3000, BATCH):
        store.swap([Change(f"k{n:04}", None, b"1") for n in range(start, start + BATCH)])
    expired = [field for n in range(1, 2999) for field in (PAST, f"k{n:04}")]
    server.call("ZADD", "taskhub:{shop}:table-expiry", *expired)
    assert scripts_run(server, lambda: store.scan("k", "", 10)) == 2
    assert store.scan("k", "", 10) == [("k0000", b"1"), ("k2999", b"1")]


def test_a_lookup_fills_one_page_from_several_queues(store):
    store.put(
        [job(id, queue, body=bytes(3 * 2**20)) for id, queue in zip("abcd", "yxxx", strict=True)]
    )
    assert [r and r.id for r in store.lookup(["a", "unknown", "b", "c", "d"])] == ["a", None, "b"]


def test_a_cursor_goes_by_bytes_whatever_the_ids(store):
    names = sorted(["a", "B", "a.", "a-b", "aB", "é", "Z", "ab", "a b", "_"], key=str.encode)
    store.put([job(id) for id in names])
    assert [page[0].id for page in store.browse(Q, State.QUEUED, 1)] == names
