"""What is particular to one Redis server: its URLs, settings, faults and stored format."""

import os
import socket
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from unittest.mock import Mock

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from servers import HOST, free_port
from servers.redis import Redis, until
from servers.tls import certificate
from taskhub.backend import Change, ConfigError, Counts, FormatError, State, Unavailable, pack
from taskhub.plugins import open_backend
from taskhub.testing.contract.kit import (
    LONG,
    PAST,
    Q,
    changed,
    claim,
    done,
    eventually,
    expect_signal,
    ids,
    job,
    lapse,
    listed,
    ready,
    running,
    wait_until,
)
from taskhub_redis.url import Url

SECRET = "s3cr/t@w:rd?"


@pytest.fixture
def server():
    with Redis() as server:
        yield server


@pytest.fixture
def connect():
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(closing(open_backend(url, "shop")))


@pytest.fixture
def store(server, connect):
    return connect(server.url)


def assert_works(store):
    store.now()
    with closing(store.listen([Q])) as listener:
        hold = running(store)
        expect_signal(listener, Q)
    assert store.settle([done(hold)]) == [True]


def assert_hides(error, secret):
    assert secret not in str(error)
    assert error.__context__ is None


@pytest.mark.parametrize(
    ("url", "addresses", "db"),
    [
        ("redis://", [("localhost", 6379)], 0),
        ("VALKEYS://a:1/2", [("a", 1)], 2),
        ("redis://[::1]/?db=3", [("::1", 6379)], 3),
        ("unix:///run/a%20b.sock?db=1", [("/run/a b.sock", 0)], 1),
        ("redis+sentinel://a,b:1/main/4", [("a", 26379), ("b", 1)], 4),
        ("rediss+cluster://a,[::1]:2", [("a", 6379), ("::1", 2)], 0),
    ],
)
def test_urls_are_read(url, addresses, db):
    assert (Url(url).addresses, Url(url).options.db) == (addresses, db)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@a:port",
        "redis://:hunter2/x@a",
        "redis://:x?hunter2=1@a",
        "redis://:hunter2@a,b",
        "redis://:hunter2@a/-1",
        "redis://:hunter2@a..b",
        "redis://a?password=hunter2&wait_replica=1",
        "redis://:hunter2@a?ssl_cert_reqs=none",
        "rediss://:hunter2@a?ssl_ca_certs=/no/such/file",
        pytest.param(f"rediss://:hunter2@a?ssl_keyfile={__file__}", id="a key alone"),
        "redis://:hunter2\udcff@a",
        "redis+sentinel://:hunter2@a",
        "redis+cluster://:hunter2@a/1",
        "unix://:hunter2@host/redis.sock",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(ConfigError) as refusal:
        Url(url)
    assert_hides(refusal.value, "hunter2")


@given(
    st.sampled_from(["redis", "rediss", "unix", "redis+sentinel", "redis+cluster"]),
    st.text("a1:/@,?&=%[]#.\0 é"),
)
def test_any_url_is_read_or_refused(scheme, rest):
    try:
        url = Url(f"{scheme}://{rest}")
    except ConfigError:
        return
    assert Url(url.absolute).options == url.options


@pytest.mark.parametrize("options", [{}, {"unix": True}, {"tls": True}], ids=str)
def test_a_password_is_used_and_never_shown(options, connect):
    with Redis(password=SECRET, **options) as server:
        assert_works(connect(server.url))
        with pytest.raises(ConfigError, match="invalid username-password") as refusal:
            connect(server.url.replace("s3cr", "wrong")).now()
        assert_hides(refusal.value, "wrong")


@pytest.mark.parametrize("password", ["hunter2", "hunter2" * 20], ids=["whole", "cut short"])
def test_a_password_that_the_server_quotes_is_hidden(connect, password):
    with Redis(rename_command='AUTH ""') as server, pytest.raises(ConfigError) as refusal:
        connect(f"{server.url}?password={password}").now()
    assert_hides(refusal.value, "hunter2")


def test_a_user_needs_only_the_documented_rights(server, connect):
    rights = "on >pw ~taskhub:* &taskhub:* +@all -@dangerous +info"
    server.call("ACL", "SETUSER", "jobs", *rights.split())
    assert_works(connect(server.url.replace("://", "://jobs:pw@")))


def test_a_right_that_a_script_lacks_is_a_wrong_setting(server, connect):
    server.call("ACL", "SETUSER", "jobs", "on", ">pw", "~*", "+@all", "-time")
    with pytest.raises(ConfigError):
        connect(server.url.replace("://", "://jobs:pw@")).now()


