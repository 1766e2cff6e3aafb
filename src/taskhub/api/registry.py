"""Making tasks of functions, under names that are the same in every process."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from types import ModuleType
from typing import Any

from taskhub.api import batch as batches
from taskhub.api.task import Homes, Task, make_task
from taskhub.core.app import App
from taskhub.core.definitions import Batching, Definition, runnable
from taskhub.core.rules.options import declared_in, refuse_unknown
from taskhub.core.rules.units import label
from taskhub.errors import ConfigError, Invalid
from taskhub.values.callables import describe


def decorate(
    app: App,
    make: Callable[..., Any],
    function: Any,
    options: dict[str, Any],
    is_batch: bool = False,
) -> Any:
    """What `task` and `batch` return: the task that `make` gives, or a decorator that calls it."""
    own = batches.OPTIONS if is_batch else app.features.task_options
    refuse_unknown(options, {"name", *app.features.options, *own})
    batch = batches.take_batching(options) if is_batch else None
    decorator = partial(make, options=options, batch=batch)
    return decorator if function is None else decorator(function)


def register(
    app: App, function: Any, options: Mapping[str, Any], batch: Batching | None = None
) -> Task[..., Any]:
    """Make a task of any callable."""
    homes = Homes(app, definition := define(app, function, options, batch))
    homes.add(app, definition)
    return make_task(homes)


def define(
    app: App, function: Any, options: Mapping[str, Any], batch: Batching | None
) -> Definition:
    """Add a task to those that the hub can run."""
    name, declared = name_of(function, options), app.features.task_options
    if (known := app.tasks.get(name)) and not is_same(known.function, function):
        raise Invalid(f"two tasks are called {name!r}: give one of them another name")
    own = {key: value for key, value in options.items() if key not in declared and key != "name"}
    definition = Definition(name, function, app.check(own), batch)
    definition.task_options = app.check({k: options[k] for k in declared if k in options}, declared)
    _resolve(app, definition)
    app.tasks[name] = definition
    return definition


def route(app: App, pattern: str, options: Mapping[str, Any]) -> None:
    """Put options on top of those of every task whose name matches, now or later."""
    if not isinstance(pattern, str) or not pattern:
        raise Invalid(f"a route takes a task's name or a pattern such as 'shop.*', not {pattern!r}")
    if "id" in options:
        raise Invalid("an id names one job, so a route cannot give it")
    app.routes.append((pattern, app.check(options)))
    matched = [task for name, task in app.tasks.items() if fnmatchcase(name, pattern)]
    try:
        for task in matched:
            _resolve(app, task)
    except BaseException:
        app.routes.pop()
        for task in matched:
            _resolve(app, task)
        raise


def _resolve(app: App, task: Definition) -> None:
    """Apply the routes to a task, and have the features check the outcome and take note of it."""
    task.options, special = app.routed(task.name, task.own_options), task.task_options
    encoder = app.encoder(task, {})
    for feature in app.features.named("on_task", tuple(special)):
        own = declared_in(feature.task_options or object).keys() & special
        feature.on_task(task.name, {key: special[key] for key in own}, lambda: encoder.step((), {}))


def name_of(function: Any, options: Mapping[str, Any]) -> str:
    """The name that is among the options, or else the module's and the function's."""
    namesake = runnable(function)
    default = _name(namesake.__module__ or type(namesake).__module__, namesake.__name__)
    return label("name", options.get("name", default), 256)


def is_same(function: Any, other: Any) -> bool:
    """Whether they are one function, whose module may have been loaded twice."""
    return _origin(function) == _origin(other)


def include(app: App, module: str | ModuleType, options: Mapping[str, Any]) -> None:
    """Make tasks of a module's own public functions."""
    try:
        loaded = importlib.import_module(module) if isinstance(module, str) else module
    except ImportError as error:
        raise ConfigError(f"cannot include {module!r}: {error}") from error
    listed = getattr(loaded, "__all__", None)
    for name, function in list(vars(loaded).items()):
        if not callable(function) or isinstance(function, Task | type):
            continue
        inner = inspect.unwrap(function) if "__wrapped__" in dir(function) else function
        own = inspect.isfunction(inner) and inner.__module__ == loaded.__name__
        public = not name.startswith("_") if listed is None else name in listed
        if own and public and describe(function).kind != "generator":
            register(app, function, {**options, "name": _name(loaded.__name__, name)})


def module_name(name: str) -> str:
    """What a module is called when it is imported, even if it is being run as a script."""
    from pathlib import Path

    if name not in ("__main__", "__mp_main__"):
        return name
    module = sys.modules[name]
    if module.__spec__:
        return module.__spec__.name
    path = Path(getattr(module, "__file__", name)).absolute()
    parts = [path.stem]
    while ((path := path.parent) / "__init__.py").exists() and path.name:
        parts.insert(0, path.name)
    return ".".join(parts)


def _name(module: str, function: str) -> str:
    return f"{module_name(module)}.{function}"


def _origin(function: Any) -> object:
    """The same for a function whose module is loaded twice, and for no other."""
    inner = inspect.unwrap(function)
    if not inspect.isfunction(inner) or "<" in inner.__qualname__:  # an object, closure or lambda
        return inner
    return module_name(inner.__module__), inner.__qualname__, inner.__code__.co_firstlineno
