"""Builds the C++ files in this folder, for this processor and this jaxlib, and hands the result to XLA."""

import contextlib
import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import jax
import jaxlib
import numpy as np
from jaxtyping import Array, PyTree

from relpos_jax import storage
from relpos_jax.errors import RelposError

_HERE = Path(__file__).parent
_FLAGS = "-std=c++17 -O2 -ftree-vectorize -ffp-contract=fast -fno-fast-math -fPIC -w"
# How to ask for this processor's instructions. Older Clang on Arm refuses the first.
_NATIVE = ("-march=native", "-mcpu=native")
_BUILDING = threading.Lock()


def call(function: str, result_types: PyTree, *arrays: Array, **attributes: object) -> PyTree[Array]:
    """Calls a function of calls.cc, and tells it how many devices share the cores."""
    devices = np.int64(max(jax.sharding.get_abstract_mesh().size, 1))
    bound = jax.ffi.ffi_call(target(function), result_types, vmap_method="sequential")
    return bound(*arrays, **attributes, devices=devices)


def target(function: str = "attend") -> str:
    """Returns the name by which XLA calls a function of calls.cc. They are built on first use."""
    name = name_of_build()
    with _BUILDING:
        _register(_compiler())
    return f"{name}_{function}"


def name_of_build() -> str:
    """Returns what each `target` starts with, and builds nothing."""
    return _recipe(_compiler())[1]


def start_in_the_background() -> None:
    """Builds into the cache. It loads nothing, and leaves any failure for `target` to report."""

    def build(compiler: str, folder: Path) -> None:
        with _BUILDING, contextlib.suppress(OSError, RuntimeError, RelposError):
            _built(compiler, folder)

    threading.Thread(target=build, args=(_compiler(), storage.cache_folder("kernels"))).start()


def _compiler() -> str:
    return os.environ.get("CXX") or "c++"


@contextlib.contextmanager
def _naming_the_compiler() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        needs = "The backend 'cpu' needs a C++17 compiler, GCC or Clang, as `c++` or in $CXX."
        raise RelposError(f"{needs} Building it failed: {str(error).rstrip('.')}.") from None


@functools.cache
@_naming_the_compiler()
def _recipe(compiler: str) -> tuple[list[str], str]:
    """Returns the command, and a name for its result. The macros in that tell compilers and processors apart."""
    command = shlex.split(f"{compiler} {_FLAGS}")
    sources = storage.digest_of_files(path for path in _HERE.iterdir() if path.suffix in (".h", ".cc"))

    def recipe(*native: str) -> tuple[list[str], str]:
        macros = sorted(_run([*command, *native, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
        name = storage.digest([command, native, macros, sources, jaxlib.__version__])[:16]
        return [*command, *native], f"relpos_{name}"

    for flag in _NATIVE:
        with contextlib.suppress(RuntimeError):
            return recipe(flag)
    return recipe()


@functools.cache
@_naming_the_compiler()
def _register(compiler: str) -> None:
    try:
        library = ctypes.CDLL(os.fspath(_built(compiler, storage.cache_folder("kernels"))))
    except OSError:  # The cache cannot be written, or its file system does not allow programs.
        with tempfile.TemporaryDirectory() as folder:
            library = ctypes.CDLL(os.fspath(_built(compiler, Path(folder))))
    for function in ("attend", "multiply", "einsum"):
        handler = jax.ffi.pycapsule(library[f"relpos_{function}"])
        jax.ffi.register_ffi_target(f"{_recipe(compiler)[1]}_{function}", handler, platform="cpu")


def _built(compiler: str, folder: Path) -> Path:
    """Finds or builds the library. Its name ends in its checksum, as a damaged one might load and give wrong numbers.

    Processes that start together each build it, and put it in place whole.
    """
    command, name = _recipe(compiler)

    def place_for(library: Path) -> Path:
        return folder / f"{name}-{storage.digest_of_files([library])}.so"

    if intact := next((path for path in folder.glob(f"{name}-*.so") if path == place_for(path)), None):
        return intact
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        built = Path(drafts, "library.so")
        _run([*command, "-shared", f"-I{jax.ffi.include_dir()}", f"{_HERE / 'calls.cc'}", "-o", f"{built}"])
        return built.replace(place_for(built))


def _run(command: list[str]) -> str:
    # It gets a session of its own, so that a Ctrl-C that is meant to save a run does not look like a broken compiler.
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL, start_new_session=True
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} exited with status {done.returncode}. {done.stderr[:500].strip()}")
    return done.stdout
