"""Making a decoded value what its annotation asks for, where msgspec cannot.

Msgspec takes few unions and no registered types. A value that already fits is returned itself, not
a copy, which is how a union knows the side that a value belongs to.
"""

from __future__ import annotations

from collections import abc, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime
from functools import partial
from itertools import repeat
from operator import is_
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec

from taskhub.values.annotations import (
    adapter,
    alternatives,
    has_fields,
    hints,
    is_model,
    meaning,
    needs_pydantic,
)
from taskhub.values.fidelity import ARRAYS, SCALARS, field_names
from taskhub.values.mismatch import ANNOTATE, Mismatch
from taskhub.values.registry import registered

Conform = Callable[[Any], Any]


def conformer(annotation: Any) -> Conform:
    """A function that converts a value or raises `Mismatch`.

    It is built at its first use, since an annotation may refer to itself.
    """
    if annotation is Any:
        return _unchanged
    built: Conform | None = None

    def conform(value: Any) -> Any:
        nonlocal built
        if type(value) is annotation:
            return value
        built = built or _build(annotation)
        try:
            return built(value)
        except (Mismatch, RecursionError):
            raise
        except Exception as error:
            raise Mismatch(_describe(error), ANNOTATE) from None

    return conform


def lift_custom(kind: Any, plain: Any) -> Any:
    """Decode an instance of a class that msgspec does not know. This is its `dec_hook`."""
    if is_model(kind):
        return kind.model_validate_json(msgspec.json.encode(plain))
    from pathlib import PurePath

    if isinstance(kind, type) and issubclass(kind, PurePath):
        return kind(plain)
    return plain


def _unchanged(value: Any) -> Any:
    return value


def _build(written: Any) -> Conform:
    annotation = meaning(written)
    kind, args = get_origin(annotation) or annotation, get_args(annotation)
    if len(sides := alternatives(annotation)) > 1:
        return partial(_union, sides, [conformer(side) for side in sides])
    if kind is Annotated:
        if needs_pydantic(annotation):
            with suppress(TypeError, RuntimeError):  # pydantic may not know the class
                return _validator(written)
        return _annotated(annotation)
    if kind is Literal:
        return partial(_literal, args)
    if kind is Any or not isinstance(kind, type) or getattr(kind, "_is_protocol", False):
        return _unchanged
    convert = _converter(kind, args)

    def conform(value: Any) -> Any:
        if kind in registered and not isinstance(value, kind):
            # A dict may be the fields of a dataclass that was stored before it was registered.
            attempts = [registered[kind].decode, convert]
            return _first(attempts[::-1] if type(value) is dict else attempts, value)
        return convert(value)

    return conform


def _converter(kind: Any, args: tuple[Any, ...]) -> Conform:
    if hasattr(kind, "__total__"):
        # Under `from __future__ import annotations`, the class misses `NotRequired`.
        optional = {key for key, hint in hints(kind).items() if "NotRequired[" in str(hint)}
        return partial(_typed_dict, kind.__required_keys__ - optional, _conformers(kind, args))
    if needs_pydantic(kind):
        validate = _validator(kind[args] if args else kind)
        return lambda value: value if type(value) is kind else validate(value)
    if is_model(kind):
        return partial(_model, kind)
    if has_fields(kind):
        return partial(_object, kind, _conformers(kind, args))
    if issubclass(kind, dict) or kind in (abc.Mapping, abc.MutableMapping):
        return partial(_mapping, kind, *map(conformer, (*args, Any, Any)[:2]))
    if kind is tuple and args and args[-1] is not Ellipsis:
        return partial(_fixed_tuple, [conformer(arg) for arg in args])
    if kind in ARRAYS or (kind.__module__.startswith("collections") and len(args) == 1):
        return partial(_array, kind, conformer((*args, Any)[0]))
    return partial(_instance, kind)


def _conformers(kind: type, args: tuple[Any, ...]) -> defaultdict[str, Conform]:
    """A conformer for each field of a class, whose type variables stand for `args`."""
    given, each = dict(zip(getattr(kind, "__parameters__", ()), args, strict=False)), {}
    for name, hint in hints(kind).items():
        if isinstance(hint, TypeVar):
            hint = given.get(hint, hint)
        elif get_origin(hint) and (variables := getattr(hint, "__parameters__", ())):
            hint = hint[tuple(given.get(variable, variable) for variable in variables)]
        each[name] = conformer(hint)
    return defaultdict(partial(conformer, Any), each)


def _instance(kind: Any, value: Any) -> Any:
    if (kind is int and type(value) is bool) or (kind is date and isinstance(value, datetime)):
        raise TypeError(f"Expected `{kind.__name__}`, got `{type(value).__name__}`")
    if isinstance(value, kind):
        return value
    if kind not in SCALARS and type(value) in (str, int, float) and issubclass(kind, type(value)):
        return kind(value)
    return msgspec.convert(value, kind, dec_hook=lift_custom)


def _union(sides: tuple[Any, ...], conformers: list[Conform], value: Any) -> Any:
    if type(value) in sides:
        return value
    converted, failures = [], []
    for conform in conformers:
        try:
            if (result := conform(value)) is value:
                return value
            converted.append(result)
        except Mismatch as mismatch:
            failures.append(mismatch)
    if converted:
        return next((each for each in converted if (each == value) is True), converted[0])
    if (deepest := max(failures, key=lambda mismatch: len(mismatch.place))).place:
        raise deepest
    raise TypeError(", and ".join(dict.fromkeys(failure.problem for failure in failures)))


