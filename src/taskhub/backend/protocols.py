"""What a backend implements.

A backend is a class, registered by URL scheme under the entry point group `taskhub.backends`. It
stores and moves records, and decides nothing about them. Each one is a `Broker`. What else it
offers is read from the methods that it has:

- `Reports`: callers can follow their jobs (`result`, `info`, `log`);
- `Table`: schedules;
- `Store`: both, for every process, and with them all remaining features;
- `Counting`: operators get totals without the jobs being read;
- `Overdraft`: accepted work goes on when the server is nearly full;
- `Batching`, in `writes.py`: jobs that use features take fewer round trips.

A backend may also have `exists() -> bool`, which says whether its database is there, and creates
nothing. The command line asks, so as to report a wrong path instead of showing no jobs. And it may
have `warnings() -> list[str]`, with a sentence for each setting of its server that puts jobs at
risk. A worker logs them when it starts, and `taskhub health` shows them.

The core pairs a broker that is not a store with one that is, when the user passes `store=`.

These hold for every method:

- It may be called from many threads at once. An instance is never used, nor closed, in a forked
  child: the core makes a new one there.
- It returns within about 15 seconds, or raises `Unavailable`. The next call reconnects.
- A write that raised `Unavailable` may have been made. One that returned has a true answer, even if
  it was sent twice, and outlives a crash of the server. Only a lease may be lost then.
- It raises only taskhub's errors, never with a password in them: `Unavailable` for what may pass,
  `ConfigError` for what will not, and `FormatError` for data of a higher `FORMAT`.
- A batch has at most `BATCH` items, which may be of several queues, and it may be empty. Each item
  is atomic on its own; the batch need not be. Batches that share items, in whatever order, never
  deadlock.
- `lookup`, `get`, `scan`, `seize` and `take` stop early once they have `PAGE_BYTES` to return, and
  no sooner. The core asks again for the rest. So no call returns much more than one large record.
- Names, keys and tokens are any text without control characters, and every byte of them counts.
  Namespaces share nothing.
- An id names one job in a whole namespace, and stays with it from queue to queue.
- The core makes a new token for each call that takes one.
- Records passed in are not changed, and records returned are the caller's to change.
"""

from __future__ import annotations

from collections.abc import Collection, Generator, Sequence
from typing import Any, Protocol, runtime_checkable

from msgspec import Struct

from taskhub.backend.record import Record, State

BATCH = 1000

PAGE_BYTES = 4 * 2**20
"""A read ends with the item that brings it to this many bytes."""

ENDINGS = "~endings"
"""The topic, beside the queues' names, that is signalled when jobs end."""

PAIRED = "~paired"
"""The `holder` of a record that only stands for a job in a store. Nobody wants its reports."""


class Hold(Struct, gc=False):
    """A record under a lease. The lease is known by the record's id, `queue` and `token`."""

    record: Record
    queue: str
    """The queue that it was taken from, even after the core has changed `record.queue`."""
    token: str
    delivery: dict[str, Any] | None = None
    """What the transport knows of this delivery, for the task to read: JSON-like values."""


class Claim(Struct):
    """What one `claim` found."""

    holds: list[Hold]
    next_due: float | None = None
    """When `holds` is empty: the time at which a scheduled job or an expiring lease next makes
    work in this queue. None if there is none, or if listeners are signalled then."""


class Counts(Struct, frozen=True):
    """How many of a queue's jobs are in each state."""

    queued: int = 0
    scheduled: int = 0
    running: int = 0
    failed: int = 0

    @property
    def total(self) -> int:
        """The jobs in all four states together."""
        return self.queued + self.scheduled + self.running + self.failed


class Change(Struct, frozen=True, gc=False):
    """Set `key` to `new` if it now holds `old`. None stands for absence, on either side."""

    key: str
    old: bytes | None
    new: bytes | None
    expires: float | None = None
    """From this time on, by `Broker.now`, the key is absent to every method, so that only an `old`
    of None matches. Its space is soon freed, at least while jobs are claimed and keys swapped."""


