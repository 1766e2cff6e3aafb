"""The embedded backend: `sqlite://` and `memory://`."""

from taskhub.sqlite.store import Memory, SQLite

__all__ = ["Memory", "SQLite"]
