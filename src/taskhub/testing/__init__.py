"""For testing your tasks (`Sandbox`) and your backends (`taskhub.testing.contract`)."""

from taskhub.testing.sandbox import Sandbox

__all__ = ["Sandbox"]
