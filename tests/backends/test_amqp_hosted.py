"""RabbitMQ as it is hosted: few consumers, small messages, few queues, and a delivery limit."""

import os
import secrets
import threading
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import pytest
from msgspec.structs import replace

from faults.format1 import raw
from servers import rabbitmq
from taskhub import Hub, JobFailed
from taskhub.backend import (
    FORMAT,
    Change,
    ConfigError,
    Counts,
    FormatError,
    State,
    Unavailable,
)
from taskhub.backend.record import Value
from taskhub.errors import Failure
from taskhub.testing.contract.harness import failed, result
from taskhub.testing.contract.kit import (
    LONG,
    PATIENCE,
    Q,
    changed,
    claim,
    done,
    ended,
    eventually,
    expect_counts,
    ids,
    job,
    listed,
    ready,
    running,
    take,
)
from taskhub.testing.contract.proxy import Proxy
from taskhub_amqp import RabbitMQ, connection, creating, due_times
from taskhub_amqp.channel import Channel, Message
from taskhub_amqp.errors import Locked
from taskhub_amqp.layout import Layout
from taskhub_amqp.messages import encode
from taskhub_amqp.server import Server
from taskhub_amqp.topology import Topology
from taskhub_amqp.turns import take_turn
from taskhub_amqp.url import Url

pytestmark = pytest.mark.xdist_group("amqp-hosted")

LIMIT = 50_000
"""The server's `max_message_size`."""

READS = 5
"""More than the delivery limit."""

DAY = 86_400


@pytest.fixture(scope="module")
def server():
    with rabbitmq.RabbitMQ(config={"max_message_size": LIMIT}) as server:
        server.control("await_startup")
        server.control("set_policy", "poison", ".*", '{"delivery-limit": 2}')
        yield server


@pytest.fixture
def namespace():
    return f"amqp-{secrets.token_hex(6)}"


@pytest.fixture
def connect(server, namespace):
    with ExitStack() as stack:
        yield lambda url=server.url, namespace=namespace: stack.enter_context(
            closing(RabbitMQ(url, namespace))
        )


@pytest.fixture
def broker(connect):
    return connect()


@pytest.fixture
def quorum(server):
    return f"{server.url}?queue_type=quorum"


@pytest.fixture
def stranger(server):
    with closing(Server(Url(server.url))) as stranger:
        yield stranger


@pytest.fixture
def hub(server, namespace):
    with Hub(server.url, namespace=namespace) as hub:
        yield hub


def on_queue(server, name, expression):
    """Evaluate Erlang on the server, with `Q` for this quorum queue and `Id` for its process."""
    lookup = f'rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"{name}">>))'
    server.control("eval", f"{{ok, Q}} = {lookup}, Id = amqqueue:get_pid(Q), {expression}.")


def is_gone(stranger, name):
    with suppress(Unavailable):  # it is locked while its connection lasts
        return stranger.size(name) is None


def consumers_of_held(stranger, namespace):
    sizes = [stranger.size(f"taskhub:{namespace}/held.{number}") for number in range(3)]
    return [size.consumers for size in sizes if size is not None]


def test_no_channel_has_over_ten_consumers(broker, connect, monkeypatch):
    consume, most = Channel.consume, []

    def counting(channel, *args, **options):
        most.append(len(channel.consumers) + 1)
        return consume(channel, *args, **options)

    monkeypatch.setattr(Channel, "consume", counting)
    queues, producer = [f"q{number}" for number in range(23)], connect()
    listener = broker.listen(queues)
    assert not listener.wait(0.01)
    producer.put([job() for _ in range(31)] + [job(queue=queue) for queue in queues])
    holds = claim(broker, 31) + [claim(broker, 1, queue)[0] for queue in queues]
    expected = {Q: Counts(running=31)} | dict.fromkeys(queues, Counts(running=1))
    eventually(producer.counts, expected)
    assert all(broker.extend(holds, LONG))
    assert all(broker.settle([done(h) for h in holds]))
    broker.close()
    expect_counts(producer)
    assert max(most) == 10


