"""Calls to the backend that are slow, fail or lose their replies at the worst moment."""

import gc
import random
import threading
import time
import weakref
from contextlib import closing, contextmanager, suppress
from functools import partial

import pytest

from taskhub import Abort, Hub, TaskhubError, Unavailable, current_job
from taskhub.backend import MAX_RECORD, Change, Extend, Hold, Record, pack, show_lease
from taskhub.features.durable import upkeep
from taskhub.features.durable.layout import Owner
from taskhub.features.limits import waiting_list
from taskhub.storage.plan import Plan, carry_out, write
from taskhub.storage.sqlite import SQLite
from taskhub.testing.contract.kit import PATIENCE, eventually
from taskhub_spool import Spool

CALLS = ("now", "put", "claim", "extend", "settle", "seize", "lookup", "get", "swap", "scan")


@pytest.fixture(params=["plain", "batching"])
def hub(request, tmp_path, monkeypatch):
    if request.param == "plain":
        monkeypatch.delattr(SQLite, "apply")
    with Hub(f"sqlite:///{tmp_path}/jobs.db?synchronous=off") as hub:
        yield hub


@pytest.fixture
def link(monkeypatch):
    """Decorate `around(name, args, call)` to have it make each outermost call to SQLite."""
    inside = threading.local()

    def install(around):
        def wrap(name, method):
            def outermost(self, *args):
                if getattr(inside, "call", False):
                    return method(self, *args)
                inside.call = True
                try:
                    return around(name, args, lambda: method(self, *args))
                finally:
                    inside.call = False

            return outermost

        for name in (*CALLS, *["apply"] * hasattr(SQLite, "apply")):
            monkeypatch.setattr(SQLite, name, wrap(name, getattr(SQLite, name)))

    return install


@contextmanager
def working(hub, **options):
    """A worker on a thread, so that its calls go through the test's own `link`."""
    worker = hub.worker(**{"processes": 1, "grace": 0.1} | options)
    thread = threading.Thread(target=worker.run, daemon=True)
    thread.start()
    eventually(lambda: worker.status.runners)
    try:
        yield
    finally:
        worker.stop()
        thread.join(PATIENCE)


def settles(name, args, id):
    writes = args[0] if name == "apply" else []
    holds = args[0] if name == "settle" else [h for w in writes for h in getattr(w, "holds", ())]
    return any(hold.record.id == id for hold in holds)


def test_a_job_that_is_handed_back_is_not_overtaken(hub, link, trail):
    @hub.task
    async def makes_the_worker_probe(): ...

    step = hub.task(name="step")(lambda priority: trail.mark("step", priority) or time.sleep(0.05))
    link(lambda name, args, call: time.sleep(0.15 * (name == "settle")) or call())
    hub.enqueue_many(step.using(priority=priority).call(priority) for priority in range(5))
    hub.worker(processes=1, prefetch=0).run(burst=True)
    assert trail.values("step") == [4, 3, 2, 1, 0]


def test_a_backoff_function_that_hangs_holds_up_no_timeout_and_no_settle(hub, trail):
    def backoff(attempt):
        trail.mark("asked")
        trail.block()
        return 0

    failing = hub.task(name="failing", attempts=2, backoff=backoff)(lambda: 1 / 0).enqueue()
    slow = hub.task(name="slow", timeout=0.1, attempts=1)(lambda: time.sleep(600))
    with working(hub):
        trail.expect("asked")
        assert slow.enqueue().wait(PATIENCE) == "failed"
        assert failing.status() == "running"
        trail.mark("go")
        assert failing.wait(PATIENCE) == "failed"


@pytest.mark.parametrize("options", [{}, {"keep": 0}, {"concurrency": 1}, {"unique": True}])
@pytest.mark.parametrize("fault", ["its reply", "the next call"])
def test_a_success_is_announced_once_though_its_settle_meets_a_fault(hub, link, fault, options):
    outcomes, settlers, struck = [], [], []
    hub.on_event(lambda event: outcomes.append(event.outcome))
    job = hub.task(name="once", **options)(lambda: None).enqueue()

    @link
    def strike_once(name, args, call):
        if threading.get_ident() in settlers and not struck:
            struck.append(name)
            raise Unavailable("the link dropped")
        reply = call()
        if settles(name, args, job.id):
            settlers.append(threading.get_ident())
            if fault == "its reply" and not struck:
                struck.append(name)
                raise Unavailable("the reply was lost")
        return reply

    hub.worker(processes=1).run(burst=True)
    assert outcomes == ["succeeded"]