def test_certificates_and_host_names_are_verified(connect):
    with Redis(tls=True) as server:
        by_name = server.url.replace(HOST, "localhost")
        for url in (server.url.partition("?")[0], by_name):
            with pytest.raises(ConfigError, match="CERTIFICATE_VERIFY_FAILED"):
                connect(url).now()
        with pytest.raises(ConfigError, match="NO_CERTIFICATE"):
            connect(server.url.replace("ca.crt", "ca.key")).now()
        assert_works(connect(f"{by_name}&ssl_check_hostname=false"))

        server.call("CONFIG", "SET", "tls-auth-clients", "yes")
        own = f"ssl_certfile={certificate('server.crt')}&ssl_keyfile={certificate('server.key')}"
        assert_works(connect(f"{server.url}&{own}"))


def test_a_client_certificate_with_the_wrong_key_is_a_wrong_setting(connect):
    own = f"ssl_certfile={certificate('server.crt')}&ssl_keyfile={certificate('ca.key')}"
    with Redis(tls=True) as server, pytest.raises(ConfigError, match="KEY_VALUES_MISMATCH"):
        connect(f"{server.url}&{own}").now()


def test_the_password_of_a_key_comes_from_the_url_and_never_from_a_prompt(connect, tmp_path, capfd):
    lock = ["pkey", "-in", certificate("server.key"), "-aes128", "-passout", "pass:hunter2"]
    subprocess.run(["openssl", *lock, "-out", tmp_path / "key"], check=True)
    with Redis(tls=True) as server:
        server.call("CONFIG", "SET", "tls-auth-clients", "yes")
        url = f"{server.url}&ssl_certfile={certificate('server.crt')}&ssl_keyfile={tmp_path}/key"
        with pytest.raises(ConfigError):
            connect(url).now()
        assert "pass phrase" not in capfd.readouterr().err
        assert_works(connect(f"{url}&ssl_password=hunter2"))


def test_the_address_holds_in_any_directory(monkeypatch):
    monkeypatch.chdir(certificate("ca.crt").parent)
    address = open_backend("rediss://a?ssl_ca_certs=ca.crt", "shop").address()
    monkeypatch.undo()
    assert certificate("ca.crt").samefile(Url(address).options.ssl_ca_certs)


def test_a_server_that_is_down_is_unavailable(connect):
    with pytest.raises(Unavailable, match="refused") as refusal:
        connect(f"redis://:hunter2@{HOST}:{free_port()}").now()
    assert_hides(refusal.value, "hunter2")


def test_databases_share_neither_jobs_nor_signals(server, store, connect):
    other = connect(f"{server.url}?db=1")
    with closing(store.listen([Q, "last"])) as listener:
        other.put([job()])
        store.put([job(queue="last")])
        assert set(listener.wait(30)) == {"last"}
    assert ready(store) == []


def test_a_server_that_evicts_any_key_is_refused(server, store):
    server.call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    with pytest.raises(ConfigError, match="maxmemory-policy allkeys-lru"):
        store.now()
    server.call("CONFIG", "SET", "maxmemory-policy", "volatile-lru")
    assert_works(store)


def test_no_key_can_be_evicted_as_volatile(server, store):
    hold = running(store)
    store.settle([changed(hold, queue="next", state=State.SUCCEEDED, due=store.now() + LONG)])
    store.swap([Change("key", None, b"value", store.now() + LONG)])
    assert server.call("INFO", "keyspace")["db0"]["expires"] == 0


def test_a_full_server_refuses_jobs_and_can_be_drained(server, store, connect):
    store.put([job() for _ in range(3)])
    server.call("CONFIG", "SET", "maxmemory", "1")
    with pytest.raises(Unavailable, match="OOM"):
        store.put([job()])

    worker = connect(server.url)
    worker.now()
    worker.listen([Q]).close()
    lapse(worker, claim(worker, 3))
    assert len(listed(worker, State.QUEUED)) == 3
    first, second, third = holds = claim(worker, 3)
    assert worker.extend(holds, LONG, save=True) == [True] * 3
    assert worker.swap([Change("join", None, b"1")]) == [True]
    outcomes = [done(first), changed(second, state=State.FAILED), changed(third, queue="next")]
    assert worker.settle(outcomes) == [True] * 3
    assert worker.counts() == {Q: Counts(failed=1), "next": Counts(queued=1)}


def test_a_newer_format_is_refused(server, store):
    store.now()
    assert server.call("INCR", "taskhub:{shop}:format") == 2
    with pytest.raises(FormatError, match="format 2"):
        store.now()


