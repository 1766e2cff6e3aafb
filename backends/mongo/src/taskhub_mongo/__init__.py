"""The MongoDB backend: `mongodb://` and `mongodb+srv://`."""

from taskhub_mongo.store import MongoDB

__all__ = ["MongoDB"]
