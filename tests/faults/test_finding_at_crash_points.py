"""Tags, totals of failures and `run_now`, with a fault after each call to the backend in turn."""

import pytest

from faults.test_crash_points import die, each_point, lose_reply, lose_request, stall
from taskhub import current_job
from taskhub.features.tags import Tags


def ids(jobs):
    return {job.id for job in jobs}


def tagging_failing_and_retrying(stage):
    hub = stage.hub
    work = hub.task(name="work", tags=["all"], attempts=1)(lambda by: 1 / by)
    later = hub.task(name="later", tags=["all"])(lambda value: None)

    def disturbed():
        hub.enqueue_many([work.call(0), work.call(0), work.call(1).then(hub.group([later]))])
        hub.run_pending()
        hub.retry(ids=[hub.jobs("failed")[0].id])

    yield disturbed
    assert ids(hub.jobs(tag="all")) == ids(hub.jobs())
    failed = hub.jobs("failed")
    assert sum(group.count for group in hub.failures()) == len(failed)
    assert ids(hub.jobs("failed", task="work")) == ids(failed)
    hub.purge("failed")
    stage.skip(2 * 86400)
    for _ in range(2):
        hub._app.features.get(Tags).maintain(None)
    assert (
        hub.failures() == [*stage.connection.scan("tag/"), *stage.connection.scan("failed/")] == []
    )


def ending_a_sleep(stage):
    job = stage.hub.task(name="nap")(lambda: current_job().sleep("nap", 10**6)).enqueue()
    stage.hub.run_pending()
    yield lambda: (job.run_now(), stage.hub.run_pending())
    job.run_now()
    stage.hub.run_pending()
    assert job.status() == "succeeded"


@pytest.mark.parametrize("fault", [die, lose_request, lose_reply, stall])
@pytest.mark.parametrize("scenario", [tagging_failing_and_retrying, ending_a_sleep])
def test_every_job_is_found_wherever_the_fault_strikes(fault, scenario):
    each_point(fault, scenario, batching=False)
