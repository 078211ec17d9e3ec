"""Finds the files that `data.source` names, and any split that they come with."""

import glob
import sysconfig
from pathlib import Path
from typing import NamedTuple

from relpos_jax.data.config import SPLITS, DataConfig, SplitFiles
from relpos_jax.data.downloads import DOWNLOADS, fetch
from relpos_jax.data.listing import Listed, list_files
from relpos_jax.data.naming import read_names
from relpos_jax.errors import RelposError, unknown

NAMED = ("stdlib", *DOWNLOADS)


class File(NamedTuple):
    """A file, its name within the source, and its split if the source comes ready split."""

    path: Path
    name: str
    split: str | None = None


class Source(NamedTuple):
    """`split_by` says what gave the files their splits, if they have any."""

    files: list[File]
    split_by: str | None = None
    warnings: tuple[str, ...] = ()


def find_source(config: DataConfig, whole: bool = False) -> Source:
    """With `whole`, every file is in the one split "all"."""
    if isinstance(config.splits, SplitFiles):
        source = _named_outright(config.source, config.splits)
    else:
        source = _found(config.source, by_name=not whole and config.splits is None)
    if whole:
        return Source([file._replace(split="all") for file in source.files], "not at all", source.warnings)
    return source


def _found(source: str, by_name: bool) -> Source:
    if source == "stdlib":
        return Source([File(path, path.name) for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))])
    if source in DOWNLOADS:
        return Source([File(fetch(source), source)])
    listed = _list("data.source", source)
    warnings = []
    if linked := [file for file in listed if len(file.names) > 1]:
        example = " is also ".join(linked[0].names[:2])
        warnings.append(f"In {source}, {len(linked):,} files have several names ({example}). Each is read once.")

    splits: dict[str, str] = {}
    if by_name:
        splits, warning = read_names(source, listed)
        warnings += [warning] if warning else []
    files = [File(file.path, file.names[0], splits.get(file.names[0])) for file in listed]
    if splits:
        return Source([file for file in files if file.split], "by the files' names", tuple(warnings))
    return Source(files, None, tuple(warnings))


def _named_outright(source: str, splits: SplitFiles) -> Source:
    folder = Path(source).expanduser().absolute()
    if source in NAMED or not folder.is_dir():
        raise RelposError(f"With data.splits, data.source must be the folder that holds the files, not {source}.")
    files: dict[tuple[str, Path], File] = {}
    for split in SPLITS:
        for pattern in splits.patterns(split):
            for path, _ in _list(f"data.splits.{split}", str(folder / Path(pattern).expanduser())):
                name = path.relative_to(folder).as_posix() if path.is_relative_to(folder) else str(path)
                if split != "train" and ("train", path.resolve()) in files:
                    raise RelposError(f"data.splits: {name} is in both train and {split}.")
                files[split, path.resolve()] = File(path, name, split)
    return Source(list(files.values()), "as data.splits says")


def _list(setting: str, source: str) -> list[Listed]:
    if "://" in source:
        raise RelposError(f"{setting} must be on this machine. Copy {source} here, or mount it.")
    path = Path(source).expanduser()
    if not path.exists() and not glob.has_magic(source):
        hint = f" {unknown('corpus', source, NAMED)}" if setting == "data.source" else ""
        raise RelposError(f"{setting}: there is no file or folder {source}.{hint}")
    listed = list_files(path)
    if not listed:
        raise RelposError(f"{setting}: {source} holds no files.")
    return listed
