"""Turning arguments and results into bytes and back, with nothing changed on the way."""
