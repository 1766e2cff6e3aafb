"""The servers that tests share, and an account of those that could not be had."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator

import pytest

from servers import Missing

UNTESTED = "UNTESTED: "


@pytest.fixture(scope="session")
def redis_url() -> Iterator[str]:
    yield from _serve("redis", "Redis", "TASKHUB_TEST_REDIS_URL")


@pytest.fixture(scope="session")
def mongo_url() -> Iterator[str]:
    yield from _serve("mongo", "Mongo", "TASKHUB_TEST_MONGO_URL")


@pytest.fixture(scope="session")
def amqp_url() -> Iterator[str]:
    yield from _serve("rabbitmq", "RabbitMQ", "TASKHUB_TEST_AMQP_URL")


def _serve(module: str, name: str, variable: str) -> Iterator[str]:
    if url := os.environ.get(variable):
        yield url
        return
    try:
        with getattr(importlib.import_module(f"servers.{module}"), name)() as server:
            yield server.url
    except Missing as missing:
        raise Missing(f"{name}: {missing}; or set {variable}") from None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]):
    """A test that lacks its server is skipped, except in CI, where it stays a failure."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(Missing):
        reason = f"{UNTESTED}{call.excinfo.value}"
        # An attribute of the report is what reaches the controlling process under xdist.
        report.untested = reason
        if os.environ.get("CI"):
            report.longrepr = reason
        else:
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, reason)
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reports = [report for kind in terminalreporter.stats.values() for report in kind]
    for reason in sorted({report.untested for report in reports if hasattr(report, "untested")}):
        terminalreporter.write_line(reason, red=True, bold=True)
