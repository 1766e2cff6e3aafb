"""What the types of a stored workflow leave open, and the core relies on."""

from __future__ import annotations

from msgspec import Struct, convert

from taskhub.backend.record import Name, Step, Time


class _Placing(Struct):
    """The options of a step that are copied into its job's record."""

    at: Time = 0.0
    delay: Time = 0.0
    expires: tuple[Time, Time] | None = None
    headers: dict[str, str] | None = None
    unique: Name | bool = False
    unique_for: Time | None = None


def check_steps(steps: list[Step]) -> None:
    """Raises `ValueError`."""
    if not steps:
        raise ValueError("a chain has no steps")
    for step in steps:
        if not (step.queue and step.queue.isprintable()):
            raise ValueError("a step has no queue")
        if step.options:
            convert(step.options, _Placing)
        for chain in step.members or ():
            check_steps(chain)
        if step.handler is not None:
            check_steps(step.handler)