def _literal(options: tuple[Any, ...], value: Any) -> Any:
    for option in options:
        if option == value and (type(option) is bool) == (type(value) is bool):
            return value if type(value) is type(option) else option
    for option in options:
        if getattr(option, "value", option) is not option and option.value == value:
            return option
    raise ValueError(f"{value!r:.60} is not one of {list(options)}")


def _annotated(annotation: Any) -> Conform:
    inner, *notes = get_args(annotation)
    conform = conformer(inner)
    if not (limits := [note for note in notes if isinstance(note, msgspec.Meta)]):
        return conform

    def limited(value: Any) -> Any:
        value = conform(value)
        msgspec.convert(value, Annotated[type(value), *limits])
        return value

    return limited


def _validator(annotation: Any) -> Conform:
    """A conformer that has pydantic check a value, and keeps one that has the right class."""
    validate = adapter(annotation).validate_python

    def validated(value: Any) -> Any:
        result = validate(value)
        if type(result) is type(value) and (not _holds_parts(value) or result == value):
            return value
        return result

    return validated


def _holds_parts(value: Any) -> bool:
    return isinstance(value, (*ARRAYS, dict))


def _model(kind: Any, value: Any) -> Any:
    if isinstance(value, kind):
        return value
    return _first([kind.model_validate, partial(lift_custom, kind)], value)


def _object(kind: Any, conformers: dict[str, Conform], value: Any) -> Any:
    if isinstance(value, kind):
        return value
    if issubclass(kind, tuple) and type(value) in (list, tuple) and len(value) <= len(kind._fields):
        return kind(*_each(enumerate(value), [conformers[name] for name in kind._fields]))
    if type(value) is not dict or issubclass(kind, tuple):
        return msgspec.convert(value, kind, dec_hook=lift_custom)
    names = field_names(kind)
    keys = dict(zip(getattr(kind, "__struct_encode_fields__", names), names, strict=True))
    if config := getattr(kind, "__struct_config__", None):
        if value.get(config.tag_field, config.tag) != config.tag:
            raise ValueError(f"{value[config.tag_field]!r:.60} is not the tag of {kind.__name__}")
        if config.forbid_unknown_fields and (unknown := value.keys() - {*keys, config.tag_field}):
            raise ValueError(f"{kind.__name__} has no field {unknown.pop()!r:.60}")
    given = {key: part for key, part in value.items() if key in keys}
    parts = _each(given.items(), [conformers[keys[key]] for key in given])
    fields = {keys[key]: part for key, part in zip(given, parts, strict=True)}
    declared = getattr(kind, "__dataclass_fields__", {})
    return kind(**{n: part for n, part in fields.items() if n not in declared or declared[n].init})


def _typed_dict(required: frozenset[str], conformers: dict[str, Conform], value: Any) -> Any:
    _expect(dict, "object", value)
    if missing := required - value.keys():
        raise ValueError(f"Object missing required field `{min(missing)}`")
    parts = _each(value.items(), [conformers.get(key) or conformer(Any) for key in value])
    return value if all(map(is_, parts, value.values())) else dict(zip(value, parts, strict=True))


def _mapping(kind: Any, conform_key: Conform, conform: Conform, value: Any) -> Any:
    _expect(dict, "object", value)
    try:
        keys = list(map(conform_key, value))
    except Mismatch:  # JSON from another program has its numeric keys as text
        either = partial(_first, [conform_key, lambda key: conform_key(msgspec.json.decode(key))])
        keys = _each(zip(value, value, strict=True), repeat(either))
    parts = value.values() if conform is _unchanged else _each(value.items(), repeat(conform))
    if not (all(map(is_, keys, value)) and all(map(is_, parts, value.values()))):
        value = dict(zip(keys, parts, strict=True))
    if isinstance(value, kind):
        return value
    return defaultdict(None, value) if kind is defaultdict else kind(value)


def _array(kind: Any, conform: Conform, value: Any) -> Any:
    if not isinstance(value, kind):
        _expect(ARRAYS, "array", value)
    elif not _holds_parts(value):
        return value
    items = _each(enumerate(value), repeat(conform))
    if isinstance(value, kind) and all(map(is_, items, value)):
        return value
    if kind.__module__ == "collections.abc":
        kind = set if issubclass(kind, abc.Set) else type(value) if type(value) in ARRAYS else list
    return kind(items)


def _fixed_tuple(conformers: list[Conform], value: Any) -> Any:
    _expect((list, tuple), "array", value)
    if len(value) != len(conformers):
        raise ValueError(f"Expected `array` of length {len(conformers)}, got {len(value)}")
    items = _each(enumerate(value), conformers)
    return value if isinstance(value, tuple) and all(map(is_, items, value)) else tuple(items)


def _each(parts: Iterable[tuple[Any, Any]], conformers: Iterable[Conform]) -> list[Any]:
    results = []
    for (key, part), conform in zip(parts, conformers, strict=False):
        try:
            results.append(conform(part))
        except Mismatch as mismatch:
            raise mismatch.under(key) from None
    return results


def _first(attempts: list[Conform], value: Any) -> Any:
    """What the first of two attempts to succeed gives, or else the first one's error."""
    try:
        return attempts[0](value)
    except Exception as error:
        try:
            return attempts[1](value)
        except Exception:
            raise error from None


def _expect(kinds: Any, name: str, value: Any) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"Expected `{name}`, got `{type(value).__name__}`")


def _describe(error: Exception) -> str:
    if not hasattr(error, "errors"):
        return str(error)
    # Pydantic's own text quotes the input, which may be a secret.
    first = error.errors()[0]
    return ": ".join([*map(str, first["loc"]), first["msg"]])
