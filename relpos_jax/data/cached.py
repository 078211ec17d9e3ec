"""Keeps in the cache what takes long to make: a download, a prepared corpus, or the arrays from a pass over one."""

import contextlib
import functools
import logging
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from relpos_jax import locks, storage
from relpos_jax.errors import DamagedError

log = logging.getLogger(__name__)

T = TypeVar("T")


def read_or_make(folder: str, name: str, read: Callable[[Path], T], make: Callable[[Path], None]) -> T:
    """Reads an entry, which is first made if it is missing or damaged. Of several jobs, one makes it while others wait.

    `read` may run while another job writes the entry, so it must raise `DamagedError` for one that is not whole.
    """
    with contextlib.suppress(DamagedError, OSError):
        return read(storage.cache_folder(folder) / name)
    path = storage.writable_cache_folder(folder) / name
    with locks.lock(f"{path}.lock"):
        try:
            return read(path)
        except FileNotFoundError:
            pass
        except DamagedError as damage:
            log.warning("%s It is made again.", damage)
        make(path)
        return read(path)


def arrays(folder: str, key: object, make: Callable[[], Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Returns the arrays that `make` gives. `key` is anything that JSON can hold."""
    return read_or_make(folder, _file_name(key), _load, lambda path: np.savez(path, *make()))


def arrays_if_stored(folder: str, key: object) -> list[np.ndarray] | None:
    with contextlib.suppress(DamagedError, OSError):
        return _load(storage.cache_folder(folder) / _file_name(key))
    return None


def _file_name(key: object) -> str:
    return storage.digest([key, digest_of_the_code()])[:20] + ".npz"


def _load(path: Path) -> list[np.ndarray]:
    with path.open("rb") as file:
        try:
            return list(np.load(file).values())
        except (zipfile.BadZipFile, ValueError, EOFError, OSError) as error:  # A zip has a checksum for each array.
            raise DamagedError(f"{path} is damaged: {error}.") from None


@functools.cache
def digest_of_the_code() -> str:
    """After an edit to the code that reads a source, the source is read again. Its runs stay if its tokens do."""
    return storage.digest_of_files([*Path(__file__).parent.glob("*.py"), *Path(__file__).parent.glob("shards/*.py")])