class Listener(Protocol):
    """A subscription, used by one thread. No signal after `Broker.listen` returned is missed."""

    def wait(self, timeout: float) -> Collection[str]:
        """Return the topics signalled since the last call, waiting up to `timeout` for the first.

        A topic too many is harmless; after a reconnect, return them all. A timeout of 0 must be
        cheap, since a busy worker asks between claims. A broker that learns of work only by
        receiving it may keep one message for the claim that usually follows, and gives it back
        unchanged if none comes within about 100 ms.
        """

    def close(self) -> None:
        """End the subscription."""


@runtime_checkable
class Broker(Protocol):
    """Moves jobs: all that a queue-only backend has to write."""

    def __init__(self, url: str, namespace: str) -> None:
        """Check the URL, which comes whole, but connect to nothing and create nothing yet.

        `namespace` is 1 to 48 ASCII letters, digits, dots, dashes and underscores.
        """

    def address(self) -> str:
        """The URL at which another process, in any directory, finds the same jobs."""

    def now(self) -> float:
        """Read the server's clock, or where it has none, this machine's.

        In seconds since the epoch. It fails if the server cannot be used. Only `address`, `exists`
        and `close` may be called before it.

        Leases, due times and expiry all go by this clock. For a store on a server it must be the
        server's, since the clocks of its clients differ.
        """

    def put(self, records: Sequence[Record]) -> None:
        """Store waiting jobs, and return once the server has confirmed them all.

        A store ignores a record whose id it already holds in that queue, in any state. If it holds
        the id in another queue, it leaves that job as it is, and may ignore the record or store it.
        So a store may key its jobs by id, or by queue and id.

        A backend that resends after a lost reply must see to it that no second job comes of that.
        """

    def claim(self, queue: str, limit: int, token: str, seconds: float) -> Claim:
        """Lease up to `limit` ready jobs for `seconds`, without waiting for any.

        Jobs come by highest priority, then earliest `due`, then lowest id. (A queue-only broker may
        use the order in which they became ready.) No job has two live leases. A job whose lease
        has run out is ready again, in its old place, with 1 added to `lapses`. A claim may stop
        early, after some megabytes or a tenth of `seconds`, but is empty only if nothing is ready.

        A claimed record's `state` is QUEUED or RUNNING; the core sets it anew before it settles.
        A stored message that is not a record comes back as a plain message with that body.
        """

    def extend(self, holds: Sequence[Hold], seconds: float, save: bool = False) -> list[bool]:
        """Make each live lease end `seconds` from now. False for a lease that is gone.

        With `save`, the record has news, such as progress, which `lookup` should show from now on.
        If the lease runs out, a store has the job wait by that record's `due`, and gives that
        record to the next claim, but keeps its own count of `lapses`.

        A hold that is in the batch twice gets the same answer twice.

        A lease that expires during this call, or during `settle`, may count as live, although other
        calls have seen it expired meanwhile. It must not once the job has been leased again.
        """

    def settle(self, holds: Sequence[Hold]) -> list[bool]:
        """End each live lease, and store its record in place of the old one.

        False, with nothing changed, for a lease that has expired, been settled or been seized.
        By the record's state:

        - QUEUED: it waits by its `priority` and `due`, in `record.queue`.
        - FAILED: it is kept until it is taken.
        - SUCCEEDED, CANCELLED: a store keeps it until `due`, and then frees its space unasked, at
          least while any queue is being claimed from. A `due` of 0 removes it at once. A
          queue-only broker always does.

        In any state, `record.queue` may differ from `hold.queue`: the job has then moved.

        A hold that is in the batch twice is settled once: one of the two has its record stored and
        gets True, and the other gets False.
        """

    def listen(self, topics: Collection[str]) -> Listener:
        """Subscribe to queues by name, or to `ENDINGS`.

        A queue is signalled when a `put` or `settle`, in any process, adds a waiting job to it,
        unless a job that was already waiting there is due no later. `ENDINGS` is signalled when a
        job that `lookup` can see ends.
        """

    def counts(self) -> dict[str, Counts]:
        """Count the jobs in each queue that has any. An expired lease counts as queued."""

    def browse(self, queue: str, state: State, limit: int) -> Generator[list[Record], None, None]:
        """Yield a queue's jobs in pages of up to `limit` jobs and `PAGE_BYTES`, undisturbed.

        Each page is read when it is asked for, from a cursor: the place of the last job yielded,
        never a count of jobs to skip. So a job that stays in the state throughout comes exactly
        once, whatever others come and go, and a late page costs no more than the first. Between
        pages the caller may `take`, `seize` and `settle` the jobs that it was given. It may also
        stop at any page, and then closes the generator.

        A store lists waiting jobs in the order of `claim`, ended ones by latest `due` first, and
        running ones in any order. A queue-only broker is asked only for FAILED jobs, in any order.
        """

    def take(self, queue: str, ids: Sequence[str], token: str, seconds: float) -> list[Hold]:
        """Lease those of these jobs that are FAILED, for the core to settle anew.

        While the lease lives, `browse` does not list the job as FAILED. If it runs out, the job may
        be failed again or waiting, but is not lost.
        """

    def close(self) -> None:
        """Free connections and threads. Leases need not be settled first.

        Another thread may be in a call, or about to make one. That call may raise `Unavailable`.
        """


