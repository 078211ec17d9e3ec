"""One strict reader for options, whether they come from Python, TOML, JSON or the command line.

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
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np

from relpos_jax.errors import RelposError, unknown

T = TypeVar("T")


class Rule(NamedTuple):
    """A condition on a value, for use in `Annotated`."""

    description: str
    holds: Callable[[Any], bool]


Count = Annotated[int, Rule("at least 1", lambda x: x >= 1)]
Natural = Annotated[int, Rule("at least 0", lambda x: x >= 0)]
Even = Annotated[int, Rule("even and at least 2", lambda x: x >= 2 and x % 2 == 0)]
Seed = Annotated[int, Rule("from 0 to 2^31 - 1", lambda x: 0 <= x < 2**31)]
Positive = Annotated[float, Rule("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Rule("at least 0", lambda x: x >= 0)]
Rate = Annotated[float, Rule("at least 0 and below 1", lambda x: 0 <= x < 1)]
Share = Annotated[float, Rule("from 0 to 1", lambda x: 0 <= x <= 1)]
NOT_EMPTY = Rule("a list of at least one item", lambda x: len(x) > 0)
DISTINCT = Rule("free of repeats", lambda x: all(item not in x[:i] for i, item in enumerate(x)))

_SCALARS: dict[type, tuple[Any, str]] = {
    bool: ((bool, np.bool_), "true or false"),
    int: (numbers.Integral, "an integer"),
    float: (numbers.Real, "a number"),
    str: ((str, os.PathLike), "text"),
}


class Checked:
    """A base for dataclasses whose fields are checked against their annotations, and made hashable."""

    def __post_init__(self) -> None:
        check_fields(self)


def check_fields(instance: Any, skip: tuple[str, ...] = ()) -> None:
    """Checks a dataclass's fields, and replaces lists by tuples and mappings by dataclasses."""
    for name, hint in schema(type(instance)).items():
        if name not in skip:
            object.__setattr__(instance, name, convert(getattr(instance, name), hint, name))


def schema(cls: Any) -> dict[str, Any]:
    """A dataclass's fields and their types, less the two that Flax adds to a module."""
    return _schema(cls)


@functools.cache
def _schema(cls: Any) -> dict[str, Any]:
    hints: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith("flax."):
            own = {k: v for k, v in vars(base).get("__annotations__", {}).items() if k not in ("parent", "name")}
            holder = type("Hints", (), {"__annotations__": own, "__module__": base.__module__})
            hints |= typing.get_type_hints(holder, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.name in hints}


def build(cls: type[T], values: Mapping[str, Any], path: str = "", what: str = "key") -> T:
    """Makes the dataclass `cls` from a mapping. `path` is the mapping's own key, for messages."""
    hints, prefix = schema(cls), f"{path}." if path else ""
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


def convert(value: Any, hint: Any, name: str) -> Any:
    """`value` as the type `hint`, or an error that calls it `name`. Unfamiliar types pass unchecked."""
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Annotated:
        value = convert(value, arguments[0], name)
        for rule in arguments[1:]:
            if isinstance(rule, Rule) and not rule.holds(value):
                raise RelposError(f"{name} must be {rule.description}, not {to_plain(value)!r}.")
    elif origin in (typing.Union, types.UnionType):
        others = [argument for argument in arguments if argument is not type(None)]
        # TOML has no null, so the word stands for it.
        if others != list(arguments) and (value is None or (isinstance(value, str) and value == "none")):
            return None
        if len(others) == 1:
            return convert(value, others[0], name)
    elif origin is Literal:
        if value not in arguments:
            raise unknown(name, value, arguments)
    elif origin is tuple:
        value = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(value, list | tuple):
            raise RelposError(f"{name} must be a list, such as [{value!r}], not {value!r}.")
        item = arguments[0] if arguments[1:] == (...,) else Any
        return tuple(convert(each, item, name) for each in value)
    elif origin is dict:
        if not isinstance(value, Mapping):
            raise RelposError(f"{name} must be a table, not {value!r}.")
        item = arguments[1] if arguments else Any
        return {key: convert(each, item, f"{name}.{key}") for key, each in value.items()}
    elif origin in _SCALARS:
        return _scalar(value, origin, name)
    elif isinstance(hint, type) and dataclasses.is_dataclass(hint) and not isinstance(value, hint):
        if hasattr(hint, "from_plain"):
            return hint.from_plain(value, name)
        return build(hint, convert(value, dict, name), name)
    return value


def _scalar(value: Any, kind: type, name: str) -> Any:
    accepted, description = _SCALARS[kind]
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise RelposError(f"{name} must be {description}, not {value!r}.")
    if kind is float and not math.isfinite(value):
        raise RelposError(f"{name} must be finite, not {value!r}.")
    return kind(value)


def to_plain(value: Any) -> Any:
    """`value` in the types that JSON has."""
    if hasattr(value, "to_plain"):
        return value.to_plain()
    if dataclasses.is_dataclass(value):
        return {name: to_plain(getattr(value, name)) for name in schema(type(value))}
    if isinstance(value, Mapping):
        return {key: to_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(each) for each in value]
    return value
