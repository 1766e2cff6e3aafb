"""The contract suite's command line.

pytest parses options before it looks inside a package named by `--pyargs`, so these are a plugin
of their own, found by entry point.
"""

import pytest

pytest.register_assert_rewrite("taskhub.testing.contract")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("taskhub", "taskhub's contract (--pyargs taskhub.testing.contract)")
    group.addoption("--taskhub-url", metavar="URL", help="the backend to test")
    group.addoption("--taskhub-store", metavar="URL", help="a store to pair it with")