@runtime_checkable
class Reports(Protocol):
    """Finds jobs by id: a store finds all, any other broker those that this instance `put`."""

    def lookup(self, ids: Sequence[str], hint: str | None = None) -> list[Record | None]:
        """Read records, with None for each unknown id. `hint` is the queue they were last seen in.

        A job under a live lease has the state RUNNING and its `holder`; under an expired lease,
        QUEUED. One that is not yet due is QUEUED too. A record past its time to be forgotten may
        still be returned. If it stops early, the list is shorter than `ids`.

        In a store, `lapses` is what the job's latest `claim`, `seize` or `settle` made it. A lease
        that has expired since then may be counted already, or not yet. It must be counted if a call
        that is under way could still renew or settle it. `show_lease` counts it.
        """


@runtime_checkable
class Overdraft(Protocol):
    """For a backend whose `put` is refused when its server is nearly full."""

    def put_owed(self, records: Sequence[Record]) -> None:
        """Like `put`, but not refused then: these jobs must be stored before others can end."""


@runtime_checkable
class Counting(Protocol):
    """For a store that can count from its indexes. Without this, the core counts by reading."""

    def count_ended(self, state: State) -> dict[str, int]:
        """Count what `browse` would list of an ended state, for each queue that has any."""

    def count_keys(self, prefix: str, width: int) -> list[tuple[str, bytes, int]]:
        """Count the table's keys that have the prefix, by their first `width` characters.

        Returns, in order, the first key of each such set, its value, and the size of the set. It
        may count keys that have expired. Every such key has at least `width` characters, which are
        ASCII, and a small value.
        """


@runtime_checkable
class Table(Protocol):
    """Bytes by key, for keys of up to 512 bytes.

    A broker that is not a store is given only schedules to hold, and may refuse to hold many.
    """

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        """Read values, with None for each absent key. If it stops early, the list is shorter."""

    def swap(self, changes: Sequence[Change]) -> list[bool]:
        """Compare and set each key, atomically, and say which were set. No key occurs twice."""

    def scan(self, prefix: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        """The first `limit` entries whose keys have the prefix and sort after `after`, by bytes."""


@runtime_checkable
class Store(Broker, Reports, Table, Protocol):
    """A broker that is also a database."""

    def seize(
        self, queue: str, ids: Sequence[str], states: Collection[State], token: str, seconds: float
    ) -> list[Hold]:
        """Lease those of these jobs that are in this queue and in one of `states`.

        The holds come in the order of `ids`, with one for an id that is given twice. The order of
        `states` means nothing, and they never include SUCCEEDED or CANCELLED.

        QUEUED means ready, and SCHEDULED not yet due. A job whose lease has expired is one or the
        other by its record's `due`, and has 1 added to `lapses`. Seizing a RUNNING job ends the
        lease of its holder, and adds nothing.

        A hold's record keeps its `due`. Its `state` is FAILED if the job was failed, and QUEUED if
        it was waiting, even if not yet due. From then on the job is RUNNING, like a claimed one. If
        the new lease runs out, it waits for that `due`, whatever it was before.
        """

    def forget(self, queue: str, ids: Sequence[str]) -> int:
        """Remove those of these jobs that are in this queue and are SUCCEEDED or CANCELLED.

        Returns how many there were. Like `settle`, it works on a server that is too full for `put`.
        """

    def take(self, queue: str, ids: Sequence[str], token: str, seconds: float) -> list[Hold]:
        """A store takes failed jobs by seizing them."""
        return self.seize(queue, ids, (State.FAILED,), token, seconds)