def test_a_job_that_is_too_large_is_refused_with_all_of_its_batch(broker):
    with pytest.raises(ConfigError, match=r"max_message_size .* is 50,000"):
        broker.put([job("small"), job("large", body=bytes(LIMIT))])
    assert ids([running(broker, job("next", body=bytes(LIMIT - 2000)))]) == ["next"]


def test_a_result_that_is_too_large_for_one_message_arrives_whole(broker, connect):
    worker, value = connect(), Value(os.urandom(10 * LIMIT))
    broker.put([job("a"), job("b")])
    outcome = {"state": State.SUCCEEDED, "due": time.time() + LONG, "result": value}
    first, _ = holds = claim(worker, 2)
    assert worker.extend([changed(first, log="x" * LIMIT)], LONG, save=True) == [True]
    eventually(lambda: broker.lookup(["a"])[0].log, "x" * LIMIT)
    assert worker.settle([changed(hold, **outcome) for hold in holds]) == [True, True]
    eventually(lambda: [record.result for record in broker.lookup(["a", "b"])], [value] * 2)


@pytest.mark.parametrize("state", [State.QUEUED, State.FAILED])
@pytest.mark.parametrize("size", [10, LIMIT - 2000, LIMIT - 150])
@pytest.mark.parametrize("task", ["task", ""])
def test_an_error_and_a_log_are_cut_to_fit(broker, stranger, namespace, state, size, task):
    assert not ready(broker)
    record = job("a", task=task, body=bytes(size))
    content = encode(record, "", None, None, 4096)
    assert not stranger.publish([Message("", f"taskhub:{namespace}:{Q}", *content)])
    error = Failure("OSError", "why " + "é" * LIMIT, "x" * LIMIT + " where")
    hold = changed(*claim(broker), state=state, error=error, log="y" * LIMIT + " last", attempts=1)
    assert broker.settle([hold]) == [True]

    stored = (claim(broker)[0] if state is State.QUEUED else take(broker, "a")).record
    assert (stored.task, stored.body, stored.attempts) == (task, record.body, 1)
    assert stored.error.message.startswith("why")
    assert "max_message_size" in stored.error.message
    assert stored.error.traceback.endswith(" where")
    assert stored.log.endswith(" last")


def test_a_chain_whose_next_step_does_not_fit_fails_once_and_can_be_retried(hub):
    sizes = [LIMIT, 7]
    make = hub.task(name="make")(lambda: "x" * sizes.pop(0))
    measure = hub.task(name="measure")(lambda text: len(text))
    chain = make.call().then(measure.call()).enqueue()
    with pytest.raises(JobFailed, match=r"TooLarge: .* max_message_size is 50,000"):
        result(hub, chain)
    assert [info.id for info in failed(hub)] == [chain.id]
    assert hub.retry() == 1
    assert result(hub, chain) == 7


def test_a_job_that_must_be_stored_and_does_not_fit_is_stored_as_failed(broker):
    broker.put_owed([job("large", body=bytes(2 * LIMIT)), job("small")])
    assert ids(ready(broker)) == ["small"]
    assert "arguments could not be kept" in take(broker, "large").record.error.message


def test_a_table_that_outgrows_a_message_stays_as_it_was(connect, quorum):
    broker = connect(quorum)
    assert broker.swap([Change("key", None, b"value")]) == [True]
    for _ in range(READS):
        with pytest.raises(ConfigError, match="max_message_size"):
            broker.swap([Change("more", None, bytes(LIMIT))])
    assert broker.get(["key", "more"]) == [b"value", None]


def test_whatever_is_read_survives_a_delivery_limit(connect, quorum):
    writer = connect(quorum)
    ended(writer, State.FAILED, job("failed"))
    writer.put([job(priority=3), job(due=time.time() + 0.9 * LONG)])
    assert writer.swap([Change("key", None, b"value")]) == [True]
    for _ in range(READS):
        reader = connect(quorum)
        assert reader.get(["key"]) == [b"value"]
        assert ids(listed(reader, State.FAILED)) == ["failed"]
        assert reader.take(Q, ["another"], "token", LONG) == []
        expect_counts(reader, queued=1, scheduled=1, failed=1)


