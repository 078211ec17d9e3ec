"""Builds the C++ files in this folder, for this processor and this jaxlib, and hands the result to XLA."""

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

from relpos_jax import storage
from relpos_jax.errors import RelposError

_HERE = Path(__file__).parent
_FLAGS = "-std=c++17 -O2 -ftree-vectorize -march=native -ffp-contract=fast -fno-fast-math -fPIC -w"
_BUILDING = threading.Lock()


def target() -> str:
    """The name by which XLA calls the kernel. It is built on first use."""
    with _BUILDING:
        found = _register(os.environ.get("CXX") or "c++")
    if isinstance(found, Exception):
        raise RelposError(
            f"The backend 'cpu' needs a C++17 compiler, GCC or Clang, as `c++` or in $CXX. Building it failed: {found}"
        )
    return found


@functools.cache
def _register(compiler: str) -> str | Exception:
    """A failure is remembered too, so that it is waited for once."""
    try:
        command = shlex.split(f"{compiler} {_FLAGS}")
        name = f"relpos_{_fingerprint(command)}"
        try:
            library = _load(command, storage.cache_folder("kernels"), name)
        except OSError:  # The cache cannot be written, or its file system does not allow programs.
            with tempfile.TemporaryDirectory() as folder:
                library = _load(command, Path(folder), name)
    except (OSError, ValueError, RuntimeError) as error:
        return error
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library.relpos_attend), platform="cpu")
    return name


def _fingerprint(command: list[str]) -> str:
    """The compiler's macros name its version and the processor's instructions, so machines can share a cache."""
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    sources = [path.read_text("utf-8") for path in sorted(_HERE.iterdir()) if path.suffix in (".h", ".cc")]
    return _digest(repr((command, macros, sources, jaxlib.__version__)).encode())


def _load(command: list[str], folder: Path, name: str) -> ctypes.CDLL:
    """A library's name ends in its checksum. A damaged one might load, and give wrong numbers."""
    for path in folder.glob(f"{name}-*.so"):
        if path.stem.endswith(_digest(path.read_bytes())):
            return ctypes.CDLL(os.fspath(path))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        built = Path(drafts, "library.so")
        _run([*command, "-shared", f"-I{jax.ffi.include_dir()}", f"{_HERE / 'calls.cc'}", "-o", f"{built}"])
        return ctypes.CDLL(os.fspath(built.replace(folder / f"{name}-{_digest(built.read_bytes())}.so")))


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
