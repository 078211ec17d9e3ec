"""Keeps in the cache the arrays that take a pass over a corpus to make.

A file's name is a digest of its key and of the code that made it, so no release reads another's files.
"""

import contextlib
import functools
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from relpos_jax import locks, storage


def read(folder: str, key: object) -> list[np.ndarray] | None:
    """Returns None unless the arrays are there and whole. `key` is anything that JSON can hold."""
    return _load(storage.cache_folder(folder) / _file_name(key))


def read_or_make(folder: str, key: object, make: Callable[[], Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
    """Returns the stored arrays, or makes and stores them. Of several jobs, one makes them while the others wait."""
    if stored := read(folder, key):
        return stored
    path = storage.writable_cache_folder(folder) / _file_name(key)
    with locks.lock(f"{path}.lock"):
        if stored := _load(path):
            return stored
        np.savez(draft := path.with_suffix(".draft.npz"), *(arrays := make()))
        draft.replace(path)
    return arrays


def _load(path: Path) -> list[np.ndarray] | None:
    """A zip file has a checksum for each array, so any damage raises one of these errors."""
    with contextlib.suppress(OSError, zipfile.BadZipFile, ValueError, EOFError), np.load(path) as arrays:
        return list(arrays.values())
    return None


def _file_name(key: object) -> str:
    return storage.digest([key, digest_of_the_code()])[:20] + ".npz"


@functools.cache
def digest_of_the_code() -> str:
    """After an edit to the code that reads a source, the source is read again. Its runs stay if its tokens do."""
    return storage.digest_of_files([*Path(__file__).parent.glob("*.py"), *Path(__file__).parent.glob("shards/*.py")])
