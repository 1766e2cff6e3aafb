"""Tasks that are defined without a hub, and how hubs find and adopt them."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from taskhub.api import registry
from taskhub.api.registry import module_name
from taskhub.api.task import Homes, Task, make_task
from taskhub.core.app import App
from taskhub.core.definitions import Batching, Definition, runnable
from taskhub.errors import ConfigError, Invalid
from taskhub.features import FEATURES


class _Declared(NamedTuple):
    modules: tuple[str, ...]
    """Where its function was written, and where that was made a task."""
    options: dict[str, Any]
    homes: Homes
    origin: tuple[str, object]
    """The module that declared it, and that module's spec, which is new each time it is loaded."""


_declared: list[_Declared] = []
_adopters: WeakKeyDictionary[App, set[str]] = WeakKeyDictionary()
"""The packages that each hub has discovered."""


def declare(function: Any, options: dict[str, Any], batch: Batching | None) -> Task[..., Any]:
    """Make a task with no hub, or with those that have already discovered its package.

    All that can be checked without a hub's own options is checked now.
    """
    blank, name = blank_app(), registry.name_of(function, options)
    declared = blank.features.options | blank.features.task_options
    blank.check({key: value for key, value in options.items() if key != "name"}, declared)
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("taskhub.api."):
        frame = frame.f_back
    caller = frame.f_globals.get("__name__", "")
    modules = module_name(caller), module_name(runnable(function).__module__ or "")
    homes = Homes(blank, Definition(name, function, {}, batch), modules[0])
    task = _Declared(modules, options, homes, (caller, frame.f_globals.get("__spec__")))
    for app, packages in list(_adopters.items()):
        if name in app.tasks:
            _forget_unloaded()
        _adopt(app, task, packages)
    _declared.append(task)
    return make_task(homes)


def discover(app: App, packages: Iterable[str]) -> None:
    """Import each package's `tasks` modules, and adopt all that is defined under the packages."""
    for package in packages:
        if not isinstance(package, str) or not all(map(str.isidentifier, package.split("."))):
            raise Invalid(f"discover takes names of packages, such as 'shop', not {package!r:.100}")
        adopt(app, [package := module_name(package)])
        try:
            paths = getattr(_load(package), "__path__", ())
        except ModuleNotFoundError as error:
            if not f"{package}.".startswith(f"{error.name}."):
                raise
            raise ConfigError(f"cannot discover {package!r}: {error}") from None
        for module in _task_modules(package, paths, package.rpartition(".")[2] == "tasks"):
            _load(module)


def adopt(app: App, packages: Iterable[str]) -> None:
    """Adopt the tasks that have been defined under these packages, and those that will be."""
    _forget_unloaded()
    new = set(packages)
    _adopters[app] = _adopters.pop(app, set()) | new
    for task in list(_declared):
        _adopt(app, task, new)


def _adopt(app: App, task: _Declared, packages: set[str]) -> None:
    if any(f"{module}.".startswith(f"{each}.") for module in task.modules for each in packages):
        own = task.homes.unadopted
        known = task.homes.definition_in(app)
        task.homes.add(app, known or registry.define(app, own.function, task.options, own.batch))


def _forget_unloaded() -> None:
    """Drop the tasks of modules that have been reloaded or removed, as in a notebook or a test."""
    for task in list(_declared):
        module, spec = task.origin
        if getattr(sys.modules.get(module), "__spec__", None) is not spec:
            _declared.remove(task)
            for app in _adopters:
                if (known := task.homes.definition_in(app)) and app.tasks.get(known.name) is known:
                    del app.tasks[known.name]


def _load(module: str) -> object:
    """A script is not imported under its other name, which would run it twice."""
    if module == module_name("__main__"):
        return sys.modules["__main__"]
    return importlib.import_module(module)


def _task_modules(package: str, paths: Iterable[str], is_tasks: bool) -> Iterator[str]:
    """Those named `tasks`, and all in a package of that name. Looking for them imports nothing."""
    import pkgutil

    for path in paths:
        found = {each.name: each.ispkg for each in pkgutil.iter_modules([path])}
        if os.path.isdir(path):  # a folder with no `__init__.py` is a package too
            with os.scandir(path) as entries:
                found = {e.name: True for e in entries if e.is_dir(follow_symlinks=False)} | found
        for name, is_package in sorted(found.items()):
            if name.isidentifier() and not name.startswith("__"):
                if is_wanted := is_tasks or name == "tasks":
                    yield f"{package}.{name}"
                if is_package:
                    inner = [os.path.join(path, name)]
                    yield from _task_modules(f"{package}.{name}", inner, is_wanted)


@cache
def blank_app() -> App:
    """It checks options, and serves the direct calls of tasks that no hub has adopted."""
    return App("", None, FEATURES)
