"""Storing jobs: each in the part of its queue that its state, priority and time call for."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

from msgspec import Struct

from taskhub.backend import PAIRED, Record, State
from taskhub_amqp import due_times
from taskhub_amqp.channel import Delivery, Message
from taskhub_amqp.connection import SMALL
from taskhub_amqp.layout import FAILED, delay_levels, delay_parts
from taskhub_amqp.messages import Job, encode
from taskhub_amqp.server import Server
from taskhub_amqp.topology import Topology


class Outgoing(Struct, gc=False):
    """A job that is about to be published."""

    record: Record
    reply: str
    """The queue for its reports, if anyone follows it."""
    source: Delivery | None = None
    returning: bool = False
    """Whether it was handed back. It then goes to the front, whatever this machine's clock says."""
    packed: bytes = b""
    """The packed record, if that is at hand."""

    @property
    def part(self) -> str:
        """The part of its queue where it ends up."""
        if self.record.state is State.FAILED:
            return FAILED
        return f"{self.record.priority}.front" if self.returning else str(self.record.priority)

    def levels(self, now: float) -> int:
        """The `delay_levels` that it passes through on its way there."""
        if self.record.due <= now or self.returning or self.record.state is State.FAILED:
            return 0
        return delay_levels(self.record.due - now)

    def content(
        self, server: Server, frame_max: int, headers: dict[str, Any] | None, spare: int = 0
    ) -> tuple[bytes, bytes]:
        """Its properties and body. Raises `TooLarge` unless they fit with `spare` bytes over."""
        record, reply, source = self.record, self.reply, self.source
        content = encode(record, reply, headers, source, frame_max, packed=self.packed)
        if (size := len(content[1]) + spare) > SMALL and size > server.room(size):
            if not spare:
                content = encode(record, reply, headers, source, frame_max, split=True)
            server.check_size(len(content[1]) + spare)
        return content


def store_jobs(topology: Topology, jobs: Sequence[Outgoing], spare: int = 0) -> None:
    """Publish them and wait for the confirms. If one is too large, none is sent."""
    if not jobs:
        return
    layout, server = topology.layout, topology.server
    homes = dict.fromkeys((job.record.queue, job.part) for job in jobs)
    if len(homes) > 1:  # an idle worker starts whichever arrives first
        jobs = sorted(jobs, key=lambda job: -job.record.priority)
    names = {part: layout.name(*part) for part in homes}
    while True:  # declaring takes a while, after which the delays are shorter
        now = time.time()
        all_levels = [job.levels(now) for job in jobs]
        used = reduce(or_, all_levels)
        parts = [*homes, *delay_parts(used)] if used else homes
        if topology.has(parts):
            break
        topology.ensure(parts)

    frame_max, messages, counted = server.frame_max(), [], []
    for job, levels in zip(jobs, all_levels, strict=True):
        exchange, headers = layout.route(levels) if levels else ("", None)
        content = job.content(server, frame_max, headers, spare)
        messages.append(Message(exchange, names[job.record.queue, job.part], *content))
        if levels and job.record.holder != PAIRED:  # a store counts its jobs itself
            counted.append(job.record)
    if counted:
        messages += due_times.notes_of(layout, counted)
    topology.publish(messages, parts)
    if counted:
        due_times.summarize_sometimes(topology)


def return_to_front(topology: Topology, jobs: Sequence[Job]) -> None:
    """Store copies of delivered jobs at the front. The caller then acknowledges the originals."""
    store_jobs(topology, [Outgoing(j.record, j.reply, j.delivery, returning=True) for j in jobs])
