"""How jobs are followed: whoever handles one reports to the queue of the process that put it.

That queue ends with its connection, so that no process leaves one behind. An ending that finds no
queue goes to the namespace's `missed-reports`, where a process looks after it has reconnected.
"""

from __future__ import annotations

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter

import msgspec
from msgspec import Struct, msgpack
from pika import BasicProperties

from taskhub.backend import (
    ENDED,
    ConfigError,
    Record,
    State,
    Unavailable,
    batches,
    group_by,
    new_id,
    one_page,
    pack,
    unpack,
)
from taskhub_amqp.channel import Channel, Delivery, Message
from taskhub_amqp.connection import SMALL
from taskhub_amqp.errors import Gone, Locked
from taskhub_amqp.layout import IN_TURN, exclusive
from taskhub_amqp.messages import STORED, header
from taskhub_amqp.reconnecting import Reconnecting
from taskhub_amqp.topology import Topology
from taskhub_amqp.turns import take_turn

MEMORY = 64 * 2**20
"""Bytes of records that are remembered. Past this, those longest without news are forgotten."""

STORED_STATES = (State.QUEUED, State.FAILED)
"""The states in which a job that is settled stays on the server."""

_OVERHEAD = 300
"""Bytes that Python needs to remember a record, beside the record."""

_MISSED = IN_TURN | {"x-message-ttl": 3_600_000, "x-max-length": 2000, "x-max-length-bytes": MEMORY}
_ADDRESSEE = "taskhub-for"

_LOOKS = (10.0, 1.0, 0.0)
"""Seconds after reconnecting at which to look for missed reports. Some may be on their way."""

_ABSENCE = 0.25
"""Seconds for which a queue that was found missing is not tried again.

It is less than the time until its process next looks for missed reports.
"""

_PARTIAL = 64
"""Batches whose pieces are collected at one time. A sender that dies leaves one unfinished."""


class Report(Struct, array_like=True, omit_defaults=True, gc=False):
    """News of one job."""

    id: str
    state: State
    record: bytes | None = None
    """None if it is unchanged, and empty if the job is to be forgotten."""
    holder: str = ""
    lapses: int = 0

    @classmethod
    def of_settled(cls, record: Record) -> Report:
        """The report of a job that has been settled with this record."""
        kept = record.due or record.state in STORED_STATES
        return cls(record.id, record.state, pack(record) if kept else b"", "", record.lapses)


class Piece(Struct, gc=False):
    """A part of an encoded batch of reports that is over the server's `max_message_size`."""

    batch: str
    index: int
    of: int
    data: bytes


_decode = msgpack.Decoder(list[Report] | Piece).decode