def test_the_stored_format_is_as_documented(server, store):
    record = job("a", "x{y}", priority=2, due=PAST, lapses=3)
    store.put([record])
    score = PAST * 100_000 - 2 * 2**49
    keys = "taskhub:{shop:x%7By%7D}"
    record.id = ""
    entry = struct.pack(">BdI", 0, score, 3) + pack(record)
    assert server.call("HGET", f"{keys}:jobs", "a") == entry
    assert server.call("ZSCORE", f"{keys}:waiting", "a") == score
    assert server.call("SISMEMBER", "taskhub:{shop}:queues", "x{y}")


def test_a_small_job_takes_under_500_bytes(server, store):
    store.put([job()])
    before = server.call("INFO", "memory")["used_memory"]
    for _ in range(20):
        store.put([job() for _ in range(1000)])
    assert (server.call("INFO", "memory")["used_memory"] - before) / 20_000 < 500


@pytest.mark.parametrize("garbage", [b"x", b"\xff" * 40, b"\0" * 13 + b"\xc1"])
def test_a_damaged_job_stops_no_other(server, store, garbage):
    store.put([job("a"), job("b"), job("c")])
    server.call("HSET", "taskhub:{shop:jobs}:jobs", "a", garbage)
    server.call("HDEL", "taskhub:{shop:jobs}:jobs", "b")
    holds = ready(store)
    assert [(h.record.id, h.record.codec) for h in holds] == [("a", "~damaged"), ("c", "json")]
    lapse(store, holds)
    assert sorted(ids(ready(store))) == ["a", "c"]


def test_jobs_are_forgotten_in_a_queue_that_nobody_serves(server, store):
    hold = running(store, job(queue="deserted"))
    store.settle([changed(hold, state=State.SUCCEEDED, due=PAST)])
    eventually(lambda: ready(store) or server.call("HLEN", "taskhub:{shop:deserted}:jobs"), 0)


def test_a_flushed_server_is_used_afresh(server, store):
    store.put([job()])
    server.call("FLUSHALL")
    server.call("SCRIPT", "FLUSH")
    store.put([job()])
    assert store.counts() == {Q: Counts(queued=1)}


def test_a_crash_of_a_durable_server_goes_unnoticed(connect):
    with Redis(aof=True) as server:
        store = connect(server.url)
        hold = running(store)
        with closing(store.listen([Q, "other"])) as listener:
            server.kill()
            server.start()
            assert store.settle([changed(hold)]) == [True]
            assert set(listener.wait(30)) == {Q, "other"}
        assert ids(ready(store)) == [hold.record.id]


@pytest.mark.parametrize("count", [1, 1000])
def test_a_server_that_is_loading_is_waited_for(connect, count):
    with Redis(key_load_delay=2000, loading_process_events_interval_bytes=1024) as server:
        server.call("MSET", *(x for i in range(150) for x in (i, os.urandom(1024))))
        server.stop()
        server.ready = lambda: "loading" in server.call("INFO", "persistence")
        server.start()
        store = connect(server.url)
        store.put([job() for _ in range(count)])
        assert len(ready(store)) == count


@pytest.mark.parametrize("count", [1, 1000])
def test_a_demoted_primary_is_waited_for(server, store, count):
    store.put([job()])
    server.call("REPLICAOF", HOST, free_port())
    put_through(server, store, "READONLY", "REPLICAOF NO ONE", count)


def test_a_primary_whose_replicas_have_yet_to_join_is_waited_for(server, store):
    store.put([job()])
    server.call("CONFIG", "SET", "min-replicas-to-write", 1)
    put_through(server, store, "NOREPLICAS", "CONFIG SET min-replicas-to-write 0")


@pytest.mark.parametrize("size", [1, 2**18])
def test_a_batch_waits_for_a_demoted_primary_before_it_waits_for_replicas(server, connect, size):
    with Redis(replicaof=f"{HOST} {server.port}") as replica:
        until(replica.is_in_sync)
        store = connect(f"{server.url}?wait_replicas=1&socket_timeout=60")
        store.put([job()])
        server.call("SCRIPT", "FLUSH")
        server.call("REPLICAOF", HOST, free_port())
        jobs = [job(body=bytes(size)), *(job() for _ in range(300))]
        with ThreadPoolExecutor(1) as thread:
            putting = thread.submit(store.put, jobs)
            until(lambda: putting.done() or "READONLY" in str(server.call("INFO", "errorstats")))
            server.call("REPLICAOF", "NO", "ONE")
            putting.result()
        assert store.counts() == {Q: Counts(queued=302)}


