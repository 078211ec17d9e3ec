"""Which class a kind names.

Users named schemes of their own before we shipped ours. So where a built-in came after the first release, a user's
registration beats it, and its own configs say `built_in = true`. A saved config without that is the user's.
"""

from collections.abc import Mapping
from typing import Any

from relpos_jax import options
from relpos_jax.errors import RelposError, unknown

_OF_THE_FIRST_RELEASE = {"alibi", "learned", "none", "rope", "shaw", "sinusoidal", "t5", "xl"}
_ADVICE = "import its module first, or name that in the setting `imports`."

_registered: dict[str, Any] = {}
_later_built_ins: dict[str, Any] = {}


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("relpos_jax.")


def add(kind: str, cls: type) -> None:
    if is_ours(cls) and kind not in _OF_THE_FIRST_RELEASE:
        _later_built_ins[kind] = cls
        return
    # The same class may register again, as it does when a notebook cell is rerun.
    taken = _registered.get(kind, cls)
    if (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
        raise RelposError(f"The kind {kind!r} already names {taken.__module__}.{taken.__qualname__}.")
    _registered[kind] = cls


def naming(cls: type, kind: str) -> dict[str, object]:
    """The keys by which a config names this class."""
    return {"kind": kind, "built_in": True} if _later_built_ins.get(kind) is cls else {"kind": kind}


def find(table: Mapping[str, object], path: str) -> tuple[Any, dict[str, object]]:
    """The class that a config's table names, and the options in it."""
    rest = dict(table)
    kind = options.convert(rest.pop("kind"), str, f"{path}.kind")
    if kind in _later_built_ins:
        built_in = options.convert(rest.pop("built_in", kind not in _registered), bool, f"{path}.built_in")
        if built_in:
            return _later_built_ins[kind], rest
        if kind not in _registered:
            raise RelposError(f"This {kind!r} is a scheme of your own, and not the built-in one. So {_ADVICE}")
    if kind not in _registered:
        known = sorted({*_registered, *_later_built_ins})
        raise RelposError(f"{unknown('scheme', kind, known)} For a scheme of your own, {_ADVICE}")
    return _registered[kind], rest


def as_saved(model: Any) -> Any:
    """A model's saved options, in which no scheme of the user's can be taken for a built-in."""
    if isinstance(model, list):
        return [as_saved(each) for each in model]
    if not isinstance(model, dict):
        return model
    if isinstance(model.get("kind"), str):
        return {"built_in": False} | model if model["kind"] in _later_built_ins else model
    return {key: as_saved(value) for key, value in model.items()}


def class_of(table: Mapping[str, object]) -> Any:
    """None if the table names no class. Building the scheme then says why."""
    try:
        return find(table, "")[0] if "kind" in table else None
    except RelposError:
        return None


def common_options(old: Any, new: Any) -> list[str]:
    """Those that mean the same to two classes: both inherit them from one, or the new stands in for the old."""
    if old is None or new is None:
        return []
    shared = [name for name in options.schema(new) if name in options.schema(old)]
    if new.stands_in_for == old.kind:
        return shared
    of_every_scheme = ("clamp_len", "shared")
    return [name for name in shared if name not in of_every_scheme and {*_owners(new, name)} & {*_owners(old, name)}]


def training_defaults(cls: Any, embedding_size: float) -> dict[str, object]:
    """Less any option to which a subclass has since given a default of its own."""
    source = next(each for each in cls.__mro__ if "training_defaults" in vars(each))
    defaults = cls.training_defaults(embedding_size)
    return {name: value for name, value in defaults.items() if issubclass(source, _owners(cls, name)[0])}


def _owners(cls: type, option: str) -> list[type]:
    """The classes that declare it, the nearest first."""
    return [each for each in cls.__mro__ if option in vars(each).get("__annotations__", ())]
