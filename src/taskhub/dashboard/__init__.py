"""A web dashboard over a hub: `serve` runs it, and `Dashboard` mounts in any ASGI app."""

from taskhub.dashboard.app import Dashboard
from taskhub.dashboard.server import serve

__all__ = ["Dashboard", "serve"]