class Reports:
    """Sends reports, and remembers those of the jobs that this process has put."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self.queue = topology.layout.shared(f"reports.{new_id()}")
        self.on_ending: set[Callable[[], None]] = set()
        self._missed = topology.layout.durable(topology.layout.shared("missed-reports"), _MISSED)
        self._has_missed = False
        self._absent: set[str] = set()
        self._absent_until = 0.0
        self._subscription = Reconnecting(self._subscribe)
        self._locked_until = 0.0
        self._looks: list[float] = []
        self._lock = threading.Lock()
        self._jobs: OrderedDict[str, Report] = OrderedDict()
        self._pieces: dict[str, dict[int, bytes]] = {}
        self._size = 0
        self._postponed: deque[Sequence[tuple[str, Report]]] = deque()
        self._flushing = threading.Lock()

    def follow(self, records: Iterable[tuple[Record, bytes]]) -> None:
        """Remember these jobs, which are about to be put. Each comes with its packed form."""
        self._stay_subscribed()
        with self._lock:
            for record, packed in records:
                self._drop(record.id)
                self._keep(Report(record.id, record.state, packed, "", record.lapses))

    def resume(self) -> None:
        """If there are jobs to follow, see to it that their reports arrive."""
        self._topology.server.check()
        if before := self._subscription.current:
            if not before.consumers:  # somebody deleted the queue
                before.close()
            self._stay_subscribed()
            if (looks := self._looks) and looks[-1] <= (now := time.monotonic()):
                with suppress(Locked):
                    self._read_missed()
                    self._looks = [at for at in looks if at > now]

    def lookup(self, ids: Sequence[str]) -> list[Record | None]:
        """The latest record of each job, or None if it is not remembered, up to `PAGE_BYTES`."""
        self.resume()
        self.flush()
        with self._lock:
            found = one_page(map(self._jobs.get, ids), _record_size)
        return [_read(report) if report else None for report in found]

    def send(self, reports: Iterable[tuple[str, Report]], wait: bool = False) -> None:
        """Send each report to its queue, in batches. Without `wait` they may be lost."""
        self.flush()
        self._send(reports, wait)

    def postpone(self, reports: Sequence[tuple[str, Report]]) -> None:
        """Have these sent by the next `flush`, and in any case before every later report."""
        self._postponed.append(reports)

    def flush(self) -> None:
        """Send the reports that were postponed."""
        while self._postponed:
            with self._flushing:
                if self._postponed:
                    try:
                        self._send(self._postponed[0], wait=False)
                    finally:  # only now, so that no other thread's report can overtake them
                        self._postponed.popleft()

    def _send(self, reports: Iterable[tuple[str, Report]], wait: bool) -> None:
        groups = group_by(reports, itemgetter(0))
        by_queue = {queue: [report for _, report in pairs] for queue, pairs in groups.items()}
        if own := by_queue.pop(self.queue, None):
            self._apply(own)
        if self._absent and time.monotonic() > self._absent_until:
            self._absent = set()
        absent = self._absent
        try:
            messages = [
                Message("", queue, STORED, body)
                for queue, all_its in by_queue.items()
                if wait or queue not in absent
                for batch in batches(all_its, _weight)
                for body in self._in_pieces(msgpack.encode(batch))
            ]
            hopeful = [message for message in messages if message.routing_key not in absent]
            missed = self._topology.server.tell(hopeful, wait)
        except (Unavailable, ConfigError):
            if wait:
                raise
            return
        if missed:
            if not absent:
                self._absent_until = time.monotonic() + _ABSENCE
            self._absent = absent | {message.routing_key for message in missed}
        if missed := missed + [message for message in messages if message.routing_key in absent]:
            with suppress(Unavailable, ConfigError):  # most likely nobody will come for them
                self._leave(missed)

    def _in_pieces(self, body: bytes) -> list[bytes]:
        try:
            room = self._topology.server.room(len(body))
        except Unavailable:  # the server has raised an alarm, and workers must go on
            room = SMALL
        if len(body) <= room:
            return [body]
        batch, step = new_id(), room - 128
        starts = range(0, len(body), step)
        return [
            msgpack.encode(Piece(batch, index, len(starts), body[start : start + step]))
            for index, start in enumerate(starts)
        ]

    def _leave(self, messages: list[Message]) -> None:
        """Put reports whose queues are gone where their processes can find them."""
        if not self._has_missed:
            self._topology.declare(self._missed)
            self._has_missed = True
        name = str(self._missed.queue)
        addressed = [Message("", name, _addressed(m.routing_key), m.body) for m in messages]
        self._topology.server.tell(addressed, wait=False)

    def _read_missed(self) -> None:
        with self._lock:
            expected = any(report.state not in ENDED for report in self._jobs.values())
        server, name = self._topology.server, str(self._missed.queue)
        if expected and server.size(name):
            with take_turn(server, name, patience=1) as turn:
                ours = [m for m in turn.messages if header(m, _ADDRESSEE) == self.queue]
                for message in ours:
                    self._receive(message, late=True)
                turn.remove(ours)

    def _stay_subscribed(self) -> None:
        """After a lost connection the server may keep the old queue for a while. Work goes on."""
        if time.monotonic() >= self._locked_until:
            try:
                self._subscription.get()
            except (Locked, Gone):
                self._locked_until = time.monotonic() + 0.25

    def _subscribe(self) -> Channel:
        channel = self._topology.server.control.get().channel()
        channel.call(exclusive(self.queue))
        channel.consume(self.queue, self._receive, 0, no_ack=True)
        if self._subscription.current:
            self._looks = [time.monotonic() + seconds for seconds in _LOOKS]
            self._signal()
        return channel

    def _receive(self, delivery: Delivery, late: bool = False) -> None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            content = _decode(delivery.body)
            if isinstance(content, Piece) and (whole := self._join(content)):
                content = _decode(whole)
            if isinstance(content, list):
                self._apply(content, late)

    def _join(self, piece: Piece) -> bytes | None:
        """Keep a piece, and return its batch once that is complete."""
        with self._lock:
            pieces = self._pieces.setdefault(piece.batch, {})
            pieces[piece.index] = piece.data
            if len(pieces) == piece.of:
                del self._pieces[piece.batch]
                return b"".join(data for _, data in sorted(pieces.items()))
            if len(self._pieces) > _PARTIAL:
                del self._pieces[next(iter(self._pieces))]
        return None

    def _apply(self, reports: list[Report], late: bool = False) -> None:
        ended = False
        with self._lock:
            for report in reports:
                if not (before := self._drop(report.id)):
                    continue
                if late and before.state in ENDED:
                    self._keep(before)
                    continue
                if report.record is None:
                    report.record = before.record
                if report.record:
                    self._keep(report)
                ended = ended or report.state in ENDED
        if ended:
            self._signal()

    def _signal(self) -> None:
        for signal in list(self.on_ending):
            signal()

    def _keep(self, report: Report) -> None:
        self._jobs[report.id] = report
        self._size += _weight(report)
        while self._size > MEMORY:
            self._drop(next(iter(self._jobs)))

    def _drop(self, id: str) -> Report | None:
        if report := self._jobs.pop(id, None):
            self._size -= _weight(report)
        return report


@lru_cache(256)
def _addressed(queue: str) -> bytes:
    return b"".join(BasicProperties(headers={_ADDRESSEE: queue}, delivery_mode=2).encode())


def _record_size(report: Report | None) -> int:
    return len(report.record or b"") if report else 0


def _weight(report: Report) -> int:
    return _OVERHEAD + len(report.record or b"")


def _read(report: Report) -> Record:
    record = unpack(report.record or b"", report.id, "")
    record.state, record.holder, record.lapses = report.state, report.holder, report.lapses
    return record
