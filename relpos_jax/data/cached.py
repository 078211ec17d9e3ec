"""Keeps in the cache the arrays that take a pass over a corpus to make."""

import contextlib
import functools
import io
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from relpos_jax import storage


def read(key: object) -> list[np.ndarray] | None:
    """Returns None unless they are there and whole. A zip file has a checksum for each array."""
    path = storage.cache_folder("overlaps") / _file_name(key)
    with contextlib.suppress(OSError, zipfile.BadZipFile, ValueError, EOFError), np.load(path) as arrays:
        return list(arrays.values())
    return None


def read_or_make(key: object, make: Callable[[], Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
    """`key` is anything that JSON can hold. After an edit to the code that makes them, they are made again."""
    if (stored := read(key)) is not None:
        return stored
    np.savez(content := io.BytesIO(), *(arrays := make()))
    storage.write(storage.resolve(storage.writable_cache_folder("overlaps") / _file_name(key)), content.getvalue())
    return arrays


def _file_name(key: object) -> str:
    return storage.digest([key, _digest_of_the_code()])[:20] + ".npz"


@functools.cache
def _digest_of_the_code() -> str:
    names = ("passages.py", "overlap.py", "trained_on.py", "held_out.py")
    return storage.digest_of_files(Path(__file__).with_name(name) for name in names)
