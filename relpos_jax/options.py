"""Reads options strictly, whether they come from Python, TOML, JSON or the command line.

A dataclass's annotations are its schema. `Checked` enforces them on construction, `build` makes a
dataclass from a mapping, and `to_plain` is the way back.
"""

import dataclasses
import functools
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Hashable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np

from relpos_jax.errors import RelposError, unknown

T = TypeVar("T")
Hint = Any  # An annotation, as a value.


class Rule(NamedTuple):
    """A rule is a condition on a value, for use in `Annotated`."""

    description: str
    holds: Callable[[Any], bool]


def at_most(limit: int) -> Rule:
    return Rule(f"at most {limit:,}", lambda x: x <= limit)


Count = Annotated[int, Rule("at least 1", lambda x: x >= 1)]
Width = Annotated[Count, at_most(2**24)]
Natural = Annotated[int, Rule("at least 0", lambda x: x >= 0)]
Even = Annotated[int, Rule("even and at least 2", lambda x: x >= 2 and x % 2 == 0)]
Seed = Annotated[int, Rule("from 0 to 2^31 - 1", lambda x: 0 <= x < 2**31)]
Positive = Annotated[float, Rule("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Rule("at least 0", lambda x: x >= 0)]
Rate = Annotated[float, Rule("at least 0 and below 1", lambda x: 0 <= x < 1)]
Share = Annotated[float, Rule("from 0 to 1", lambda x: 0 <= x <= 1)]
NOT_EMPTY = Rule("a list of at least one item", lambda x: len(x) > 0)
DISTINCT = Rule(
    "free of repeats", lambda x: len({item if isinstance(item, Hashable) else repr(item) for item in x}) == len(x)
)

_SCALARS: dict[type, tuple[type | tuple[type, ...], str]] = {
    bool: ((bool, np.bool_), "true or false"),
    int: (numbers.Integral, "an integer"),
    float: (numbers.Real, "a number"),
    str: ((str, os.PathLike), "text"),
}


class Checked:
    """The fields of a dataclass with this base are checked against their annotations, and made hashable."""

    def __post_init__(self) -> None:
        check_fields(self)


def check_fields(instance: object) -> None:
    """Checks a dataclass's fields, and replaces lists by tuples and mappings by dataclasses."""
    for name, hint in schema(type(instance)).items():
        object.__setattr__(instance, name, convert(getattr(instance, name), hint, name))


def schema(cls: type) -> dict[str, Hint]:
    """Returns a dataclass's fields and their types, less the two that Flax adds to a module."""
    return _schema(cls)


@functools.cache
def _schema(cls: Any) -> dict[str, Hint]:
    hints: dict[str, Hint] = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith("flax."):
            own = {k: v for k, v in vars(base).get("__annotations__", {}).items() if k not in ("parent", "name")}
            holder = type("Hints", (), {"__annotations__": own, "__module__": base.__module__})
            hints |= typing.get_type_hints(holder, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.name in hints}


def build(cls: type[T], values: Mapping[str, object], path: str = "", what: str = "key") -> T:
    """Makes the dataclass `cls` from a mapping. `path` is the mapping's own key, for messages."""
    hints = schema(cls)
    prefix = f"{path}." if path else ""
    for key in values:
        if key not in hints:
            raise unknown(what, key, hints, prefix)
    for field in dataclasses.fields(typing.cast(Any, cls)):
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise RelposError(f"{prefix}{field.name} is required.")
    converted = {key: convert(value, hints[key], prefix + key) for key, value in values.items()}
    try:
        return cls(**converted)
    except RelposError as error:
        raise RelposError(f"{path}: {error}" if path else str(error)) from None


def convert(value: Any, hint: Hint, name: str) -> Any:
    """Returns `value` as the type `hint`, or raises an error that calls it `name`. Unfamiliar types pass unchecked."""
    origin: Hint = typing.get_origin(hint) or hint
    arguments = typing.get_args(hint)
    if origin is Annotated:
        return _obeying(convert(value, arguments[0], name), arguments[1:], name)
    if origin in (typing.Union, types.UnionType):
        return _union(value, arguments, name)
    if origin is Literal and value not in arguments:
        raise unknown(name, value, arguments)
    if origin is Callable and not callable(value):
        raise RelposError(f"{name} must be a function, not {value!r}.")
    if origin is tuple:
        return _tuple(value, arguments[0] if arguments[1:] == (...,) else Any, name)
    if origin is dict:
        return _table(value, arguments[1] if arguments else Any, name)
    if origin in _SCALARS:
        return _scalar(value, origin, name)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint) and not isinstance(value, hint):
        if hasattr(hint, "from_plain"):
            return hint.from_plain(value, name)
        return build(hint, _table(value, Any, name), name)
    return value


def _obeying(value: T, rules: tuple[object, ...], name: str) -> T:
    for rule in rules:
        if isinstance(rule, Rule) and not rule.holds(value):
            raise RelposError(f"{name} must be {rule.description}, not {to_plain(value)!r}.")
    return value


def _union(value: object, members: tuple[Hint, ...], name: str) -> object:
    """Returns `value` as the first member that takes it."""
    is_none = value is None or (isinstance(value, str) and value == "none")  # TOML has no null.
    if is_none and types.NoneType in members:
        return None
    members = tuple(member for member in members if member is not types.NoneType)
    if len(members) == 1:
        return convert(value, members[0], name)
    refusals = []
    for member in members:
        try:
            converted = convert(value, member, name)
        except RelposError as refusal:
            refusals.append(str(refusal))
        else:
            # Among several types a number stays as it was given, because 2 and 2.0 name different runs.
            return value if type(value) in (int, float) else converted
    raise RelposError(" Or else: ".join(refusals))


def _tuple(value: object, item: Hint, name: str) -> tuple[object, ...]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple | range):
        raise RelposError(f"{name} must be a list, such as [{value!r}], not {value!r}.")
    return tuple(convert(each, item, name) for each in value)


def _table(value: object, item: Hint, name: str) -> dict[str, object]:
    if not isinstance(value, Mapping):
        raise RelposError(f"{name} must be a table, not {value!r}.")
    return {key: convert(each, item, f"{name}.{key}") for key, each in value.items()}


def _scalar(value: object, kind: type, name: str) -> object:
    accepted, description = _SCALARS[kind]
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise RelposError(f"{name} must be {description}, not {value!r}.")
    converted = kind(value)
    if kind is float and not math.isfinite(converted):
        raise RelposError(f"{name} must be finite, not {value!r}.")
    return converted


def to_plain(value: object) -> Any:
    """Returns `value` in the types that JSON has."""
    if isinstance(value, type):
        return value
    if hasattr(value, "to_plain"):
        return value.to_plain()
    if dataclasses.is_dataclass(value):
        return {name: to_plain(getattr(value, name)) for name in schema(type(value))}
    if isinstance(value, Mapping):
        return {key: to_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_plain(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return value


def check_name_is_free(kind: str, taken: Any, new: Any) -> None:
    """Refuses a name that is taken. The same class or function may register again, as when a cell is rerun."""
    if taken and (taken.__module__, taken.__qualname__) != (new.__module__, new.__qualname__):
        raise RelposError(f"The kind {kind!r} already names {taken.__module__}.{taken.__qualname__}.")
