"""When a lease is due to be renewed."""

import time

import pytest

from taskhub import Hub
from taskhub.core import leases
from taskhub.core.claimed import ClaimedJob
from taskhub.core.events import Outcome


@pytest.mark.parametrize(
    ("outcome", "age", "is_due"),
    [(None, 2, True), (Outcome.SUCCEEDED, 2, False), (Outcome.SUCCEEDED, 1000, True)],
)
def test_only_a_job_that_may_be_cancelled_is_renewed_early(outcome, age, is_due):
    with Hub("memory://", lease=3600) as hub:
        hub.queue("mail").put(1)
        [hold] = hub._app.connection.backend.claim("mail", 1, "token", 3600).holds
        job = ClaimedJob(hold, hold.record, renewed=time.monotonic() - age, outcome=outcome)
        assert bool(leases.due(hub._app, [job])) == is_due
