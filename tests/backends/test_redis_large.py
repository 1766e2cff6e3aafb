"""Large jobs, which travel beside the scripts and must be stored on the same terms as any other."""

import re
from contextlib import closing

import pytest

from servers.redis import Cluster, Redis
from taskhub.backend import Counts, State, Unavailable
from taskhub.plugins import open_backend
from taskhub.testing.contract.kit import LONG, Q, changed, done, ids, job, lapse, ready, running
from taskhub_redis import large
from taskhub_redis.layout import LARGE

JOBS = "taskhub:{shop:jobs}:jobs"
A, B, C = (letter * LARGE for letter in (b"a", b"b", b"c"))


@pytest.fixture
def server():
    with Redis() as server:
        yield server


@pytest.fixture
def store(server):
    with closing(open_backend(server.url, "shop")) as store:
        store.settle([done(running(store))])  # so that the server has the scripts
        yield store


def bodies(holds):
    return [hold.record.body for hold in holds]


def test_large_bodies_enter_no_script(server, store):
    server.call("CONFIG", "SET", "slowlog-log-slower-than", 0, "slowlog-max-len", 1000)
    server.call("CONFIG", "RESETSTAT")
    store.put([job("a", body=A), job("b", body=B)])
    assert store.settle([changed(hold) for hold in ready(store)]) == [True, True]
    assert bodies(ready(store)) == [A, B]
    commands = [entry["command"] for entry in server.call("SLOWLOG GET", 1000)]
    long = [command for command in commands if re.search(rb"\d{6} more bytes", command)]
    assert [command.split()[0] for command in long] == [b"HSETNX"] * 4
    # A script read each of the four stand-ins, and nothing else.
    assert server.call("INFO", "commandstats")["cmdstat_hget"]["calls"] == 4


def test_large_and_small_jobs_keep_their_order(store):
    sent = [A, b"1", B, C, b"2", b"3", A]
    store.put([job(str(n), body=body) for n, body in enumerate(sent)])
    assert bodies(ready(store)) == sent


def test_a_put_keeps_the_first_job_with_an_id(store):
    store.put([job("a", body=A), job("a", body=B), job("b", body=b"small"), job("b", body=B)])
    store.put([job("a", body=C), job("b", body=C)])
    assert bodies(ready(store)) == [A, b"small"]


def test_a_put_opens_its_queue_and_loads_its_scripts(server, store):
    store.put([job("a", "new", body=A)])
    server.call("SCRIPT", "FLUSH")
    store.put([job("b", "new", body=B)])
    assert store.counts() == {"new": Counts(queued=2)}
    assert bodies(ready(store, "new")) == [A, B]


def test_only_the_live_lease_stores_its_record(server, store):
    former = running(store)
    lapse(store, [former])
    [hold] = ready(store)
    holds = [changed(former, body=A), changed(hold, body=B), changed(hold, body=C)]
    assert store.settle(holds) == [False, True, False]
    [hold] = ready(store)
    assert hold.record.body == B
    assert store.settle([done(hold), changed(hold, body=A)]) == [True, False]
    assert server.call("HLEN", JOBS) == 0


def test_a_full_server_refuses_a_large_job_and_settles_one(server, store):
    hold = running(store, job("a", body=A))
    server.call("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(Unavailable, match="OOM"):
        store.put([job("b", body=B)])
    assert store.settle([changed(hold, body=C)]) == [True]
    assert bodies(ready(store)) == [C]
    assert server.call("HKEYS", JOBS) == [b"a"]


@pytest.mark.parametrize("command", ["multi", "exec", "hsetnx"])
def test_a_settle_does_without_a_transaction_that_is_not_allowed(server, store, command):
    hold = running(store)
    server.call("ACL", "SETUSER", "default", f"-{command}")
    assert store.settle([changed(hold, body=A)]) == [True]
    assert bodies(ready(store)) == [A]


def test_a_job_that_is_seized_before_it_is_read_is_not_claimed(store, monkeypatch):
    def seize_and_read(*arguments):
        monkeypatch.undo()
        [hold] = store.seize(Q, ["a"], [State.RUNNING], "operator", LONG)
        store.settle([changed(hold, state=State.CANCELLED, due=store.now() + LONG)])
        return large.read(*arguments)

    store.put([job("a", body=A), job("b", body=B)])
    monkeypatch.setattr(large, "read", seize_and_read)
    assert ids(store.claim(Q, 1, "worker", LONG).holds) == ["b"]


def test_a_large_job_follows_its_slot_to_another_node():
    with Cluster(replicas=0) as cluster, closing(open_backend(cluster.url, "shop")) as store:
        store.settle([done(running(store))])
        source = cluster.primary(JOBS)
        target = next(node for node in cluster.nodes if node is not source)
        slot, target_id = source.call("CLUSTER", "KEYSLOT", JOBS), target.call("CLUSTER", "MYID")
        source.call("FLUSHALL")
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.call("CLUSTER", "MYID"))
        for node in (target, *cluster.nodes):
            node.call("CLUSTER", "SETSLOT", slot, "NODE", target_id)
        hold = running(store, job("a", body=A))
        assert store.settle([changed(hold, body=B)]) == [True]
        assert bodies(ready(store)) == [B]
        assert target.call("HKEYS", JOBS) == [b"a"]