def put_through(server, store, refusal, cure, count=1):
    putting = threading.Thread(target=store.put, args=([job() for _ in range(count)],))
    putting.start()
    until(lambda: f"errorstat_{refusal}" in server.call("INFO", "errorstats"))
    server.call(*cure.split())
    putting.join()
    assert store.counts() == {Q: Counts(queued=1 + count)}


def test_the_slow_script_of_another_client_is_waited_for(server, store, monkeypatch):
    store.put([job()])
    server.call("CONFIG", "SET", "busy-reply-threshold", 1)

    def busy():
        try:
            server.call("PING")
        except redis.ResponseError:
            return True

    def pause(_):  # since a busy server does not answer INFO, which would show the refusal
        with suppress(redis.ResponseError):
            server.call("SCRIPT", "KILL")

    monkeypatch.setattr("taskhub_redis.server.time", Mock(wraps=time, sleep=pause))
    with socket.create_connection((HOST, server.port)) as other:
        other.sendall(b'EVAL "repeat until false" 0\r\n')
        until(busy)
        store.put([job()])
    assert store.counts() == {Q: Counts(queued=2)}


@pytest.mark.parametrize("refusal", ["MISCONF", "NOREPLICAS"])
def test_a_server_that_refuses_writes_can_still_be_inspected(server, store, connect, refusal):
    store.now()
    store.put([job("a")])
    if refusal == "MISCONF":
        (server.folder / "dump.rdb").mkdir()
        server.call("BGSAVE")
        until(lambda: server.call("INFO", "persistence")["rdb_last_bgsave_status"] == "err")
    else:
        server.call("CONFIG", "SET", "min-replicas-to-write", 1)
    onlooker = connect(server.url)
    onlooker.now()
    assert onlooker.counts() == {Q: Counts(queued=1)}
    assert onlooker.lookup(["a"])[0].state == State.QUEUED
    assert [record.id for record in listed(onlooker, State.QUEUED)] == ["a"]
    assert listed(onlooker, State.FAILED) == []


def test_a_frozen_server_is_given_up_on_and_its_late_reply_is_not_misread(server, connect):
    store = connect(f"{server.url}?socket_timeout=0.3")
    eventually(lambda: attempt(store.now))
    server.freeze()
    with pytest.raises(Unavailable):
        store.now()
    server.thaw()
    eventually(lambda: attempt(lambda: store.get(["key"])), [None])


@pytest.mark.parametrize("count", [1, 1000])
def test_a_put_waits_for_replicas_if_asked(server, connect, count):
    others = [job() for _ in range(count - 1)]
    if others:  # so that the queue is open, and the parts are stored at the first try
        connect(server.url).put([job()])
    with pytest.raises(Unavailable, match="0 replicas"):
        connect(f"{server.url}?wait_replicas=1&socket_timeout=1").put([*others, job()])
    with Redis(replicaof=f"{HOST} {server.port}") as replica:
        until(replica.is_in_sync)
        connect(f"{server.url}?wait_replicas=1").put([*others, job("a")])
        assert replica.call("HEXISTS", "taskhub:{shop:jobs}:jobs", "a")


def test_a_put_made_again_waits_for_replicas_again(server, connect):
    """From Redis 7.2, WAIT covers only the writes of its own connection."""
    with Redis(replicaof=f"{HOST} {server.port}") as replica:
        until(replica.is_in_sync)
        connect(f"{server.url}?wait_replicas=1").put([job()])
        replica.freeze()
        connect(server.url).put([job("a")])
        with pytest.raises(Unavailable, match="0 replicas"):
            connect(f"{server.url}?wait_replicas=1&socket_timeout=2").put([job("a")])


def attempt(call):
    try:
        return call()
    except Unavailable:
        return None


class Wire:
    """A proxy for one connection at a time, which can interfere after a chosen script has run."""

    def __init__(self, server):
        self._target = (HOST, server.port)
        self._door = socket.create_server((HOST, 0))
        self.url = f"redis://{HOST}:{self._door.getsockname()[1]}"
        self._countdown, self._action = 0, None
        self.forgetful = False
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def after(self, scripts, action=None):
        """Hold back that script's reply while `action` runs or, without one, cut the connection."""
        self._countdown, self._action = scripts, action

    def close(self):
        self._door.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._door.close()

    def _serve(self):
        while True:
            try:
                client, _ = self._door.accept()
            except OSError:
                return
            with client, socket.create_connection(self._target) as server:
                self._relay(client, server)

    def _relay(self, client, server):
        while request := client.recv(2**16):
            if self.forgetful:  # like a firewall, which says so only when the connection is used
                self.forgetful = False
                return
            server.sendall(request)
            reply = server.recv(2**16)
            if b"EVAL" in request and not reply.startswith(b"-NOSCRIPT"):
                self._countdown -= 1
                if self._countdown == 0:
                    if not self._action:
                        return
                    self._action()
            client.sendall(reply)


