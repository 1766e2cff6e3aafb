"""What hooks and records say, in the detail that integrations rely on."""

import json
from datetime import timedelta

import pytest

from taskhub import Hub, Invalid, current_job


@pytest.fixture
def hub(tmp_path):
    with Hub(f"sqlite:///{tmp_path}/jobs.db", attempts=1) as hub:
        yield hub


def test_members_inherit_the_headers_that_a_hook_gives_their_group(hub):
    @hub.task
    def origin() -> str:
        return current_job().headers["origin"]

    hub.on_enqueue(lambda draft: draft.headers.setdefault("origin", draft.id))
    job = hub.group([origin.call(), hub.group([origin.call()])]).enqueue()
    hub.run_pending()
    assert job.result(0) == [job.id, [job.id]]


def test_hooks_see_a_group_without_a_task_or_a_queue(hub):
    @hub.task
    def fail() -> None:
        raise ValueError

    seen = []
    hub.on_enqueue(seen.append)
    hub.on_event(seen.append)
    hub.group([fail.call()]).enqueue()
    hub.run_pending()
    group, member = ("", ""), (fail.name, "default")
    assert [(each.task, each.queue) for each in seen] == [group, member, member, group]


def test_a_failure_names_its_class_in_full(hub):
    @hub.task
    def parse() -> None:
        json.loads("")

    job = parse.enqueue()
    hub.run_pending()
    assert job.info().failure.kind == "json.decoder.JSONDecodeError"


def test_a_delayed_job_is_ready_since_its_delay_ended(hub):
    assert hub.call("later", delay=3600).enqueue().info().ready_at is None
    job = hub.call("soon", delay=0.05).enqueue()
    while (info := job.info()).state == "scheduled":
        pass
    delay = info.ready_at - info.enqueued_at
    assert abs(delay - timedelta(seconds=0.05)) < timedelta(milliseconds=1)


def test_a_flow_can_be_checked_without_storing_it(hub):
    @hub.task
    def square(n: int) -> int:
        return n * n

    square.call(2).then(square).check()
    with pytest.raises(Invalid, match="'n'"):
        square.call("two").then(square).check()
    assert hub.stats()["default"].total == 0
