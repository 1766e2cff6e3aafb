"""Logging for a worker whose app has set up none."""

from __future__ import annotations

import logging
import re
from datetime import UTC, datetime

from msgspec import Struct, json

from taskhub.engine.current import printable, running

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class LogStyle(Struct, frozen=True):
    level: str = "INFO"
    json: bool = False

    def apply(self) -> None:
        handler = logging.StreamHandler()
        text = _Text("%(asctime)s %(levelname)s %(name)s: %(message)s")
        handler.setFormatter(_Json() if self.json else text)
        logging.basicConfig(level=self.level, handlers=[handler], force=self.json)


def inert(text: str) -> str:
    """Text with its control characters spelt out, so that it cannot drive a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return inert(super().format(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        job = running.get()
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname,
            "logger": record.name,
            "message": printable(super().format(record)),
            "job_id": job.id if job else getattr(record, "job_id", None),
            "task": job.task if job else getattr(record, "task", None),
        }
        return json.encode({name: value for name, value in fields.items() if value}).decode()
