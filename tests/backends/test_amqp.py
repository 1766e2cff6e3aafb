"""What is particular to RabbitMQ: strangers, URLs, and the queues that a job passes through."""

import json
import secrets
import shutil
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pika
import pytest
from msgspec import msgpack

from servers import HOST, free_port
from servers.tls import certificate
from taskhub.backend import (
    ENDINGS,
    FORMAT,
    MAX_NAME,
    NEVER,
    Change,
    ConfigError,
    Counts,
    FormatError,
    Record,
    State,
    Store,
    Unavailable,
    Unsupported,
)
from taskhub.testing.contract.kit import (
    LONG,
    PATIENCE,
    Q,
    changed,
    claim,
    done,
    eventually,
    expect_counts,
    expect_signal,
    ids,
    job,
    lapse,
    listed,
    ready,
    running,
)
from taskhub_amqp import RabbitMQ, leases, news, reports
from taskhub_amqp import listener as listening
from taskhub_amqp.channel import Channel, Message
from taskhub_amqp.connection import Connection
from taskhub_amqp.messages import STORED
from taskhub_amqp.server import Server
from taskhub_amqp.table import MAX_KEYS
from taskhub_amqp.topology import Topology
from taskhub_amqp.url import Url


@pytest.fixture
def namespace():
    return f"amqp-{secrets.token_hex(6)}"


@pytest.fixture
def connect(amqp_url, namespace):
    with ExitStack() as stack:
        yield lambda url=amqp_url, namespace=namespace: stack.enter_context(
            closing(RabbitMQ(url, namespace))
        )


@pytest.fixture
def broker(connect):
    return connect()


@pytest.fixture
def name(namespace):
    """The AMQP queue of the usual queue."""
    return f"taskhub:{namespace}:{Q}"


@pytest.fixture
def stranger(amqp_url):
    """A channel of a program that has never heard of taskhub."""
    with closing(pika.Connection(pika.URLParameters(amqp_url))) as connection:
        yield connection.channel()


def test_it_is_no_store(broker):
    assert not isinstance(broker, Store)
    with pytest.raises(Unsupported, match="store="):
        listed(broker, State.QUEUED)


@pytest.fixture
def threads():
    """Lists the backend's threads that the test has started and that still run."""
    before = set(threading.enumerate())
    return lambda: [t for t in set(threading.enumerate()) - before if "taskhub-amqp" in t.name]


def test_a_closed_broker_stays_closed(threads, broker):
    hold = running(broker)
    listeners = broker.listen([Q]), broker.listen([ENDINGS])
    broker.close()
    for call in (
        broker.now,
        broker.counts,
        lambda: broker.put([job()]),
        lambda: broker.claim(Q, 1, "token", LONG),
        lambda: broker.claim(Q, 1, "token", LONG / 2),
        lambda: broker.extend([hold], LONG),
        lambda: broker.settle([done(hold)]),
        lambda: listed(broker, State.FAILED),
        lambda: broker.lookup([hold.record.id]),
        lambda: broker.get(["key"]),
        lambda: broker.listen([ENDINGS]),
        lambda: listeners[0].wait(0),
        lambda: listeners[1].wait(0),
    ):
        with pytest.raises(Unavailable, match="has been closed"):
            call()
    assert not threads()


@pytest.mark.parametrize("call", [RabbitMQ.now, ready])
def test_a_connection_that_is_opened_during_close_is_closed(threads, broker, monkeypatch, call):
    opened, closed, connect = threading.Event(), threading.Event(), Connection.open

    def slowly(*args):
        connection = connect(*args)
        opened.set()
        assert closed.wait(PATIENCE)
        return connection

    monkeypatch.setattr(Connection, "open", slowly)
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(call, broker)
        assert opened.wait(PATIENCE)
        broker.close()
        closed.set()
    with pytest.raises(Unavailable, match="has been closed"):
        outcome.result()
    assert not threads()


