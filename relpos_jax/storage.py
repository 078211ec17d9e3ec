"""Reads and writes files, whether local or in a bucket, and finds the cache folder."""

import contextlib
import fnmatch
import functools
import glob
import hashlib
import itertools
import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from etils import epath
from etils.epath.gpath import PosixGPath

from relpos_jax.errors import DamagedError, RelposError


def is_local(path: epath.PathLike) -> bool:
    return "://" not in os.fspath(path)


@epath.register_path_cls
class _LiteralPath(PosixGPath):
    """Brackets in this path are not wildcards in a glob below it. Orbax finds a checkpoint's parts by a glob."""

    def glob(self, pattern: str) -> Iterator[Self]:
        return (self / name for name in glob.glob(pattern, root_dir=self))


def resolve(path: epath.PathLike) -> epath.Path:
    """Returns an absolute path, which Orbax needs."""
    if is_local(path):
        return _LiteralPath(os.path.abspath(os.path.expanduser(path)))
    forget_listings(in_a_bucket := epath.Path(path))
    return in_a_bucket


def forget_listings(path: epath.Path) -> None:
    """gcsfs remembers what a folder held, and so would miss what another job, or another host, has written since."""
    backend = getattr(path, "_backend", None)
    if backend is not None and hasattr(backend, "fs"):
        backend.fs(path).invalidate_cache()


def cache_folder(name: str) -> Path:
    """Returns the folder for one kind of thing that can be made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "relpos_jax"
    return Path(os.environ.get("RELPOS_CACHE") or default).expanduser().absolute() / name


def writable_cache_folder(name: str) -> Path:
    """Returns `cache_folder` or, if that is read-only, one that lasts as long as this process."""
    folder = cache_folder(name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = Path(_stand_in_cache().name, name)
        folder.mkdir(exist_ok=True)
    return folder


@functools.cache
def _stand_in_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="relpos_jax-", ignore_cleanup_errors=True)


def write(path: epath.Path, content: str | bytes) -> None:
    """Replaces a file whole or not at all. An object in a bucket does that by itself."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    if not is_local(path):
        path.write_bytes(data)
        return
    draft = Path(path.parent, f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def move_aside(folder: epath.Path, into: epath.Path, last: str = "") -> epath.Path:
    """Moves a folder to the first free `into`/NAME-N.

    A bucket moves one file at a time, and those at the top that match the pattern `last` go after all others.
    """
    places = (into / f"{folder.name}-{n}" for n in itertools.count(1))
    place = next(place for place in places if not place.exists())
    if is_local(folder):
        into.mkdir(exist_ok=True)
        folder.rename(place)
        return place
    write(place / "moved_from.txt", f"{folder}\n")  # In a flat bucket, a folder exists only if it holds a file.
    for part in sorted(folder.iterdir(), key=lambda part: fnmatch.fnmatch(part.name, last)):
        if not part.name.startswith("."):  # The mover's own lease stays.
            part.rename(place / part.name)
    return place


def check_access(folder: epath.Path) -> None:
    """Raises OSError unless every file below `folder` can be opened."""
    with as_os_errors(), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for path in folder.iterdir():
            if path.stat().is_directory:
                check_access(path)
            else:
                with path.open("rb") as file:
                    file.read(1)


@contextlib.contextmanager
def as_os_errors() -> Iterator[None]:
    """Raises `OSError` in place of the types that a bucket's libraries raise, as for a 401 or a 503."""
    try:
        yield
    except Exception as error:
        if type(error).__module__.partition(".")[0] not in ("gcsfs", "aiohttp", "google", "botocore"):
            raise
        raise OSError(f"The bucket could not be reached: {error}") from error


def read_json(path: epath.Path | Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DamagedError(f"{path} is damaged: {error}") from None


def digest(value: object) -> str:
    """Returns the SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def digest_of_files(paths: Iterable[Path]) -> str:
    """Hashes the contents of the files, whatever their names and order."""
    return digest(sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in paths))[:16]


def check_version(stored: Mapping[str, object], newest: int, path: epath.PathLike) -> None:
    version = stored.get("format_version")
    if not isinstance(version, int):
        raise DamagedError(f"{path} has no format_version, so relpos_jax did not write it.")
    if version > newest:
        raise RelposError(f"{path} has format {version}, and this release reads up to {newest}. Upgrade relpos_jax.")
