"""Bridges to other libraries. Each is an extra, and uses only taskhub's public API."""