def test_a_strangers_json_wakes_a_listener_and_keeps_its_details_through_a_retry(
    connect, stranger, namespace
):
    broker, queue = connect(namespace="taskhub"), namespace
    stranger.queue_declare(queue, durable=True)
    listener = broker.listen([queue])
    assert not listener.wait(0.01)
    properties = pika.BasicProperties(
        "application/json", headers={"by": ["cron", b"\xff"]}, priority=3, message_id="m-1"
    )
    properties.correlation_id = "c-1"
    stranger.basic_publish("", queue, b'{"site": 1}', properties)
    expect_signal(listener, queue)

    [hold] = claim(broker, 1, queue)
    assert hold.record == Record("m-1", queue, 3, body=b'{"site": 1}')
    details = {
        "exchange": "",
        "routing_key": queue,
        "redelivered": False,
        "content_type": "application/json",
        "headers": {"by": ["cron", "\\xff"]},
        "correlation_id": "c-1",
    }
    assert details.items() <= json.loads(json.dumps(hold.delivery)).items()

    retry = changed(hold, due=time.time() + 0.05, attempts=1, log="x" * 200_000)
    assert broker.settle([retry]) == [True]
    [again] = claim(broker, 1, queue)
    assert again.record == retry.record
    assert details.items() <= again.delivery.items()


@pytest.mark.parametrize("id", [None, "", "same", "x" * 200, "new\nline", b"\xff"])
def test_strangers_messages_get_sane_and_distinct_ids(broker, stranger, name, id):
    assert not ready(broker)
    for body in b"1", b"":
        stranger.basic_publish("", name, body, pika.BasicProperties(message_id=id, priority=200))
    eventually(broker.counts, {Q: Counts(queued=2)})
    holds = ready(broker)
    assert [(h.record.body, h.record.priority) for h in holds] == [(b"1", 10), (b"", 10)]
    assert len({id for id in ids(holds) if id.isalnum() and len(id) <= 32}) == 2
    assert broker.settle([done(hold) for hold in holds]) == [True, True]


def test_a_stranger_can_read_a_plain_message(broker, stranger, name):
    broker.put([job("m-1", task="", body=b'{"a": 1}')])
    _, properties, body = stranger.basic_get(name, auto_ack=True)
    assert (properties.content_type, properties.message_id) == ("application/json", "m-1")
    assert body == b'{"a": 1}'


