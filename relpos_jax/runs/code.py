"""A digest of a user's scheme: its class, and every helper and constant of theirs that it can reach.

It is taken from the compiled code in memory, so it is of what runs, in a notebook too, whatever the
file says by now. Comments, docstrings and other schemes in the file do not count. Libraries count by
name alone. Another minor version of Python compiles differently, and so gives another digest.
"""

import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import io
import logging
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from relpos_jax import storage
from relpos_jax.model.config import ModelConfig
from relpos_jax.schemes.base import Scheme, is_built_in

BUILT_IN = "built in"

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_PLAIN = (types.NoneType, bool, int, float, complex, str, bytes, range, slice, enum.Enum, os.PathLike, np.dtype)

# Where Python, Flax and JAX keep the function that they wrap, and its arguments.
_WRAPPED = ("__wrapped__", "__func__", "func", "args", "keywords", "fget", "wrapped", "fun", "fwd", "bwd", "jvp")

_latest: dict[type, str] = {}


def of_model(model: ModelConfig) -> str:
    """Of all the users' schemes in it."""
    own = [digest(scheme) for scheme in model.schemes if not is_built_in(scheme)]
    return "+".join(dict.fromkeys(own)) or BUILT_IN


def digest(scheme: Scheme) -> str:
    """It stays the same until `look_again`, even if the scheme fills a cache of its own meanwhile."""
    cls: type = type(scheme)
    return BUILT_IN if is_built_in(scheme) else _digest_of_class(cls)


def look_again() -> None:
    _digest_of_class.cache_clear()


@functools.cache
def _digest_of_class(cls: type) -> str:
    found = storage.digest(_Reader(cls.__module__.partition(".")[0]).read(cls))[:12]
    if _latest.get(cls, found) != found:
        jax.clear_caches()  # A helper has changed under the same class, and JAX would go on with the old programs.
    _latest[cls] = found
    return found


def source(scheme: Scheme) -> str | None:
    """The text of the scheme's module as it is now, if it is in a file."""
    try:
        return inspect.getsource(sys.modules[type(scheme).__module__])
    except (OSError, TypeError, KeyError):
        return None


class _Reader:
    """Turns what code refers to into plain data. `package` is the user's own even if it is installed."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._seen: list[object] = []

    def read(self, value: object) -> object:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return _read_array(value)
        if isinstance(value, set | frozenset):
            return sorted(repr(self.read(each)) for each in value)
        if isinstance(value, tuple):
            return [self.read(each) for each in value]
        for number, earlier in enumerate(self._seen):
            if earlier is value:
                return f"as {number}"
        self._seen.append(value)
        return self._read_once(value)

    def _read_once(self, value: object) -> object:
        if isinstance(value, list):
            return self.read(tuple(value))
        if isinstance(value, Mapping) and value is not os.environ:
            return self.read(tuple(value.items()))
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, type):
            return self._read_class(value)
        if isinstance(value, types.FunctionType):
            return self._read_function(value)
        if isinstance(value, types.MethodType):
            return self.read((value.__func__, value.__self__))
        if isinstance(value, types.SimpleNamespace) or self._is_users(type(value).__module__):
            return self.read((type(value), tuple(_state(value))))
        return [self.read(type(value)), self._read_a_librarys(value)]

    def _read_a_librarys(self, value: object) -> object:
        if callable(value) or hasattr(type(value), "__get__"):
            return [self.read(getattr(value, name, None)) for name in ("__name__", *_WRAPPED)]
        if hasattr(value, "__array__"):
            return self.read(np.asarray(value).tolist())
        is_steady = " at 0x" not in repr(value) and not isinstance(value, logging.Logger | io.IOBase | Mapping)
        return repr(value) if is_steady else None

    def _read_class(self, cls: type) -> object:
        if not self._is_users(cls.__module__):
            return cls.__qualname__
        # A scheme's options are in its config. The other names are ones that Python and Flax add.
        left_out = {"kind", "name", "parent", "scope", "_state", "_parent_ref", "_compact_name_scope_methods"}
        if issubclass(cls, Scheme):
            left_out |= {field.name for field in dataclasses.fields(cls)}
        own = [(name, value) for name, value in vars(cls).items() if name not in left_out and _is_written(name, value)]
        return self.read((cls.__bases__, tuple(sorted(own, key=lambda item: item[0]))))

    def _read_function(self, function: types.FunctionType) -> object:
        if self._is_users(function.__globals__.get("__name__", "")):
            inputs = (function.__defaults__, function.__kwdefaults__, tuple(_closed_over(function)))
            return [self._read_code(function.__code__, function.__globals__), self.read(inputs)]
        if hasattr(function, "__wrapped__"):
            return self.read(function.__wrapped__)
        # What a library made for the user, such as an initializer, holds the user's arguments.
        return [function.__qualname__, self.read(tuple(_closed_over(function)))]

    def _read_code(self, code: types.CodeType, scope: dict[str, object]) -> list[object]:
        steps: list[object] = []
        for step in dis.get_instructions(code):
            if isinstance(step.argval, types.CodeType):
                steps.append(self._read_code(step.argval, scope))
                continue
            steps.append([step.opname, self.read(step.argval)])
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                steps.append(self._read_use(scope.get(step.argval), code))
            elif step.opname == "IMPORT_NAME":
                steps.append(self._read_use(sys.modules.get(step.argval), code))
        return steps

    def _read_use(self, value: object, code: types.CodeType, depth: int = 4) -> object:
        """Of a module of the user's, only the attributes that `code` names."""
        if not (isinstance(value, types.ModuleType) and self._is_users(value.__name__) and depth):
            return self.read(value)
        return [self._read_use(vars(value)[name], code, depth - 1) for name in code.co_names if name in vars(value)]

    def _is_users(self, module_name: str) -> bool:
        package = str(module_name).partition(".")[0]
        if package in (self._package, "__main__"):
            return True
        if package == "relpos_jax" or package in sys.stdlib_module_names:
            return False
        module = sys.modules.get(module_name)
        place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
        return place is not None and not place.startswith(_LIBRARY_FOLDERS)


def _read_array(value: np.ndarray | np.generic | jax.Array) -> object:
    if isinstance(value, jax.core.Tracer):
        return "traced"
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return [str(value.dtype), list(value.shape), hashlib.sha256(np.asarray(value).tobytes()).hexdigest()]


def _is_written(name: str, value: object) -> bool:
    """Whether a class's attribute is in its source, and not made by Python or `dataclasses`."""
    if not name.startswith("__"):
        return not name.startswith("_abc_")
    function = inspect.unwrap(value) if isinstance(value, types.FunctionType) else None
    return function is not None and function.__code__.co_name == name and function.__code__.co_filename != "<string>"


def _state(instance: object) -> Iterator[tuple[str, object]]:
    if dataclasses.is_dataclass(instance):
        return ((field.name, getattr(instance, field.name)) for field in dataclasses.fields(instance))
    return iter(getattr(instance, "__dict__", {}).items())


def _closed_over(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            yield None
