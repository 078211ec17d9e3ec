"""Lists the files of a folder or a glob, on a disk or in a bucket. Each is listed once, whatever links lead to it."""

import glob
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from relpos_jax.data.shards.files import file_system


class File(NamedTuple):
    """Describes one file of a source.

    Attributes:
        location: Its absolute path, or its address in a bucket.
        name: Its name within the source. That passes no link, if it has such a name.
        split: Its split, if the source comes ready split.
        aliases: The other names that links give it.
        pattern: The number of the entry under `data.splits` that names it.
        is_named_in_full: Whether the user named this very file, and not its folder or a glob.
    """

    location: str
    name: str
    split: str | None = None
    aliases: tuple[str, ...] = ()
    pattern: int = 0
    is_named_in_full: bool = False

    @property
    def path(self) -> Path:
        return Path(self.location)

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases


def list_bucket(source: str) -> list[File]:
    system = file_system(source)
    system.invalidate_cache()
    paths = system.glob(source) if glob.has_magic(source) else system.find(source)
    folder = posixpath.commonpath([posixpath.dirname(path) for path in paths] or [""])
    addresses = {f"{source.partition('://')[0]}://{path.lstrip('/')}": path for path in sorted(paths)}
    return [File(x, posixpath.relpath(path, folder), is_named_in_full=x == source) for x, path in addresses.items()]


def list_files(source: Path) -> list[File]:
    """Lists files by their names, which count from the folder, or from the last one before a glob's first wildcard.

    So a file keeps its name whatever is added beside it. Hidden files and folders are passed over.
    """
    source = source.absolute()
    if source.is_file():
        return [File(str(source), source.name, is_named_in_full=True)]
    root = source
    pattern: tuple[str, ...] = ("**", "*")
    if not source.is_dir():
        root = next(each for each in source.parents if each.is_dir() or not glob.has_magic(str(each)))
        pattern = source.relative_to(root).parts
    real_root = root.resolve()

    names: dict[Path, set[Path]] = {}
    for path in _matches(root, pattern):
        if path.is_file():
            names.setdefault(path.resolve(), set()).add(path.relative_to(root))
    ordered = (sorted(known_as, key=lambda name: (real_root / name != real, name)) for real, known_as in names.items())
    return [
        File(str(root / first), first.as_posix(), aliases=tuple(name.as_posix() for name in others))
        for first, *others in sorted(ordered)
    ]


def _matches(folder: Path, pattern: tuple[str, ...]) -> Iterator[Path]:
    """Matches as `glob` does, whose own `**` would go round a loop of links."""
    if not pattern:
        yield folder
    elif pattern[0] == "**":
        for below in _folders(folder, above=frozenset()):
            yield from _matches(below, pattern[1:] or ("*",))
    else:
        for name in glob.glob(pattern[0], root_dir=folder):
            yield from _matches(folder / name, pattern[1:])


def _folders(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above or not folder.is_dir():
        return
    yield folder
    for name in os.listdir(folder):
        if not name.startswith(".") and os.path.isdir(folder / name):
            yield from _folders(folder / name, above | {real})
