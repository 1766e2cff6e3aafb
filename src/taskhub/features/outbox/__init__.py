"""`transaction=`: a job is a row in the application's own database until a worker relays it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

from taskhub.backend import Record
from taskhub.core.app import App
from taskhub.core.feature import Duty, Feature
from taskhub.core.twins import twin
from taskhub.errors import ConfigError, Unavailable
from taskhub.features.outbox import urls
from taskhub.features.outbox.base import SANDBOX, Backlog, Outbox
from taskhub.features.outbox.drivers import Driver
from taskhub.features.outbox.relay import MERGED, Relay, take_turn
from taskhub.features.outbox.rows import record_of

DJANGO: dict[str, Callable[[str], Outbox]] = {}
"""By alias, what opens a namespace's outbox in a Django database. Our Django app fills it in."""

DJANGO_STEP = (
    'add "taskhub.integrations.django" to INSTALLED_APPS, and run `python manage.py migrate`'
)

_PATIENCE = 5.0
"""How long a caller who relays waits for another relay's turn to end."""


class Outboxes(Feature):
    """The hub's outbox, and those of Django's databases."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._url: str | None = None
        """The outbox that the hub was given."""
        self._opened: dict[tuple[int, str, str], Outbox] = {}
        """By process, namespace, and URL or alias. A parent's are kept, so that none is closed."""
        self._relays: list[Relay] = []
        self._sandbox: tuple[str | None, str] | None = None
        """In a sandbox: the URL of its outbox, and the namespace of the sandbox's rows."""

    def use(self, url: str) -> None:
        """Make this database the hub's outbox."""
        self._url = urls.checked(url)

    def prepared_for(self, driver: Driver) -> tuple[Outbox, float]:
        """The outbox that a connection writes to, and the time from which its jobs count."""
        if not (name := driver.alias if driver.alias in DJANGO else self._own_url()):
            raise ConfigError(
                f"Django's database {driver.alias!r} has no outbox: {DJANGO_STEP}"
                if driver.alias
                else "the hub has no outbox: name the application's database, as in "
                "Hub(url, outbox='postgresql://db/shop'), or set TASKHUB_OUTBOX"
            )
        outbox = self._named(name)
        if outbox.database != driver.database:
            raise outbox.wrong_database()
        now = outbox.prepare()
        return outbox, self._app.connection.clock.now() if self._sandbox else now

    async def aprepare(self) -> None:
        """Do on a thread whatever `prepared_for` would have to wait for."""
        if (outbox := self.own()) and not outbox.is_prepared():
            await twin(outbox.prepare)()

    def own(self) -> Outbox | None:
        """The outbox that the hub was given, or else that of its own database."""
        return self._named(url) if (url := self._own_url()) else None

    def follow(self, id: str, hint: str | None) -> Record | None:
        """Find a job that the backend did not have: in an outbox, or as the job that it became."""
        if row := next(filter(None, (outbox.find(id) for outbox in self._all())), None):
            return record_of(row)
        if not self._app.offers():
            return None
        connection = self._app.connection
        if record := next(connection.lookup([id], hint)):  # it has been relayed meanwhile
            return record
        other = connection.value(MERGED + id)
        return next(connection.lookup([other.decode()], hint)) if other else None

    def relay(self, until: str | None = None) -> bool:
        """Relay all committed rows here and now, or those up to a job's. Says if there were any."""
        total = 0
        for outbox in self._all():
            deadline = time.monotonic() + _PATIENCE
            while (until is None or outbox.find(until)) and time.monotonic() < deadline:
                if (count := take_turn(self._app, outbox)) == 0:
                    break
                if count is None:
                    time.sleep(0.01)
                else:
                    total, deadline = total + count, time.monotonic() + _PATIENCE
        return bool(total)

    def relay_some(self) -> bool:
        """Relay a batch of each outbox that can be reached, and say whether there was any."""
        total = 0
        for outbox in self._all():
            with suppress(Unavailable):
                total += take_turn(self._app, outbox) or 0
        return bool(total)

    def backlog(self) -> Backlog | None:
        """Count the rows of all the outboxes. None if there is no outbox."""
        return _together([outbox.backlog() for outbox in self._all()])

    def last_backlog(self) -> Backlog | None:
        """What this process's workers last counted. It asks no database."""
        return _together(list({r.outbox.where: r.backlog for r in self._relays}.values()))

    def sandbox(self, url: str | None) -> Callable[[], AbstractContextManager[None]]:
        """Check a test's URL. Returns a context whose rows are kept apart from workers' rows."""
        return partial(self._sandboxed, None if url is None else urls.checked(url))

    def close(self) -> None:
        """Drop this process's connections. The next use makes new ones."""
        for key in [key for key in self._opened.copy() if key[0] == os.getpid()]:
            if outbox := self._opened.pop(key, None):
                outbox.close()

    def duties(self) -> list[Duty]:
        # Each has a connection of its own, on which it listens and holds its turn.
        return [self._relaying(self._open(name)) for name in self._names()]

    def has_jobs_to_come(self) -> bool:
        return any(take_turn(self._app, outbox) != 0 for outbox in self._all())

    @contextmanager
    def _sandboxed(self, url: str | None) -> Iterator[None]:
        before = self._sandbox
        self._sandbox = url or self._own_url(), f"{SANDBOX}{os.urandom(8).hex()}"
        try:
            yield
        finally:
            self.close()
            self._sandbox = before

    def _relaying(self, outbox: Outbox) -> Duty:
        self._relays.append(relay := Relay(self._app, outbox))
        try:
            while True:
                yield relay.step
        finally:
            self._relays.remove(relay)
            outbox.close()

    def _own_url(self) -> str | None:
        if self._sandbox:
            return self._sandbox[0]
        return self._url or urls.default(self._app.url, self._app.store)

    def _namespace(self) -> str:
        return self._sandbox[1] if self._sandbox else self._app.namespace

    def _names(self) -> list[str]:
        return [*filter(None, [self._own_url()]), *DJANGO]

    def _all(self) -> list[Outbox]:
        if self._sandbox:  # a test that opens no transaction needs no database
            return [each for key, each in self._opened.items() if key[1] == self._sandbox[1]]
        return [self._named(name) for name in self._names()]

    def _named(self, name: str) -> Outbox:
        key = os.getpid(), self._namespace(), name
        return self._opened.get(key) or self._opened.setdefault(key, self._open(name))

    def _open(self, name: str) -> Outbox:
        if name in DJANGO:
            return DJANGO[name](self._namespace())
        return urls.open_outbox(name, self._namespace(), self._app.url, self._app.store)


def _together(backlogs: list[Backlog]) -> Backlog | None:
    if not backlogs:
        return None
    depths, ages, refused = zip(*backlogs, strict=True)
    return Backlog(sum(depths), max(ages), sum(refused))


FEATURE = Outboxes
