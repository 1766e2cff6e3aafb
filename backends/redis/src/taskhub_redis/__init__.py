"""The Redis and Valkey backend."""

from taskhub_redis.store import Redis

__all__ = ["Redis"]