def test_a_job_survives_a_delivery_limit_however_many_holders_die(connect, quorum):
    connect(quorum).put([job()])
    for lapses in range(READS):
        with closing(connect(quorum)) as holder:
            assert claim(holder)[0].record.lapses == lapses


def test_a_job_in_a_newer_format_survives_a_delivery_limit(connect, quorum, stranger, namespace):
    broker = connect(quorum)
    assert not ready(broker)
    newer = encode(job(), "", None, None, 4096)[0].replace(b"job.%d" % FORMAT, b"job.9")
    assert not stranger.publish([Message("", f"taskhub:{namespace}:{Q}", newer, b"?")])
    for _ in range(READS):
        with pytest.raises(FormatError):
            claim(broker)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_small_app_has_few_queues_and_a_producer_leaves_none(
    server, connect, namespace, workers, kind
):
    url, queues = f"{server.url}?queue_type={kind}", ["default", "mail", "reports"]

    def produce():
        producer = RabbitMQ(url, namespace)  # which is never closed
        for fields in ({}, {"priority": 5}, {"due": time.time() + DAY}):
            producer.put([job(queue=queue, **fields) for queue in queues])

    for _ in range(2):
        workers.fork(produce).join()
    broker = connect(url)
    for queue in queues:
        broker.settle([changed(*claim(broker, 1, queue), state=State.FAILED)])
        claim(broker, 1, queue)
    eventually(broker.counts, dict.fromkeys(queues, Counts(2, 2, 1, 1)))
    names = [name for name in server.control("list_queues", "name").split() if namespace in name]
    assert len(names) < 40
    assert not [name for name in names if "/reports" in name]


def test_each_queues_delayed_jobs_are_counted_as_they_arrive(broker, connect):
    now = time.time()
    broker.put([job(queue="far", due=now + 500), job(queue="both", due=now + 400)])
    for queue in "near", "both", "near":
        broker.put([job(queue=queue, due=time.time() + 0.2)])
    expected = {"far": Counts(scheduled=1), "both": Counts(1, 1), "near": Counts(queued=2)}
    eventually(connect().counts, expected)


def test_the_notes_of_delayed_jobs_stay_few_and_small(broker, stranger, namespace):
    now = time.time()
    for start in range(0, 12_000, 1000):
        broker.put(
            [job(queue=f"q{n % 3}", due=now + 100 + n / 99) for n in range(start, start + 1000)]
        )
    for _ in range(2):
        eventually(broker.counts, {f"q{n}": Counts(scheduled=4000) for n in range(3)})
    eventually(lambda: stranger.size(f"taskhub:{namespace}/due-times").messages, 3)


def test_notes_that_a_dead_reader_left_beside_their_summary_count_once():
    notes = [due_times.Note(Q, [(time.time() + DAY, 1)]) for _ in range(3)]
    first, second = due_times._summary(notes[:1]), due_times._summary(notes[:2])
    for left in [*notes, first], [notes[2], second, first], [*notes, replace(notes[2]), second]:
        assert sum(number for _, number in due_times._summary(left).times) == 3


@pytest.mark.filterwarnings("ignore:BlockingConnection")
def test_the_delay_queues_of_0_1_are_counted_and_may_be_deleted(server, connect, stranger):
    raw.write_amqp(server.url, raw.loads(Path(raw.__file__).with_name("amqp.json").read_text()))
    broker = connect(namespace=raw.NAMESPACE)
    broker.put([job(queue="default", due=time.time() + LONG)])
    counts = broker.counts()["default"]
    assert (counts.queued + counts.scheduled, counts.failed) == (4, 1)
    eventually(lambda: broker.counts()["default"], Counts(queued=3, scheduled=1, failed=1))

    old = f"taskhub:{raw.NAMESPACE}/delay.4:default"
    stranger.control.get().channel().delete(old, patience=10)
    assert broker.counts()["default"] == Counts(queued=3, scheduled=1, failed=1)
    assert stranger.size(old) is None


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_producer_hears_of_an_ending_that_came_while_it_was_away(server, connect, stranger, kind):
    url, value = f"{server.url}?queue_type={kind}", Value(os.urandom(2 * LIMIT))
    with closing(Proxy(server.port)) as proxy:
        producer, worker = connect(url.replace(str(server.port), str(proxy.port))), connect(url)
        producer.put([job("a")])
        with proxy.cut():
            eventually(lambda: is_gone(stranger, producer._reports.queue))
            outcome = {"state": State.SUCCEEDED, "due": time.time() + LONG, "result": value}
            assert worker.settle([changed(*claim(worker), **outcome)]) == [True]
        eventually(lambda: producer.lookup(["a"])[0].result, value)


