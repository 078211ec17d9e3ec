"""Finds the files that `data.source` names, and any split that they come with."""

import collections
import glob
import re
import sysconfig
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from relpos_jax.data.config import SPLITS, DataConfig, SplitFiles
from relpos_jax.data.downloads import DOWNLOADS, fetch
from relpos_jax.data.listing import Listed, list_files
from relpos_jax.data.naming import read_names, without_notes
from relpos_jax.errors import RelposError, unknown

NAMED = ("stdlib", *DOWNLOADS)


class File(NamedTuple):
    """A file, its name within the source, and its split if the source comes ready split."""

    path: Path
    name: str
    split: str | None = None


class Source(NamedTuple):
    """`split_by` says what gave the files their splits, if they have any. `notes` say what is not read."""

    files: list[File]
    split_by: str | None = None
    notes: tuple[str, ...] = ()


def find_source(config: DataConfig, whole: bool = False, only: Collection[str] | None = None) -> Source:
    """With `whole`, every file is in the one split "all". With `only`, files of other names are passed over."""
    if isinstance(config.splits, SplitFiles):
        source = _named_outright(config.source, config.splits, only)
    else:
        source = _found(config.source, by_name=not whole and config.splits is None, only=only)
    if whole:
        return Source([file._replace(split="all") for file in source.files], "not at all", source.notes)
    return source


def check_all_parts(source: str, files: list[File]) -> None:
    """Refuses a folder that lacks some of the files whose names give their count, as train-00001-of-00004 does."""
    if not Path(source).expanduser().is_dir():
        return
    parts = filter(None, (re.match("(.*?)([0-9]+)[-_]of[-_]([0-9]+)", file.name) for file in files))
    counts = collections.Counter((each[1], int(each[3])) for each in parts if len(each[2]) == len(each[3]))
    for (prefix, total), count in counts.items():
        if count < total:
            raise RelposError(
                f"data.source: {source} has {count:,} of the {total:,} files {prefix}*. Copy the others, or take "
                f"only these with a glob, such as {Path(source, '**')}."
            )


def _found(source: str, by_name: bool, only: Collection[str] | None = None) -> Source:
    if source == "stdlib":
        return Source([File(path, path.name) for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))])
    if source in DOWNLOADS:
        return Source([File(fetch(source), source)])
    every = [file for file in list_source("data.source", source) if only is None or file.names[0] in only]
    listed, notes = without_notes(every), []
    if len(listed) < len(every):
        notes.append(f"{len(every) - len(listed):,} files such as a README or a licence are left out")
    if linked := [file for file in listed if len(file.names) > 1]:
        example = " is also ".join(linked[0].names[:2])
        notes.append(f"{len(linked):,} files have several names ({example}), and each is read once")

    splits = read_names(source, listed) if by_name else {}
    files = [File(file.path, file.names[0], splits.get(file.names[0])) for file in listed]
    return Source(files, "by the files' names" if splits else None, tuple(notes))


def _named_outright(source: str, splits: SplitFiles, only: Collection[str] | None) -> Source:
    folder = Path(source).expanduser().absolute()
    if source in NAMED or not folder.is_dir():
        raise RelposError(f"With data.splits, data.source must be the folder that holds the files, not {source}.")
    if not splits.patterns("test"):
        raise RelposError("data.splits.test is required.")
    files: dict[tuple[str, Path], File] = {}
    for split in SPLITS:
        for pattern in splits.patterns(split):
            for path, _ in list_source(f"data.splits.{split}", str(folder / Path(pattern).expanduser())):
                name = path.relative_to(folder).as_posix() if path.is_relative_to(folder) else str(path)
                if split != "train" and ("train", path.resolve()) in files:
                    raise RelposError(f"data.splits: {name} is in both train and {split}.")
                if only is None or name in only:
                    files[split, path.resolve()] = File(path, name, split)
    return Source(list(files.values()), "as data.splits says")


def list_source(setting: str, source: str) -> list[Listed]:
    if "://" in source:
        raise RelposError(f"{setting} must be on this machine, or be token files. Copy {source} here, or mount it.")
    path = Path(source).expanduser()
    if not path.exists() and not glob.has_magic(source):
        hint = f" {unknown('corpus', source, NAMED)}" if setting == "data.source" else ""
        raise RelposError(f"{setting}: there is no file or folder {source}.{hint}")
    listed = list_files(path)
    if not listed:
        raise RelposError(f"{setting}: {source} holds no files.")
    return listed
