"""The shipped suite, run as a backend's author runs it, catches each broken backend."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from contract.broken_backends import BROKEN
from entry_points import declare


def run_suite(folder, test, *options):
    """Run in a folder that has no configuration, and return the process with its test cases."""
    module, separator, name = test.partition("::")
    command = [sys.executable, "-m", "pytest", "--junitxml=report.xml", *options, "--pyargs"]
    process = subprocess.run(
        [*command, f"taskhub.testing.contract.{module}{separator}{name}"],
        cwd=folder,
        env=os.environ
        | {
            "PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[1])]),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # which halves the time to start
            "PYTEST_PLUGINS": "taskhub.testing.options",
            "TASKHUB_CONTRACT_PATIENCE": "1",
        },
        capture_output=True,
        text=True,
    )
    return process, list(ElementTree.parse(folder / "report.xml").iter("testcase"))


@pytest.mark.parametrize(("backend", "test"), BROKEN.items(), ids=list(BROKEN))
def test_a_broken_promise_fails_the_test_that_names_it(tmp_path, backend, test):
    declare(tmp_path, "broken", {backend.lower(): f"contract.broken_backends:{backend}"})
    process, [case] = run_suite(tmp_path, test, f"--taskhub-url={backend.lower()}:///jobs.db")
    [failure] = case.findall("failure")
    assert failure.get("message").startswith(("assert ", "AssertionError")), process.stdout
    assert "assert " in failure.get("message")  # rewritten, and so showing what was found


def test_tests_of_a_protocol_that_a_backend_lacks_are_deselected(tmp_path):
    process, cases = run_suite(tmp_path, "test_table", f"--taskhub-url=spool://{tmp_path}/spool")
    assert cases == []
    assert "deselected" in process.stdout


def test_a_store_url_brings_those_tests_back(tmp_path):
    urls = f"--taskhub-url=spool://{tmp_path}/spool", "--taskhub-store=sqlite:///store.db"
    process, _ = run_suite(tmp_path, "test_table::test_empty_bytes_are_a_value", *urls)
    assert "1 passed" in process.stdout


def test_the_suite_asks_for_a_url(tmp_path):
    process, _ = run_suite(tmp_path, "test_basics")
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert "--taskhub-url" in process.stderr
