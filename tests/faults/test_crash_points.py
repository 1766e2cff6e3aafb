"""A worker dies, stalls or loses a reply at each of its calls to the backend in turn."""

import itertools
from contextlib import suppress

import pytest

from taskhub import Hub, Unavailable
from taskhub.engine.intake import Intake
from taskhub.engine.run import Report
from taskhub.engine.settlement import settle

LEASE = 30
WRITES = ("put", "claim", "extend", "settle", "seize", "swap")


class Died(BaseException):
    pass


class Stage:
    """A hub on a real database, with one fault after the database's `at`-th write."""

    def __init__(self, fault, at):
        self.hub, self.ran = Hub("memory://", lease=LEASE), []
        self.connection = self.hub._app.connection
        self._fault, self._left = fault, at

    def arm(self):
        for name in WRITES:
            setattr(self.connection.backend, name, self._wrap(name))

    def skip(self, seconds):
        self.connection.backend.skew += seconds
        self.connection.clock.sync()

    def _wrap(self, name):
        write = getattr(self.connection.backend, name)

        def wrapped(*args):
            answer = write(*args)
            self._left -= 1
            if self._left == 0:
                self._fault(self)
            return answer

        return wrapped

    @property
    def has_struck(self):
        return self._left <= 0


def die(stage):
    raise Died


def lose_reply(stage):
    raise Unavailable("the reply was lost")


def stall(stage):
    stage.skip(LEASE + 1)


def be_overtaken(stage):
    """Another worker does all that it can meanwhile, and then this one dies."""
    stage.skip(2)
    stage.hub.run_pending()
    raise Died


def fall_behind(stage):
    """Another worker does all that it can meanwhile, and then this one goes on, still in time."""
    stage.skip(LEASE - 5)
    stage.hub.run_pending()


def each_point(fault, scenario):
    """`scenario` sets up, yields the work that is to be disturbed, and then checks the end."""
    for at in itertools.count(1):
        stage = Stage(fault, at)
        with stage.hub:
            steps = scenario(stage)
            work = next(steps)
            stage.arm()
            with suppress(Died, Unavailable):
                work()
            if not stage.has_struck:
                assert at > 5
                return
            for _ in range(6):
                stage.skip(LEASE + 1)
                stage.hub.run_pending()
            next(steps, None)


def nested_groups(stage):
    one = stage.hub.task(name="one")(lambda: 1)
    total = stage.hub.task(name="total")(lambda parts: sum(parts))
    inner = stage.hub.group([one.call(), one.call()]).then(total)
    job = stage.hub.group([inner, one.call()]).then(total).enqueue()
    yield stage.hub.run_pending
    assert job.result(0) == 3


def failing_group(stage):
    broken = stage.hub.task(name="broken", attempts=1)(lambda: 1 / 0)
    alert = stage.hub.task(name="alert")(lambda failure: stage.ran.append(failure))
    job = stage.hub.group([broken.call(), broken.call()]).catch(alert).enqueue()
    yield stage.hub.run_pending
    assert job.status() == "failed"
    assert stage.ran


def crowded_limit(stage):
    app, alone = stage.hub._app, stage.hub.task(name="alone", concurrency=1)(lambda: None)
    jobs = [alone.enqueue() for _ in range(3)]

    def work():
        batch = Intake(app).claim("default", 3)
        settle(app, batch.aside)
        batch.ready[0].judge(Report(), "worker", stage.connection.clock.now())
        settle(app, batch.ready)
        stage.hub.run_pending()

    yield work
    assert [job.status() for job in jobs] == ["succeeded"] * 3


def schedule(stage):
    tick = stage.hub.task(name="tick")(lambda: stage.ran.append(1))
    stage.hub.scheduler.add(tick.call(), every=10, repeats=3)
    stage.skip(11)
    yield stage.hub.run_pending
    assert len(stage.ran) >= 3
    assert stage.hub.scheduler.list() == []


@pytest.mark.parametrize("fault", [die, lose_reply, stall, be_overtaken, fall_behind])
@pytest.mark.parametrize("scenario", [nested_groups, failing_group, crowded_limit, schedule])
def test_the_work_ends_wherever_the_fault_strikes(fault, scenario):
    each_point(fault, scenario)
