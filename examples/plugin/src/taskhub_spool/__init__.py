"""`spool:///folder`: a queue-only taskhub backend that keeps each job in a file."""

from taskhub_spool.broker import Spool

__all__ = ["Spool"]
