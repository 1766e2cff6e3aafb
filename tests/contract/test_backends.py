"""The contract, on every backend. Choose one with `-k`, as in `-k redis` or `-k amqp+store`."""

from taskhub.testing import contract  # noqa: F401 (conftest.py collects it, and binds it)
