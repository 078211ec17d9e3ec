"""Which class a kind names. A user's class takes the place of a built-in one, and a config records whose it has."""

from collections.abc import Mapping
from typing import Any

from relpos_jax import options
from relpos_jax.errors import RelposError, unknown

_ADVICE = "import its module first, or name that in the setting `imports`."

_classes: dict[tuple[str, bool], Any] = {}  # By kind, and whether it is built in.


def is_built_in(cls: type) -> bool:
    return module_to_import(cls) is None


def module_to_import(code: object) -> str | None:
    """Names the module that registers a class or a function, unless importing this package does that."""
    module = getattr(code, "__module__", None) or "__main__"
    return None if module.startswith("relpos_jax.") else module


def add(kind: str, cls: type) -> None:
    options.check_name_is_free(kind, _classes.get((kind, is_built_in(cls))), cls)
    _classes[kind, is_built_in(cls)] = cls


def find(table: Mapping[str, object], path: str) -> tuple[Any, dict[str, object]]:
    """Returns the class that a config's table names, and the options in it."""
    rest = dict(table)
    kind = options.convert(rest.pop("kind"), str, f"{path}.kind")
    built_in = options.convert(rest.pop("built_in", (kind, False) not in _classes), bool, f"{path}.built_in")
    if (kind, built_in) in _classes:
        return _classes[kind, built_in], rest
    if (kind, True) in _classes:
        raise RelposError(f"This {kind!r} is a scheme of your own, and not the built-in one. So {_ADVICE}")
    known = sorted({each for each, _ in _classes})
    raise RelposError(f"{unknown('scheme', kind, known)} For a scheme of your own, {_ADVICE}")


def class_of(table: Mapping[str, object]) -> Any:
    """Returns None if the table names no class. Building the scheme then says why."""
    try:
        return find(table, "")[0] if "kind" in table else None
    except RelposError:
        return None


def common_options(old: Any, new: Any) -> list[str]:
    """Lists the options that mean the same to two classes: both inherit them, or the new stands in for the old."""
    if old is None or new is None:
        return []
    shared = [name for name in options.schema(new) if name in options.schema(old)]
    if new.stands_in_for == old.kind:
        return shared
    of_every_scheme = ("clamp_len", "shared")
    return [name for name in shared if name not in of_every_scheme and {*_owners(new, name)} & {*_owners(old, name)}]


def training_defaults(cls: Any, embedding_size: float) -> dict[str, object]:
    """Leaves out any option to which a subclass has since given a default of its own."""
    source = next(each for each in cls.__mro__ if "training_defaults" in vars(each))
    defaults = cls.training_defaults(embedding_size)
    return {name: value for name, value in defaults.items() if issubclass(source, _owners(cls, name)[0])}


def _owners(cls: type, option: str) -> list[type]:
    """Lists the classes that declare the option, the nearest first."""
    return [each for each in cls.__mro__ if option in vars(each).get("__annotations__", ())]
