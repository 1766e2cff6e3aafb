"""Data that format 1 left on each server, which every later version must open and finish."""

from contextlib import suppress
from pathlib import Path

import pytest

from faults.format1 import raw
from faults.format1.make import make_hub
from taskhub import JobNotFound
from taskhub.testing.contract.harness import failed, run_until

EVERYWHERE = ["chained", "failed 1", "queued", "retried 2", "scheduled", "tick", "tick"]
WITH_A_STORE = ["done", "half done", "parked", "running", "unique"]


@pytest.mark.filterwarnings("ignore:BlockingConnection")
@pytest.mark.parametrize("backend", ["sqlite", "redis", "mongo", "amqp"])
def test_stored_jobs_run_to_their_ends(backend, request, tmp_path):
    on_file = backend == "sqlite"
    url = f"sqlite:///{tmp_path}/jobs.db" if on_file else request.getfixturevalue(f"{backend}_url")
    data = raw.loads(Path(raw.__file__).with_name(f"{backend}.json").read_text())
    ids, ran = dict(data.pop("ids")), []
    getattr(raw, f"write_{backend}")(url, data)

    with make_hub(url, ran, mended=True) as hub:
        assert [schedule.id for schedule in hub.scheduler.list()] == ["ticks"]
        assert [(job.id, job.last_error) for job in failed(hub)] == [
            (ids["failed"], "Abort: not yet")
        ]
        with hub.queue("plain").claim(wait=30) as lease:
            assert lease.body == {"plain": "message"}
        if hub.has_store():
            assert hub.call("echo", ["unique"], unique=True).enqueue().id == ids["unique"]
            assert hub.job(ids["succeeded"]).result(0) == "succeeded"
            assert hub.job(ids["group"]).info().progress.fraction == 0.5
            assert hub.job(ids["queued"]).info().headers == {"a": "b"}
            with suppress(JobNotFound):  # a cancelled job is kept for a day
                assert hub.job(ids["cancelled"]).status() == "cancelled"

        assert hub.retry() == 1
        expected = sorted(EVERYWHERE + WITH_A_STORE * hub.has_store())
        run_until(hub, lambda: len(ran) >= len(expected))
        assert sorted(ran) == expected
        assert hub.scheduler.list() == []
        if hub.has_store():
            assert hub.job(ids["group"]).result(0) == "half done"
