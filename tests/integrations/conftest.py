"""Real workers, run by the command line on the apps in `apps/`."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from taskhub import Hub

APPS = Path(__file__).with_name("apps")
PATIENCE = 120


class Site:
    """An empty backend and a folder, and the processes that share them."""

    def __init__(self, folder):
        self.folder, self.url = folder, f"sqlite:///{folder}/jobs.db"
        self.hub = Hub(self.url, namespace="test")
        self.env = os.environ | {
            "TASKHUB_URL": self.url,
            "TASKHUB_STORE": "",
            "TASKHUB_NAMESPACE": "test",
            "PYTHONPATH": str(APPS),
            "DJANGO_SETTINGS_MODULE": "mysite.settings",
        }

    def python(self, *args):
        with self.running(*args) as process:
            assert process.wait(PATIENCE) == 0

    def burst(self, app):
        self.python(*self._worker(app), "--burst")

    def worker(self, app, *options):
        return self.running(*self._worker(app), *options)

    @contextmanager
    def running(self, *args):
        with subprocess.Popen([sys.executable, *args], cwd=self.folder, env=self.env) as process:
            try:
                yield process
            finally:
                process.terminate()

    @staticmethod
    def until(condition):
        deadline = time.monotonic() + PATIENCE
        while not (value := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return value

    @staticmethod
    def _worker(app):
        return "-m", "taskhub", "worker", app, "--processes=1"


@pytest.fixture
def site(tmp_path):
    with (site := Site(tmp_path)).hub:
        yield site


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    with (site := Site(tmp_path_factory.mktemp("site"))).hub:
        yield site
