"""Lists the files of a folder or a glob, each once, however many links lead to it."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Listed(NamedTuple):
    """A file, and every name that it has within the source. The first is one that passes no link, if it has any."""

    path: Path
    names: list[str]


def list_files(source: Path) -> list[Listed]:
    """Lists files by their names, which count from the folder, or from the last one before a glob's first wildcard.

    So a file keeps its name whatever is added beside it. Hidden files and folders are passed over.
    """
    source = source.absolute()
    if source.is_file():
        return [Listed(source, [source.name])]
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
    listed = []
    for real, known_as in names.items():
        ordered = sorted(known_as, key=lambda name: (real_root / name != real, name))
        listed.append(Listed(root / ordered[0], [name.as_posix() for name in ordered]))
    return sorted(listed)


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
