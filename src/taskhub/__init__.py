"""A job queue."""