def test_holders_of_long_jobs_use_the_same_queues_one_after_another(
    server, connect, stranger, namespace
):
    url = f"{server.url}?consumer_timeout=1000"
    consumers = partial(consumers_of_held, stranger, namespace)
    first, second, third = connect(url), connect(url), connect(url)
    holds = [running(first), running(second)]
    eventually(consumers, [1, 1])
    assert first.settle([done(holds[0])]) == [True]
    first.close()
    eventually(lambda: sum(consumers()), 1)
    running(third)
    eventually(consumers, [1, 1])
    expect_counts(third, running=2)


def test_holders_that_find_a_queue_free_at_the_same_moment_do_not_share_it(
    server, connect, stranger, namespace, monkeypatch
):
    url, declare = f"{server.url}?consumer_timeout=1000", Topology.declare
    both = threading.Barrier(2, timeout=PATIENCE)

    def together(self, *queues):
        replies = declare(self, *queues)
        if queues[0].queue.endswith("/held.0"):
            both.wait()
        return replies

    monkeypatch.setattr(Topology, "declare", together)
    holders = [connect(url), connect(url)]
    holds = [running(holder) for holder in holders]
    eventually(lambda: consumers_of_held(stranger, namespace), [1, 1])
    for holder, hold in zip(holders, holds, strict=True):
        assert holder.settle([done(hold)]) == [True]
    expect_counts(holders[0])


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_notes_that_another_process_is_reading_are_not_taken_for_none(
    server, connect, stranger, namespace, kind
):
    broker, notes = connect(f"{server.url}?queue_type={kind}"), f"taskhub:{namespace}/due-times"
    broker.put([job(due=time.time() + DAY)])
    with take_turn(stranger, notes, least=1), pytest.raises(Locked):
        due_times._read(broker._topology, patience=0.5)
    expect_counts(broker, scheduled=1)


@pytest.mark.parametrize("purpose", ["registry", f"5:{Q}"])
def test_a_queue_that_never_had_a_leader_is_made_again(
    server, connect, quorum, namespace, monkeypatch, purpose
):
    name, call = Layout(namespace, True).shared(purpose), Server.call

    def dying(self, *methods):
        replies = call(self, *methods)
        if getattr(methods[0], "queue", None) == name:
            on_queue(server, name, "ra:force_delete_server(quorum_queues, Id)")
            raise Unavailable("the node has died")
        return replies

    with monkeypatch.context() as patch:
        patch.setattr(Server, "call", dying)
        with pytest.raises(Unavailable, match="has died"):
            connect(quorum).put([job("lost", priority=5)])
    monkeypatch.setattr(creating, "LEADERLESS", 1)
    assert ids([running(connect(quorum), job("a", priority=5))]) == ["a"]


def test_a_queue_that_has_lost_its_leader_is_neither_called_empty_nor_made_again(
    server, connect, quorum, namespace, monkeypatch
):
    name, broker = f"taskhub:{namespace}:{Q}", connect(quorum)
    broker.put([job("a")])
    on_queue(server, name, "ra:stop_server(quorum_queues, Id)")
    with monkeypatch.context() as patch:
        patch.setattr(connection, "PATIENCE", 2)
        for counter in broker, connect(quorum):
            with pytest.raises(Unavailable):
                counter.counts()
    on_queue(server, name, "ra:restart_server(quorum_queues, Id)")
    assert ids(claim(connect(quorum))) == ["a"]
