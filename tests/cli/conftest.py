"""An operator's shell: a folder with an app in it, and the `taskhub` command."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from taskhub import Hub
from taskhub.cli import main

COMMAND = [sys.executable, "-m", "taskhub"]
PATIENCE = 120


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Shell:
    def __init__(self, folder, capsys, monkeypatch):
        self.folder, self._capsys, self._monkeypatch = folder, capsys, monkeypatch
        self._started = []

    def __call__(self, *words, code=0):
        """Run a command in this process, which is far quicker than starting one."""
        self._capsys.readouterr()
        self._monkeypatch.setattr(sys, "argv", ["taskhub", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            main()
        return _checked(Ran(ending.value.code or 0, *self._capsys.readouterr()), code)

    def run(self, *words, code=0, input=""):
        done = subprocess.run(
            [*COMMAND, *words], input=input, capture_output=True, text=True, timeout=PATIENCE
        )
        return _checked(Ran(done.returncode, done.stdout, done.stderr), code)

    def start(self, *words, **streams):
        # A shell starts background jobs with SIGINT ignored, which the command would inherit.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = subprocess.Popen([*COMMAND, *words], text=True, **streams)
        signal.signal(signal.SIGINT, previous)
        self._started.append(process)
        return process

    def on_terminal(self, *words):
        ours, theirs = pty.openpty()
        process = self.start(*words, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                shown += data
        assert process.wait(PATIENCE) == 0, shown
        return shown.decode()

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (value := condition()):
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.05)
        return value

    def close(self):
        for process in self._started:
            with process:
                process.terminate()


def _checked(ran, code):
    assert code in (None, ran.code), ran
    assert ran.code == 0 or "Traceback" not in ran.err, ran.err
    return ran


@pytest.fixture
def sh(tmp_path, capsys, monkeypatch):
    for name in [*(name for name in os.environ if name.startswith("TASKHUB_")), "FORCE_COLOR"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # so that `health` sees no other test's worker
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).with_name("shop.py"), tmp_path)
    shell = Shell(tmp_path, capsys, monkeypatch)
    yield shell
    shell.close()
    if shop := sys.modules.pop("shop", None):
        shop.hub.close()


@pytest.fixture
def shop(sh):
    """The app, imported here."""
    sys.path.insert(0, str(sh.folder))
    import shop

    return shop


@pytest.fixture
def hub(sh):
    """A hub on the same database, with no tasks."""
    with Hub() as hub:
        yield hub