@pytest.mark.parametrize("lost", ["the request", "the reply"])
def test_an_outage_while_a_limit_is_checked_does_not_cost_a_lease(hub, link, lost):
    struck = []

    @link
    def strike_once(name, args, call):
        if name == "swap" and args[0][0].key.startswith("gate/") and not struck:
            struck.append(lost == "the reply" and call())
            raise Unavailable("the link dropped")
        return call()

    hub.queue("default", lease=600)
    job = hub.task(name="limited", concurrency=1)(lambda: "done").enqueue()
    with working(hub):
        assert job.result(PATIENCE) == "done"
    assert struck


def test_jobs_under_one_limit_start_oldest_first_over_a_jittery_link(hub, link, trail):
    step = hub.task(name="step", concurrency=1)(lambda n: trail.mark("step", n))
    jitter = random.Random(1)
    link(lambda name, args, call: time.sleep(jitter.uniform(0, 0.004)) or call())
    with working(hub, prefetch=0):
        for first in range(0, 40, 4):
            jobs = []
            for n in range(first, first + 4):
                jobs.append(step.enqueue(n))
                time.sleep(jitter.uniform(0, 0.012))
            hub.results(jobs, PATIENCE)
    assert trail.values("step") == list(range(40))


def test_outages_under_one_job_are_not_taken_for_crashes(tmp_path, link, trail):
    hub, down = Hub(f"sqlite:///{tmp_path}/jobs.db?synchronous=off", lease=0.6), threading.Event()

    @hub.task(name="long")
    def long():
        trail.mark("started")
        time.sleep(60 * (len(trail.marks("started")) <= 6))
        return "done"

    @link
    def outage(name, args, call):
        if down.is_set():
            raise Unavailable("the server is down")
        return call()

    job = long.enqueue()
    with hub, working(hub):
        for starts in range(1, 7):
            trail.expect("started", starts)
            down.set()
            time.sleep(0.7)  # longer than the lease
            down.clear()
        assert job.result(PATIENCE) == "done"
        assert job.info().crashes <= 1  # the last excuse may come after the next claim


def test_members_with_large_inputs_are_put_in_bounded_batches(hub, link):
    make = hub.task(name="make")(lambda: "x" * 2**20)
    size, weights = hub.task(name="size")(lambda text: len(text)), []

    @link
    def weigh(name, args, call):
        writes = args[0] if name == "apply" else []
        records = (
            args[0] if name == "put" else [r for w in writes for r in getattr(w, "records", ())]
        )
        weights.append(sum(len(pack(record)) for record in records))
        return call()

    job = make.call().then(hub.group(size.call() for _ in range(20))).enqueue()
    hub.run_pending()
    assert job.result(0) == [2**20] * 20
    assert 2**20 < max(weights) <= MAX_RECORD


def test_every_enqueue_that_races_close_returns(hub, link):
    link(lambda name, args, call: time.sleep(0.005 * (name == "put")) or call())
    hub.on_enqueue(lambda draft: time.sleep(random.uniform(0, 0.01)))
    over = threading.Event()

    def produce():
        while not over.is_set():
            with suppress(TaskhubError):
                hub.call("anything").enqueue()

    threads = [threading.Thread(target=produce, daemon=True) for _ in range(8)]
    for thread in threads:
        thread.start()
    for _ in range(20):
        time.sleep(0.03)
        hub.close()
    over.set()
    eventually(lambda: not any(thread.is_alive() for thread in threads))


def test_nothing_calls_a_backend_after_its_hub_has_closed(hub, link):
    job, closed, late = hub.call("never").enqueue(), threading.Event(), []
    link(lambda name, args, call: late.append(name) if closed.is_set() else call())
    with pytest.raises(TimeoutError):
        job.wait(0.05)
    with hub._app.connection.endings.watching(job.id, None):
        hub.close()
        closed.set()
        eventually(lambda: "taskhub-watcher" not in [each.name for each in threading.enumerate()])
    assert late == []


def test_deliveries_whose_leases_ran_out_are_forgotten(tmp_path, monkeypatch):
    class Receipt(dict):
        pass

    alive, claim = weakref.WeakValueDictionary(), Spool.claim

    def with_receipts(self, *args):
        found = claim(self, *args)
        for hold in found.holds:
            hold.delivery = alive[id(hold)] = Receipt()
        return found

    def none_is_left():
        assert queue.claim() is None
        gc.collect()
        return not alive

    monkeypatch.setattr(Spool, "claim", with_receipts)
    with Hub(f"spool://{tmp_path}/spool", store=f"sqlite:///{tmp_path}/store.db") as hub:
        queue = hub.queue("work", lease=0.2)
        job = queue.put(1)
        assert queue.claim(wait=PATIENCE)  # and dropped, as by a handler that raised
        assert alive
        job.cancel()
        eventually(none_is_left)


