from contextlib import closing

import pytest

from taskhub import Fixed, Hub
from taskhub.testing.contract.harness import Trail, Workers


@pytest.fixture
def hub():
    with Hub("memory://", backoff=Fixed(0)) as hub:
        hub.stats()  # so that forks share its database
        yield hub


@pytest.fixture
def trail(tmp_path):
    return Trail(tmp_path)


@pytest.fixture
def workers(trail):
    with closing(Workers(trail)) as workers:
        yield workers
