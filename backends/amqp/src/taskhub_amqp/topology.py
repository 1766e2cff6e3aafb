"""Declaring the parts of queues on first use, and finding those that other processes declared.

AMQP cannot list queues, so a namespace has a `registry` queue with a note for each part, and a
`revision` queue whose length says, in any batch of questions, whether there are new notes.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import msgspec
from msgspec import msgpack
from pika import spec
from pika.amqp_object import Method

from taskhub.backend import FORMAT, Unavailable, check_format
from taskhub_amqp.channel import Delivery, Message
from taskhub_amqp.connection import PATIENCE
from taskhub_amqp.creating import Creator
from taskhub_amqp.errors import Gone, Locked
from taskhub_amqp.layout import IN_TURN, LANES, PLAIN, Layout, Part, is_obsolete
from taskhub_amqp.messages import STORED
from taskhub_amqp.news import announcement
from taskhub_amqp.server import Server, Size, ask_leader
from taskhub_amqp.turns import take_turn


class Topology:
    """The queues of one namespace, as far as this process knows them."""

    def __init__(self, server: Server, layout: Layout) -> None:
        self.server, self.layout = server, layout
        self._registry, self._revision = layout.shared("registry"), layout.shared("revision")
        self._creator = Creator(server, layout)
        self._lock = threading.RLock()
        self._created: set[object] = set()
        self._declared: set[Part] = set()
        self._deleted: set[Part] = set()
        self._parts: dict[str, frozenset[str]] = {}
        self._seen = -1

    def declare(self, *queues: spec.Queue.Declare) -> list[spec.Queue.DeclareOk]:
        """Declare queues that belong to the whole namespace."""
        if new := [queue for queue in _quorum_queues(queues) if queue.queue not in self._created]:
            with self._exclusively():
                # A queue that has messages or consumers is known to work, and needs no test.
                self._creator.create(q for q in new if not self.server.size(str(q.queue)))
                self._created.update(queue.queue for queue in new)
        return self.server.call(*queues)

    def has(self, parts: Collection[Part]) -> bool:
        """Whether `ensure` would have nothing to do."""
        return self._declared.issuperset(parts)

    def ensure(self, parts: Collection[Part]) -> None:
        """See to it that these exist, and that every process can find them."""
        if self.has(parts):
            return
        with self._exclusively():
            wanted = self.layout.with_fronts(parts)
            missing = {p: self.layout.declarations(*p) for p in wanted if p not in self._declared}
            self.refresh()
            new = [
                (queue, part) for queue, part in missing if part not in self._parts.get(queue, ())
            ]
            needed = [method for part in new for method in missing[part]]
            # Exchanges first, or the server warns that a delay queue has nowhere to send to.
            self.server.call(*(each for each in needed if isinstance(each, spec.Exchange.Declare)))
            self._creator.create(_quorum_queues(needed))
            for methods in missing.values():
                self.server.call(*methods)
            if new:
                # In this order, so that there are never fewer notes than revisions.
                self._append(self._registry, msgpack.encode((FORMAT, new)))
                self._append(self._revision, b"")
                if any(part in LANES for _, part in new):
                    self.server.tell([announcement(self.layout)], wait=True)
                self._learn(new)
                self._seen += 1
            self._declared.update(missing)

    def publish(self, messages: Sequence[Message], parts: Collection[Part]) -> None:
        """Store messages in these parts, putting back any that somebody has deleted."""
        try:
            if unrouted := self.server.publish(messages):
                self._forget()
                self.ensure(parts)
                if self.server.publish(unrouted):
                    raise Gone(f"a queue at {self.server.url} was deleted while in use")
        except Gone:
            self._forget()
            raise

    def refresh(self) -> dict[str, frozenset[str]]:
        """Return every queue, with its parts."""
        with self._exclusively():
            if (length := self._revisions()) != self._seen:
                notes = self._notes(length)
                if length < self._seen:
                    self._declared, self._parts = set(), {}
                for note in notes:
                    self._read(note)
                self._seen = length
            return dict(self._parts)

    def lanes(
        self, queues: Collection[str], skip: Callable[[Part], bool] = lambda _: False
    ) -> dict[Part, Size]:
        """The size of each lane of these queues, in the order they are served."""
        while True:
            self.ensure([(queue, PLAIN) for queue in queues])
            seen = self._seen
            lanes = [lane for queue in queues for lane in self.known_lanes(queue)]
            revision, sizes = self._measure([lane for lane in lanes if not skip(lane)])
            if revision == seen:
                return sizes
            self.refresh()

    def known_lanes(self, queue: str) -> list[Part]:
        """The lanes of a queue that this process has heard of, in the order they are served."""
        parts = self._parts.get(queue, ())
        return [(queue, lane) for lane in LANES if lane in parts]

    def sizes(self, parts: Sequence[Part]) -> dict[Part, Size]:
        """The size of each of these parts, but for obsolete ones that have been deleted."""
        return self._measure([part for part in parts if part not in self._deleted])[1]

    def ready(self, part: Part) -> int:
        """The number of messages in this part that nobody holds."""
        return self.sizes([part])[part].messages

    def _notes(self, least: int) -> list[Delivery]:
        """Read the registry, which has this many notes or more."""
        if not least:
            return []
        try:
            with take_turn(self.server, self._registry, least) as turn:
                return turn.messages
        except Locked as error:
            advice = f"or was purged: in that case purge {self._revision} too"
            raise Unavailable(f"{error}, {advice}") from None

    def _revisions(self) -> int:
        """A quorum queue whose leader is lost or slow is called empty, so 0 is checked.

        Believing it would hide every lane, and have queues declared at the worst time.
        """
        revision, _ = self.declare(
            self.layout.durable(self._revision), self.layout.durable(self._registry, IN_TURN)
        )
        if revision.message_count or not self.layout.quorum:
            return revision.message_count or 0
        with closing(self.server.probing.get().channel()) as channel:
            return ask_leader(channel, self._revision)[0].messages

    def _measure(self, parts: Sequence[Part], repair: bool = True) -> tuple[int, dict[Part, Size]]:
        names = [self._revision, *(self.layout.name(*part) for part in parts)]
        try:
            found = self.server.call(*(spec.Queue.Declare(queue=n, passive=True) for n in names))
        except Gone:
            if not repair:
                raise
            self._forget()
            self.refresh()
            obsolete = filter(is_obsolete, parts)
            self._deleted |= {p for p in obsolete if self.server.size(self.layout.name(*p)) is None}
            self.ensure([part for part in parts if not is_obsolete(part)])
            return self._measure([part for part in parts if part not in self._deleted], False)
        revision, *sizes = (Size(ok.message_count or 0, ok.consumer_count or 0) for ok in found)
        return revision.messages, dict(zip(parts, sizes, strict=True))

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        if not self._lock.acquire(timeout=PATIENCE):
            raise Unavailable(f"RabbitMQ at {self.server.url} does not answer")
        try:
            yield
        finally:
            self._lock.release()

    def _append(self, name: str, body: bytes) -> None:
        if self.server.publish([Message("", name, STORED, body)]):
            raise Gone(f"the queue {name} at {self.server.url} was deleted while in use")

    def _read(self, note: Delivery) -> None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            version, parts = msgpack.decode(note.body, type=tuple[int, msgspec.Raw])
            check_format(version, str(self.server.url))
            self._learn(msgpack.decode(parts, type=list[Part]))

    def _learn(self, parts: list[Part]) -> None:
        for queue, part in parts:
            self._parts[queue] = self._parts.get(queue, frozenset()) | {part}

    def _forget(self) -> None:
        with self._exclusively():
            self._created, self._declared, self._parts, self._seen = set(), set(), {}, -1


def _quorum_queues(methods: Iterable[Method]) -> list[spec.Queue.Declare]:
    queues = (method for method in methods if isinstance(method, spec.Queue.Declare))
    return [queue for queue in queues if (queue.arguments or {})["x-queue-type"] == "quorum"]