def test_a_name_in_the_default_namespace_cannot_reach_into_another(connect, broker, name):
    usual = connect(namespace="taskhub")
    broker.put([job("theirs")])
    for queue in name, f"amq.{name}":
        usual.put([job("ours", queue)])
        assert ids(ready(usual, queue)) == ["ours"]
    assert ids(ready(broker)) == ["theirs"]


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_the_longest_names_fit(connect, amqp_url, namespace, kind):
    broker = connect(f"{amqp_url}?queue_type={kind}", namespace.ljust(48, "n"))
    queue = "é" * (MAX_NAME // 2)
    broker.put([job("a", queue, priority=-10, due=time.time() + 0.2)])
    assert broker.settle([changed(*claim(broker, 1, queue))]) == [True]
    assert ids(claim(broker, 1, queue)) == ["a"]
    assert broker.counts() == {queue: Counts(running=1)}


def test_jobs_that_were_handed_back_or_lapsed_keep_their_place(broker):
    broker.put([job("a"), job("b"), job("c")])
    assert broker.settle([changed(*claim(broker))]) == [True]
    for lapses in range(3):
        [hold] = claim(broker)
        assert (hold.record.id, hold.record.lapses) == ("a", lapses)
        lapse(broker, [hold])
        expect_counts(broker, queued=3)


def test_what_a_listener_received_and_nobody_claimed_keeps_its_place(broker, connect):
    listener = connect().listen([Q])
    assert not listener.wait(0.01)
    broker.put([job("a"), job("b")])
    expect_signal(listener, Q)
    eventually(lambda: broker.counts()[Q].queued, 2)
    assert [(h.record.id, h.record.lapses) for h in ready(broker)] == [("a", 0), ("b", 0)]


def test_a_listener_hears_of_the_first_job_of_a_new_priority(broker, connect):
    listener = connect().listen([Q])
    assert not listener.wait(0.01)
    broker.put([job(priority=7)])
    expect_signal(listener, Q)


@pytest.fixture
def idle(connect, monkeypatch):
    """A worker that has a lane of priority 5, and that finds new lanes only by claiming."""
    monkeypatch.setattr(listening, "_RECHECK", LONG)
    monkeypatch.setattr(leases, "_FRESH", LONG)
    monkeypatch.setattr(leases, "_KEEP", LONG)
    worker = connect()
    worker.put([job(priority=5)])
    assert worker.settle([done(*claim(worker))]) == [True]
    return worker


def woken_by(worker, action):
    """Act while the worker's listener sleeps, and return once that has woken."""
    listener = worker.listen([Q])
    watches = listener._consumers.values()

    def is_settled():
        return listener._is_asleep and listener._due[Q] and all(w.started for w in list(watches))

    with ThreadPoolExecutor(1) as pool:
        woken = pool.submit(listener.wait, PATIENCE)
        eventually(lambda: bool(is_settled()))
        action()
        assert woken.result() == {Q}
    return listener


def test_an_idle_worker_claims_what_woke_it_without_asking_the_server(broker, idle, monkeypatch):
    woken_by(idle, lambda: broker.put([job("a")]))
    monkeypatch.delattr(Topology, "lanes")
    [hold] = idle.claim(Q, 1, "token", LONG).holds
    assert hold.record.id == "a"
    eventually(lambda: broker.lookup(["a"])[0].state, State.RUNNING)


def test_a_job_that_ends_at_once_is_not_reported_as_running_afterwards(broker, idle):
    listener = woken_by(idle, lambda: broker.put([job("a")]))
    [hold] = idle.claim(Q, 1, "token", LONG).holds
    assert idle.settle([changed(hold, state=State.FAILED)]) == [True]
    listener.close()
    broker.put([job("b", "other")])
    claim(idle, 1, "other")
    eventually(lambda: broker.lookup(["b"])[0].state, State.RUNNING)
    assert broker.lookup(["a"])[0].state is State.FAILED


def test_a_job_of_a_new_priority_comes_before_the_one_that_woke_a_worker(broker, idle):
    woken_by(idle, lambda: [broker.put([job(str(n), priority=n)]) for n in (7, 0)])
    assert ids(idle.claim(Q, 1, "token", LONG).holds) == ["7"]


def test_an_urgent_job_overtakes_the_one_that_woke_a_worker(broker, idle):
    listener = woken_by(idle, lambda: broker.put([job("0")]))
    broker.put([job("5", priority=5)])
    expect_signal(listener, Q)
    assert ids(idle.claim(Q, 1, "token", LONG).holds) == ["5"]


def test_a_job_that_woke_a_worker_a_while_ago_may_have_been_overtaken(broker, idle, monkeypatch):
    monkeypatch.setattr(leases, "_FRESH", 0)
    woken_by(idle, lambda: broker.put([job("0")]))
    broker.put([job("7", priority=7)])
    assert ids(idle.claim(Q, 1, "token", LONG).holds) == ["7"]


def test_a_worker_that_may_not_have_a_queue_for_news_keeps_priority(broker, idle, monkeypatch):
    refused = pika.spec.Queue.Declare(queue="amq.refused")
    monkeypatch.setattr(news, "exclusive", lambda name: refused)
    woken_by(idle, lambda: [broker.put([job(str(n), priority=n)]) for n in (7, 0)])
    assert ids(idle.claim(Q, 1, "token", LONG).holds) == ["7"]


def test_a_large_count_of_running_jobs_becomes_exact_once_they_stop_moving(broker, connect):
    broker.put([job() for _ in range(200)])
    holder = connect()
    holds = claim(holder, 200)
    expect_counts(broker, running=200)
    for hold in holds[:130]:
        holder.settle([done(hold)])
    expect_counts(broker, running=70)


def test_ten_idle_workers_get_a_job_each(broker, connect):
    workers = [connect() for _ in range(10)]
    listeners = [worker.listen([Q]) for worker in workers]
    assert not any(listener.wait(0.01) for listener in listeners)
    broker.put([job() for _ in workers])
    holds = [hold for worker in workers for hold in claim(worker)]
    assert len(set(ids(holds))) == 10
    assert {hold.record.lapses for hold in holds} == {0}


def test_a_short_delay_overtakes_the_longest(broker):
    now = broker.now()
    broker.put([job("never", due=NEVER), job("year", due=now + 365 * 86400)])
    broker.put([job("soon", due=(due := broker.now() + 0.4))])
    assert ids(claim(broker)) == ["soon"]
    assert broker.now() >= due
    expect_counts(broker, scheduled=2, running=1)


def test_another_process_counts_running_jobs_until_their_holder_is_gone(broker, connect):
    broker.put([job() for _ in range(70)])
    holder = connect()
    claim(holder, 67)
    expect_counts(broker, queued=3, running=67)
    holder.close()
    expect_counts(broker, queued=70)


def test_no_new_queue_that_passes_messages_on_is_deleted(broker, monkeypatch):
    """That can end the server's dead-lettering, and so all delays, until it restarts."""
    declare, delete, arguments, deleted = Server.call, Channel.delete, {}, []

    def declaring(self, *methods):
        arguments.update(
            {
                m.queue: m.arguments
                for m in methods
                if getattr(m, "arguments", 0) and m.NAME == "Queue.Declare"
            }
        )
        return declare(self, *methods)

    def deleting(self, queue, **options):
        deleted.append(queue)
        delete(self, queue, **options)

    monkeypatch.setattr(Server, "call", declaring)
    monkeypatch.setattr(Channel, "delete", deleting)
    broker.put([job(due=time.time() + 1)])
    assert deleted
    assert not any("x-dead-letter-strategy" in arguments[queue] for queue in deleted)


def test_a_deleted_queue_is_declared_again(broker, stranger, name):
    assert not ready(broker)
    stranger.queue_delete(name)
    assert not ready(broker)
    stranger.queue_delete(name)
    broker.put([job("a")])
    assert ids(claim(broker)) == ["a"]


def test_a_queue_with_other_arguments_is_refused_by_name(broker, stranger, name):
    hold = running(broker, job(queue="other"))
    stranger.queue_declare(name, durable=True, arguments={"x-max-priority": 5})
    for call in lambda: broker.put([job()]), lambda: ready(broker):
        with pytest.raises(ConfigError, match=rf"x-max-priority.*{name}.*other arguments"):
            call()
    assert broker.settle([done(hold)]) == [True]


def test_two_kinds_of_queue_in_one_namespace_are_refused(broker, connect, amqp_url):
    broker.now()
    with pytest.raises(ConfigError, match="same queue_type"):
        connect(f"{amqp_url}?queue_type=quorum").now()


def test_quorum_queues_keep_strict_priority_and_drop_no_job(connect, amqp_url):
    broker = connect(f"{amqp_url}?queue_type=quorum")
    broker.put([job(str(priority), priority=priority) for priority in (0, -1, 2, 1)])
    holds = claim(broker, 4)
    assert ids(holds) == ["2", "1", "0", "-1"]
    assert broker.settle([changed(holds[0], state=State.FAILED)]) == [True]
    for _ in range(25):  # each is a delivery, and RabbitMQ 4 allows 20 unless told otherwise
        assert ids(listed(broker, State.FAILED)) == ["2"]


def test_a_quorum_queues_failed_jobs_are_paged_in_a_steady_order(connect, amqp_url):
    broker = connect(f"{amqp_url}?queue_type=quorum")
    broker.put(jobs := [job() for _ in range(50)])
    assert all(broker.settle([changed(hold, state=State.FAILED) for hold in claim(broker, 50)]))
    for _ in range(2):
        with closing(broker.browse(Q, State.FAILED, 20)) as pages:
            assert ids(next(pages)) == ids(jobs[:20])
    assert ids(listed(broker, State.FAILED)) == ids(jobs)


def test_a_slow_claim_on_quorum_queues_ends_well_within_its_lease(connect, amqp_url, monkeypatch):
    broker, get = connect(f"{amqp_url}?queue_type=quorum"), Channel.get
    broker.put([job(priority=priority) for priority in (1, 0) for _ in range(100)])
    monkeypatch.setattr(Channel, "get", lambda *args: time.sleep(0.31) or get(*args))
    holds = broker.claim(Q, 200, "token", 3).holds
    assert 0 < len(holds) < 100
    assert {hold.record.priority for hold in holds} == {1}


@pytest.mark.parametrize(
    ("kind", "version", "warned"),
    [
        ("quorum", "3.10.8", 1),
        ("quorum", "4.1.0", 1),
        ("quorum", "4.2.1", 0),
        ("classic", "3.10.8", 0),
    ],
)
def test_quorum_queues_whose_replicas_can_disagree_are_warned_of(
    connect, amqp_url, kind, version, warned
):
    broker = connect(f"{amqp_url}?queue_type={kind}")
    connection = broker._server.control.get()
    assert connection.version[0].isdigit()
    connection.version = version
    assert [version in text for text in broker.warnings()] == [True] * warned


def test_a_quorum_lane_comes_with_its_front(connect, amqp_url, stranger, namespace):
    connect(f"{amqp_url}?queue_type=quorum").put([job(priority=5)])
    front = stranger.queue_declare(f"taskhub:{namespace}/5.front:{Q}", passive=True)
    assert front.method.message_count == 0


def test_only_the_refused_part_of_a_batch_is_sent_again(amqp_url, stranger, name):
    full = {"x-max-length": 1, "x-overflow": "reject-publish", "x-message-ttl": 300}
    stranger.queue_declare(name, durable=True)
    stranger.queue_declare(f"{name}.full", durable=True, arguments=full)
    batch = [Message("", queue, STORED, b"") for queue in (name, *[f"{name}.full"] * 2, name)]
    with closing(Server(Url(f"{amqp_url}?queue_type=quorum"))) as server:
        assert server.publish(batch) == []
    assert stranger.queue_declare(name, passive=True).method.message_count == 2


def test_an_election_hides_no_quorum_queue(connect, amqp_url, monkeypatch):
    broker, declare = connect(f"{amqp_url}?queue_type=quorum"), Topology.declare
    broker.put([job()])
    expect_counts(broker, queued=1)

    def leaderless(*args):
        monkeypatch.undo()
        return [pika.spec.Queue.DeclareOk(ok.queue, 0, 0) for ok in declare(*args)]

    monkeypatch.setattr(Topology, "declare", leaderless)
    assert broker.counts() == {Q: Counts(queued=1)}


def test_a_job_in_a_newer_format_is_refused_and_stays(broker, stranger, name):
    assert not ready(broker)
    stranger.basic_publish("", name, b"?", pika.BasicProperties(type=f"taskhub.job.{FORMAT + 1}"))
    expect_counts(broker, queued=1)
    with pytest.raises(FormatError, match="upgrade"):
        ready(broker)
    expect_counts(broker, queued=1)


def test_a_namespace_in_a_newer_format_is_refused(broker, connect, stranger, namespace):
    broker.now()
    stranger.basic_publish("", f"taskhub:{namespace}/registry", msgpack.encode([FORMAT + 1, "?"]))
    stranger.basic_publish("", f"taskhub:{namespace}/revision", b"")
    with pytest.raises(FormatError, match="upgrade"):
        eventually(lambda: not connect().now())


def test_a_full_table_names_the_remedy_and_stays_as_it_was(broker):
    for start in range(0, MAX_KEYS, 1000):
        assert all(broker.swap([Change(str(n), None, b"v") for n in range(start, start + 1000)]))
    with pytest.raises(Unsupported, match="store="):
        broker.swap([Change("more", None, b"v")])
    assert broker.get(["0", "more"]) == [b"v", None]


def test_a_producer_forgets_its_oldest_jobs(broker, monkeypatch):
    monkeypatch.setattr(reports, "MEMORY", 100_000)
    broker.put([job(str(n)) for n in range(1000)])
    first, last = broker.lookup(["0", "999"])
    assert (first, last.id) == (None, "999")


def test_a_paired_stores_jobs_are_not_reported(broker):
    broker.put([job("a", holder="~paired")])
    assert claim(broker)[0].record.holder == "~paired"
    assert broker.lookup(["a"]) == [None]


def test_frames_that_are_longer_than_the_buffer_arrive_whole(broker, monkeypatch):
    monkeypatch.setattr("taskhub_amqp.connection._ROOM", 1024)
    bodies = [secrets.token_bytes(size) for size in (1, 300_000, 40_000, 2)]
    broker.put([job(body=body) for body in bodies])
    assert [hold.record.body for hold in claim(broker, 4)] == bodies


def test_a_dead_host_is_passed_over(connect, amqp_url):
    broker = connect(amqp_url.replace("@", f"@{HOST}:{free_port()},"))
    assert running(broker, seconds=LONG)


def test_a_url_has_defaults_and_several_hosts():
    plain, full = Url("amqp://"), Url("amqps://me:p%40ss@a,[::1]:7/v%2F1?queue_type=quorum")
    assert (plain.hosts, plain.user, plain.vhost) == ([("localhost", 5672)], "guest", "/")
    assert full.hosts == [("a", 5671), ("::1", 7)]
    assert (full.user, full.password, full.vhost, full.quorum) == ("me", "p@ss", "v/1", True)


@pytest.mark.parametrize(
    ("login", "expected"),
    [("", ("guest", "guest")), ("me@", ("me", "guest")), (":@", ("", "")), (":t@", ("", "t"))],
)
def test_a_part_of_a_login_that_is_empty_is_not_absent(login, expected):
    url = Url(f"amqp://{login}host")
    assert (url.user, url.password) == expected


@pytest.mark.parametrize("login", ["", "guest:guest@"])
def test_an_at_sign_in_an_option_does_not_change_the_host(tmp_path, login):
    ca = shutil.copy(certificate("ca.crt"), tmp_path / "me@corp")
    url = Url(f"amqps://{login}host:7/v?cacertfile={ca}")
    assert (url.hosts, url.password, url.vhost) == ([("host", 7)], "guest", "v")


@pytest.mark.parametrize(
    ("url", "error", "text"),
    [
        ("amqp://guest:{secret}@{place}", ConfigError, "ACCESS_REFUSED"),
        ("amqp://guest:1/{secret}#?@{place}", ConfigError, "ACCESS_REFUSED"),
        ("amqp://{login}@{place}/nowhere", ConfigError, "vhost nowhere not found"),
        ("amqp://{login}@{place}/unlimited", ConfigError, "vhost unlimited not found"),
        pytest.param("amqp://{login}@{place}/" + "é" * 128, ConfigError, "255", id="long vhost"),
        ("amqps://guest:{secret}@{place}?keyfile=my.key", ConfigError, "no certfile"),
        ("amqp://guest:{secret}@{host}:{closed}", Unavailable, "cannot reach"),
        ("amqps://guest:{secret}@{place}", Unavailable, "cannot reach"),
        ("amqp://guest:{secret}@{host}:port", ConfigError, "not a URL"),
        ("amqp://guest:{secret}@{host}:99999", ConfigError, "not a URL"),
        ("amqp://guest:{secret}@{place}?queue_type=fast", ConfigError, "classic or quorum"),
        ("amqp://guest:{secret}@{place}?cacertfile=ca.pem", ConfigError, "with amqps://"),
        ("amqps://guest:{secret}@{place}?cacertfile=no.pem", ConfigError, "certificates"),
    ],
)
def test_a_wrong_url_gives_a_clear_error_without_the_password(connect, amqp_url, url, error, text):
    good, secret = Url(amqp_url), secrets.token_hex(8)
    place, login = "{}:{}".format(*good.hosts[0]), f"{good.user}:{good.password}"
    url = url.format(secret=secret, place=place, login=login, host=HOST, closed=free_port())
    with pytest.raises(error, match=text) as caught:
        connect(url).now()
    assert secret not in "".join(traceback.format_exception(caught.value))
