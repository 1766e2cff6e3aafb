"""Private, real servers for tests and benchmarks: on loopback, free ports and temporary folders."""

from servers.process import HOST, Server, free_port
from servers.programs import CACHE, Missing, conda, debian, install

__all__ = ["CACHE", "HOST", "Missing", "Server", "conda", "debian", "free_port", "install"]
