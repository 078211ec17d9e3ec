"""A task may run Python of the user's own. That is loaded afresh after an edit, and no digest vouches for it."""

import contextlib
import functools
import importlib
import json
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path

from relpos_jax import storage

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())

# The source that each of the user's modules had when a task imported it, by the module's name.
_imported: dict[str, tuple[Path, bytes]] = {}


@contextlib.contextmanager
def noting_imports() -> Iterator[None]:
    """Remembers the user's modules that are first imported within it."""
    before = set(sys.modules)
    try:
        yield
    finally:
        packages = before - _imported.keys()
        for name in sys.modules.keys() - before:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            is_the_users = file.endswith(".py") and not file.startswith(_INSTALLED)
            if is_the_users and name.partition(".")[0] not in packages and Path(file).is_file():
                _imported[name] = Path(file), Path(file).read_bytes()


def forget_if_edited() -> None:
    """Unloads all those modules if one has changed, since the others may hold on to its functions."""
    if all(path.is_file() and path.read_bytes() == source for path, source in _imported.values()):
        return
    for name in _imported:
        # Python would take the bytecode for current after an edit of the same size within the same second.
        if bytecode := getattr(sys.modules.pop(name, None), "__cached__", None):
            with contextlib.suppress(OSError):
                Path(bytecode).unlink()
    _imported.clear()
    importlib.invalidate_caches()


class _NotTheHarnessError(Exception):
    """Ends a digest at the first code that is not the harness's."""


def digest(value: object) -> str | None:
    """Returns a digest of data and of the harness's objects, or None if they lead to any other code."""

    def describe(x: object) -> object:
        if isinstance(x, functools.partial):
            return [x.func, x.args, x.keywords]
        is_code = isinstance(x, type | types.FunctionType)
        if not getattr(x if is_code else type(x), "__module__", "").startswith("lm_eval."):
            raise _NotTheHarnessError
        return [x.__module__, x.__qualname__] if is_code else [type(x), vars(x)]  # type: ignore[attr-defined]

    try:
        return storage.digest(json.dumps(value, default=describe))
    except (_NotTheHarnessError, TypeError, ValueError):
        return None
