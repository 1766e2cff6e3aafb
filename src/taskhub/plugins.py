"""Finding backends by URL scheme, through entry points."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from taskhub.backend import Broker, Reports, Store, Table, redact
from taskhub.errors import ConfigError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

BACKENDS = "taskhub.backends"
_PACKAGES = {"redis": "redis", "valkey": "redis", "mongodb": "mongo", "amqp": "amqp"}


class Plugin(Struct, frozen=True):
    """An installed backend."""

    scheme: str
    target: str
    capabilities: list[str]
    error: str | None = None


def open_backend(url: str, namespace: str) -> Broker:
    scheme, separator, _ = url.lower().partition("://")
    if not separator or not scheme.replace("+", "").replace("-", "").replace(".", "").isalnum():
        raise ConfigError(f"{redact(url)!r} is not a URL, such as sqlite:///taskhub.db")
    backend = backend_class(scheme)
    if backend is None:
        installed = ", ".join(sorted({point.name for point in _points(BACKENDS)}))
        hints = [
            f"; install taskhub-{package} (in a clone: pip install ./backends/{package})"
            for prefix, package in _PACKAGES.items()
            if scheme.startswith(prefix)
        ]
        raise ConfigError(f"no backend for {scheme}:// (installed: {installed}){''.join(hints)}")
    return backend(url, namespace)


def backend_class(scheme: str) -> type[Broker] | None:
    backend: object = load(BACKENDS, scheme)
    if backend is None or (isinstance(backend, type) and issubclass(backend, Broker)):
        return backend
    raise ConfigError(f"the plugin for {scheme}:// is {backend!r}, which is not a Broker")


@cache
def load(group: str, name: str) -> Any:
    """Import one plugin and no other. None if there is none of that name."""
    from stevedore import NamedExtensionManager

    def propagate(_manager: object, _point: EntryPoint, error: BaseException) -> None:
        raise error  # stevedore would swallow most errors, though not all

    targets = sorted({point.value for point in _points(group) if point.name == name})
    if len(targets) > 1:
        raise ConfigError(f"{' and '.join(targets)} both claim {name!r}: uninstall one of them")
    if not targets:
        return None
    try:
        return NamedExtensionManager(group, [name], on_load_failure_callback=propagate)[name].plugin
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"the plugin {targets[0]} for {name!r} failed to load: {error!r}"
        ) from error


def backends() -> list[Plugin]:
    """Every installed backend, with what it offers or why it does not load."""
    found = []
    for point in sorted(_points(BACKENDS), key=lambda point: (point.name, point.value)):
        try:
            backend = backend_class(point.name)
            offers = [p.__name__.lower() for p in _PROTOCOLS if backend and issubclass(backend, p)]
            found.append(Plugin(point.name, point.value, offers))
        except ConfigError as error:
            found.append(Plugin(point.name, point.value, [], str(error)))
    return found


_PROTOCOLS: tuple[type, ...] = (Broker, Reports, Table, Store)


@cache
def _points(group: str) -> list[EntryPoint]:
    """The group's entry points, none of them imported."""
    from importlib.metadata import entry_points

    from stevedore import ExtensionManager

    # stevedore's own disk cache can miss a fresh install, so it is handed the true list.
    ExtensionManager.ENTRY_POINT_CACHE[group] = points = list(entry_points(group=group))
    return points
