"""Builds the C++ files in this folder, for this processor and this jaxlib, and hands the result to XLA."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
import threading
from pathlib import Path

import jax
import jaxlib

from relpos_jax import locks, storage
from relpos_jax.errors import RelposError

_HERE = Path(__file__).parent
_FLAGS = "-std=c++17 -O2 -ftree-vectorize -ffp-contract=fast -fno-fast-math -fPIC -w"
# How to ask for this processor's instructions. Older Clang on Arm refuses the first.
_NATIVE = ("-march=native", "-mcpu=native")
_BUILDING = threading.Lock()
_FAILURES = (OSError, ValueError, RuntimeError)
_FUNCTIONS = ("attend", "multiply", "einsum")


def target(function: str = "attend") -> str:
    """Returns the name by which XLA calls a function of calls.cc. They are built on first use."""
    with _BUILDING:
        found = _register(_compiler())
    if isinstance(found, Exception):
        raise _no_kernel(found)
    return f"{found}_{function}"


def name_of_build() -> str:
    """Returns what each `target` starts with, and builds nothing."""
    try:
        return _recipe(_compiler())[1]
    except _FAILURES as error:
        raise _no_kernel(error) from None


def _no_kernel(error: Exception) -> RelposError:
    needs = "The backend 'cpu' needs a C++17 compiler, GCC or Clang, as `c++` or in $CXX."
    return RelposError(f"{needs} Building it failed: {str(error).rstrip('.')}.")


def start_in_the_background() -> None:
    """Builds into the cache. It loads nothing, and leaves any failure for `target` to report."""

    def build(compiler: str, folder: Path) -> None:
        with contextlib.suppress(*_FAILURES):
            command, name = _recipe(compiler)
            _built(command, folder, name)

    threading.Thread(target=build, args=(_compiler(), storage.cache_folder("kernels"))).start()


def _compiler() -> str:
    return os.environ.get("CXX") or "c++"


@functools.cache
def _recipe(compiler: str) -> tuple[list[str], str]:
    command = _for_this_processor(shlex.split(f"{compiler} {_FLAGS}"))
    return command, f"relpos_{_fingerprint(command)}"


@functools.cache
def _register(compiler: str) -> str | Exception:
    """A failure is remembered too, so that it is waited for once."""
    try:
        command, name = _recipe(compiler)
        try:
            library = ctypes.CDLL(os.fspath(_built(command, storage.cache_folder("kernels"), name)))
        except OSError:  # The cache cannot be written, or its file system does not allow programs.
            with tempfile.TemporaryDirectory() as folder:
                library = ctypes.CDLL(os.fspath(_built(command, Path(folder), name)))
    except _FAILURES as error:
        return error
    for function in _FUNCTIONS:
        handler = jax.ffi.pycapsule(library[f"relpos_{function}"])
        jax.ffi.register_ffi_target(f"{name}_{function}", handler, platform="cpu")
    return name


def _for_this_processor(command: list[str]) -> list[str]:
    for flag in _NATIVE:
        with contextlib.suppress(RuntimeError):
            _macros([*command, flag])
            return [*command, flag]
    return command


def _macros(command: list[str]) -> list[str]:
    return sorted(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())


def _fingerprint(command: list[str]) -> str:
    """The compiler's macros name its version and the processor's instructions, so machines can share a cache."""
    sources = [path.read_text("utf-8") for path in sorted(_HERE.iterdir()) if path.suffix in (".h", ".cc")]
    return _digest(repr((command, _macros(command), sources, jaxlib.__version__)).encode())


def _built(command: list[str], folder: Path, name: str) -> Path:
    """A library's name ends in its checksum. A damaged one might load, and give wrong numbers."""
    if found := _intact(folder, name):
        return found
    folder.mkdir(parents=True, exist_ok=True)
    with locks.lock(folder / ".lock"), tempfile.TemporaryDirectory(dir=folder) as drafts:
        if found := _intact(folder, name):  # Another process built it meanwhile.
            return found
        built = Path(drafts, "library.so")
        _run([*command, "-shared", f"-I{jax.ffi.include_dir()}", f"{_HERE / 'calls.cc'}", "-o", f"{built}"])
        return built.replace(folder / f"{name}-{_digest(built.read_bytes())}.so")


def _intact(folder: Path, name: str) -> Path | None:
    return next((path for path in folder.glob(f"{name}-*.so") if path.stem.endswith(_digest(path.read_bytes()))), None)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _run(command: list[str]) -> str:
    # In a session of its own, so that a Ctrl-C that is meant to save a run does not look like a broken compiler.
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL, start_new_session=True
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} exited with status {done.returncode}. {done.stderr[:500].strip()}")
    return done.stdout