@pytest.fixture
def wired(server):
    with closing(Wire(server)) as wire, closing(open_backend(wire.url, "shop")) as store:
        yield wire, store


def test_a_put_whose_reply_is_lost_is_not_sent_again(store, wired):
    wire, client = wired
    assert_works(store)
    wire.after(1)
    with pytest.raises(Unavailable):
        client.put([job("a")])
    assert ids(ready(store)) == ["a"]


def test_a_put_is_not_sent_again_when_only_its_wait_is_refused(server, store, wired):
    wire, _ = wired
    assert_works(store)
    server.call("CONFIG", "SET", "replica-serve-stale-data", "no")
    wire.after(1, lambda: server.call("REPLICAOF", HOST, free_port()))
    with (
        closing(open_backend(f"{wire.url}?wait_replicas=1", "shop")) as client,
        pytest.raises(Unavailable, match="MASTERDOWN"),
    ):
        client.put([job()])
    assert server.call("INFO", "errorstats")["errorstat_MASTERDOWN"]["count"] == 1


def test_a_connection_dropped_while_idle_fails_no_call(store, wired):
    wire, client = wired
    wait_until(store, client.now() + 1.1)
    wire.forgetful = True
    client.put([job("a")])
    assert ids(ready(store)) == ["a"]


def about_to_move(store):
    """A hold whose settling takes exactly the four steps of a move, as its target is open."""
    store.settle([done(running(store, job(queue="next")))])
    return changed(running(store, job("a")), queue="next", task="second")


def end_move_lease(server):
    server.call("ZADD", "taskhub:{shop:jobs}:leases", "XX", 1, "a")


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_a_move_cut_short_neither_loses_nor_doubles_the_job(server, store, wired, steps):
    wire, mover = wired
    hold = about_to_move(store)
    wire.after(steps)
    attempt(lambda: mover.settle([hold]))
    for hint in (None, Q, "next"):
        [record] = store.lookup(["a"], hint)
        assert (record.queue, record.task, record.state) == ("next", "second", State.QUEUED)
    assert store.seize(Q, ["a"], [State.QUEUED, State.RUNNING], "thief", LONG) == []

    runs = ready(store, "next")
    assert store.lookup(["a"], Q)[0].state == (State.RUNNING if runs else State.QUEUED)
    store.settle([done(run) for run in runs])
    assert (store.lookup(["a"], Q) == [None]) == bool(runs)

    end_move_lease(server)
    assert ready(store) == []
    [run] = runs + ready(store, "next")
    assert (run.record.task, run.record.lapses) == ("second", 0)
    assert Q not in store.counts()


def test_a_stalled_mover_is_overtaken_and_then_changes_nothing(store, wired):
    wire, mover = wired
    hold, runs = about_to_move(store), []

    def overtake():
        runs.extend(eventually(lambda: ready(store) or ready(store, "next")))
        store.settle([done(run) for run in runs])

    wire.after(1, overtake)
    assert mover.settle([hold]) == [True]
    assert [run.queue for run in runs] == ["next"]
    assert store.counts() == {}


def test_a_job_may_return_before_it_has_been_dropped(store, wired):
    wire, mover = wired
    hold = about_to_move(store)
    wire.after(2, lambda: store.settle([changed(*ready(store, "next"), queue=Q, task="third")]))
    assert mover.settle([hold]) == [True]
    assert store.counts() == {Q: Counts(queued=1)}
    assert [h.record.task for h in ready(store)] == ["third"]


def test_a_lookup_follows_a_job_into_a_queue_that_it_has_passed(store, wired):
    wire, reader = wired
    store.put([job(queue="early")])
    hold = running(store, job("a", "late"))
    wire.after(2, lambda: store.settle([changed(hold, queue="early")]))
    assert reader.lookup(["a"])[0].queue == "early"


def test_counts_do_not_miss_a_job_that_moves_meanwhile(store, wired):
    wire, reader = wired
    store.settle([done(running(store, job(queue="early")))])
    hold = running(store, job("a", "late"))
    wire.after(2, lambda: store.settle([changed(hold, queue="early")]))
    assert reader.counts() == {"early": Counts(queued=1)}