def test_a_group_of_groups_goes_on_when_it_is_retried_beside_a_worker(hub, trail):
    leaf = hub.task(name="leaf", attempts=1)(lambda: 1 // len(trail.marks("mended")))
    job = hub.group(hub.group([leaf.call()]) for _ in range(60)).enqueue()
    with working(hub):
        assert job.wait(PATIENCE) == "failed"
        trail.mark("mended")
        assert job.retry()
        assert job.result(PATIENCE) == [[1]] * 60


def test_a_retried_group_fails_with_its_members_latest_failure(hub):
    reasons = iter(["disk full", "bad password"])

    @hub.task
    def leaf():
        raise Abort(next(reasons))

    job = hub.group([leaf.call()]).enqueue()
    hub.run_pending()
    job.retry()
    hub.run_pending()
    assert job.info().failure.message == "bad password"


def test_a_start_that_was_never_counted_is_not_given_back(hub, link):
    rated, down = hub.task(name="rated", rate="2/d")(lambda: None), []
    link(lambda name, args, call: call() if name != "swap" or not down else down.pop()())
    rated.enqueue()
    hub.run_pending()
    hub.enqueue_many([rated.call()] * 3)

    def fail():
        raise Unavailable("the link dropped")

    down.append(fail)
    with pytest.raises(Unavailable):
        hub.run_pending()
    assert hub.run_pending() == 1


def test_large_waiting_jobs_are_woken_a_few_at_a_time(hub, link):
    queue, weights = hub.queue("narrow", rate="8/s"), []
    queue.put_many(["x" * 2**22] * 16)

    @link
    def weigh(name, args, call):
        reply = call()
        if name == "seize":
            weights[-1] += sum(len(hold.record.body) for hold in reply)
        elif name in ("scan", "claim"):
            weights.append(0)
        return reply

    for lease in queue.drain():
        lease.complete()
    assert max(weights) <= MAX_RECORD + 2**22


def test_a_job_that_was_about_to_be_woken_at_an_outage_is_woken_after_it(hub, link):
    queue, down = hub.queue("narrow", concurrency=1), []
    queue.put_many(["first", "second"])
    first = queue.claim()
    assert queue.claim() is None

    @link
    def drop_after_seize(name, args, call):
        if name in ("apply", "swap") and down == ["seized"]:
            down.append("dropped")
            raise Unavailable("the link dropped")
        if name == "seize" and not down:
            down.append("seized")
        return call()

    with pytest.raises(Unavailable):
        first.complete()
    first.complete()
    assert queue.claim().body == "second"


def test_a_strangers_message_that_reaches_two_queues_is_a_job_in_each(tmp_path):
    url = f"spool:///{tmp_path}/spool"
    with Hub(url, store=f"sqlite:///{tmp_path}/jobs.db") as hub:
        with closing(Spool(url, hub.namespace)) as broker:
            broker.put([Record("m1", queue, body=b'"news"') for queue in "ab"])
        leases = [hub.queue(queue).claim() for queue in "ab"]
        assert [lease and lease.body for lease in leases] == ["news", "news"]


def test_a_job_that_is_refused_admitted_and_refused_again_stays_on_its_waiting_list(hub, link):
    queue = hub.queue("q", concurrency=1)
    queue.put_many(["first", "waiter", "rival"])
    leases = [queue.claim()]
    races = [lambda: leases.pop().complete(), lambda: leases.append(queue.claim())]

    @link
    def around(name, args, call):
        if name in ("swap", "apply") and races:
            races.pop(0)()
        return call()

    assert queue.claim() is None
    assert [lease.body for lease in leases] == ["rival"]
    leases.pop().complete()
    assert queue.claim().body == "waiter"


def refuse_one_check(link):
    """The first lease that is checked seems gone, as when a slow renewal lands just too late."""
    refused = []

    @link
    def around(name, args, call):
        checks = args[0][0].holds if name == "apply" and isinstance(args[0][0], Extend) else ()
        holds = args[0] if name == "extend" else checks
        if refused or threading.current_thread().name == "taskhub-leases" or not holds:
            return call()
        refused.append(answer := [False] * len(holds))
        return [answer] if checks else answer

    return refused


@pytest.mark.parametrize("work", ["a member", "a step before a group"])
def test_a_job_is_not_settled_without_its_effects_if_its_lease_comes_back(hub, link, work):
    hub.queue("default", lease=1)
    one = hub.task(name="one")(lambda: 1)
    group = hub.group([one.call(), one.call()])
    job = (group if work == "a member" else one.call().then(group, pass_result=False)).enqueue()
    refused = refuse_one_check(link)
    with working(hub):
        assert job.result(PATIENCE) == [1, 1]
    assert refused


def test_a_group_is_not_cancelled_without_its_members_if_its_lease_comes_back(hub, link):
    job = hub.group([hub.task(name="member")(lambda: 1).call()]).enqueue()
    [member], refused = job.members(), refuse_one_check(link)
    eventually(job.cancel)
    assert refused
    assert (job.status(), hub.job(member.id).status()) == ("cancelled", "cancelled")


def test_a_job_stays_on_its_waiting_list_if_its_lease_only_seems_to_have_expired(hub, link):
    queue, connection = hub.queue("q", concurrency=1), hub._app.connection
    queue.put_many(["first", "waiter"])
    first, lookup, looked = queue.claim(), SQLite.lookup, []

    def as_expired(self, *args):
        for record in (records := lookup(self, *args)):
            show_lease(record, record.holder, live=False)
        return records

    @link
    def before_it_is_blocked(name, args, call):
        if name == "get" and not looked and (listed := list(connection.scan(waiting_list.PREFIX))):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(SQLite, "lookup", as_expired)
                entries = [waiting_list.entry(*pair) for pair in listed]
                looked.append(waiting_list.remove_stale(hub._app, entries))
        return call()

    assert queue.claim() is None
    assert looked == [0]
    first.complete()
    assert queue.claim().body == "waiter"


def test_a_woken_job_is_not_held_up_while_its_entry_is_removed(hub, link):
    queue, calls = hub.queue("q", concurrency=1), []
    queue.put_many(["first", "waiter"])
    first = queue.claim()
    assert queue.claim() is None
    entries = [waiting_list.entry(*pair) for pair in hub._app.connection.scan(waiting_list.PREFIX)]
    first.complete()
    link(lambda name, args, call: calls.append(name) or call())
    assert waiting_list.remove_stale(hub._app, entries) == 1
    assert "seize" not in calls


@pytest.mark.parametrize("then", ["a group", "another queue"])
def test_an_entry_that_a_crash_left_does_not_hold_up_its_jobs_next_step(hub, then):
    limit = {"concurrency": 1, "key": "shared"}
    step, queue = hub.task(name="step", **limit)(lambda: 1), hub.queue("q", **limit)
    following = hub.group([step.call()]) if then == "a group" else step.using(queue="b").call()
    job = hub.task(name="first")(lambda: 0).call().then(following, pass_result=False).enqueue()
    queue.put("takes the room")
    lease, connection = queue.claim(), hub._app.connection
    hub.run_pending(["default", "b"])
    [(key, _)] = connection.scan(waiting_list.PREFIX)
    earlier = Hold(Record(job.id, "default"), "default", "an earlier lease")
    left = waiting_list.key_of(waiting_list.limit_in(key), earlier.record)
    write(connection, additions=[Change(left, None, waiting_list.value_of(earlier))])
    lease.complete()
    hub.run_pending(["default", "b"])
    assert job.result(0) == ([1] if then == "a group" else 1)


def test_a_stalled_claim_leaves_the_entry_of_its_jobs_next_holder(hub):
    connection, record = hub._app.connection, Record("job", "q")
    stalled, current = (Hold(record, "q", f"token {since} worker") for since in (100, 130))
    for hold in stalled, current, stalled:
        carry_out(connection, Plan(30), partial(waiting_list.add, connection, {"entry": hold}))
    assert connection.value("entry") == waiting_list.value_of(current)


def test_a_signals_timer_is_kept_for_a_job_whose_lease_seems_to_have_expired(hub):
    job = hub.task(name="waits")(lambda: current_job().receive("go")).enqueue()
    hub.run_pending()
    job.signal("go")
    [ready] = hub._app.connection.lookup([job.id])
    assert job.status() == "queued"
    assert list(upkeep.look(hub._app, [owner := Owner.of(ready)])) == [owner.scope]
