"""Finds the files that `data.source` names, and any split that they come with."""

import collections
import glob
import os
import posixpath
import re
import sysconfig
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from relpos_jax import storage
from relpos_jax.data.config import SPLITS, DataConfig, SplitFiles
from relpos_jax.data.downloads import DOWNLOADS, fetch
from relpos_jax.data.listing import File, list_bucket, list_files
from relpos_jax.data.naming import read_names, without_notes
from relpos_jax.data.shards.files import SUFFIXES
from relpos_jax.data.shards.manifest import MANIFEST
from relpos_jax.errors import RelposError, unknown

NAMED = ("stdlib", *DOWNLOADS)
BY_NAMES = "by the files' names"

# These lie beside a token file, under its name: Megatron's index, and Dolma's list of documents.
_COMPANIONS = (".idx", ".csv.gz")


class Listing(NamedTuple):
    """Lists the files that are read, which hold either text or tokens.

    Attributes:
        split_by: Says what gave the files their splits, if they have any.
        notes: Say what is not read.
    """

    files: list[File]
    split_by: str | None = None
    notes: tuple[str, ...] = ()
    has_tokens: bool = False
    splits: tuple[str, ...] = SPLITS


def find_source(config: DataConfig, whole: bool = False, only: Collection[str] | None = None) -> Listing:
    """Finds a source's files, or `only` those of some names. With `whole`, they make the one split "all"."""
    outright = config.splits if isinstance(config.splits, SplitFiles) else None
    if config.source in NAMED and not outright:
        stdlib = Path(sysconfig.get_path("stdlib")).glob("*.py")
        paths = [fetch(config.source)] if config.source in DOWNLOADS else sorted(stdlib)
        found = Listing([File(str(path), path.name) for path in paths])
    else:
        listed = _named_outright(config, outright) if outright else list_source(config)
        listed = [file for file in listed if only is None or file.name in only]
        found = (_of_tokens if any(_has_tokens(config, x.name) for x in listed) else _of_text)(config, listed, whole)
    if whole:
        files = [file._replace(split="all") for file in found.files]
        return found._replace(files=files, split_by="not at all", splits=("all",))
    by_names = BY_NAMES if any(file.split for file in found.files) else None
    return found._replace(split_by="as data.splits says" if outright else by_names)


def _has_tokens(config: DataConfig, name: str) -> bool:
    return config.encoding != "raw" and name.lower().endswith(SUFFIXES)


def _of_text(config: DataConfig, every: list[File], whole: bool) -> Listing:
    if isinstance(config.splits, SplitFiles):
        if not config.splits.patterns("test"):
            raise RelposError("data.splits.test is required.")
        return Listing(every)
    files, notes = without_notes(every), []
    if len(files) < len(every):
        notes.append(f"{len(every) - len(files):,} files such as a README or a licence are left out")
    if linked := [file for file in files if file.aliases]:
        example = " is also ".join(linked[0].names[:2])
        notes.append(f"{len(linked):,} files have several names ({example}), and each is read once")
    named = [] if config.splits or whole else read_names(config.source, files)
    return Listing(named or files, notes=tuple(notes))


def _of_tokens(config: DataConfig, every: list[File], whole: bool) -> Listing:
    """Other files may lie beside token files that are named for splits, as nanoGPT's text and script do."""
    files = [file._replace(aliases=()) for file in every if _has_tokens(config, file.name)]
    own = {posixpath.splitext(x.location)[0] + suffix for x in files for suffix in _COMPANIONS}
    others = [x for x in without_notes(every) if not (_has_tokens(config, x.name) or x.location in own)]
    strays = [x.name for x in others if x.path.name not in (MANIFEST, "tokenizer.json")]
    named = [] if config.splits or (whole and not strays) else read_names(config.source, files, needs_a_test=False)
    if strays and not named:
        raise RelposError(
            f"data.source: {config.source} has both token files, such as {files[0].name}, and others, such as "
            f"{min(strays)}. Name one kind with a glob."
        )
    return Listing(named or files, has_tokens=True)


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


def _named_outright(config: DataConfig, splits: SplitFiles) -> list[File]:
    source, is_local = config.source, storage.is_local(config.source)
    folder = str(Path(source).expanduser().absolute()) if is_local else source
    if source in NAMED or (is_local and not os.path.isdir(folder)):
        raise RelposError(f"With data.splits, data.source must be the folder that holds the files, not {source}.")
    files: dict[tuple[str, str], File] = {}
    patterns = [(split, *each) for split in SPLITS for each in enumerate(splits.patterns(split))]
    for split, number, pattern in patterns:
        for file in list_source(config, f"data.splits.{split}", posixpath.join(folder, os.path.expanduser(pattern))):
            # Stored runs know their files by these names. Only a text may serve for both validation and test.
            name, real, rivals = file.location.removeprefix(f"{folder}/"), os.path.realpath(file.location), ["train"]
            if _has_tokens(config, name):
                name, real, rivals = posixpath.join(posixpath.dirname(pattern), file.name), file.location, [*SPLITS]
            if other := next((each for each in rivals if each != split and (each, real) in files), None):
                raise RelposError(f"data.splits: {name} is in both {other} and {split}.")
            files.setdefault((split, real), file._replace(name=name, split=split, pattern=number))
    return list(files.values())


def list_source(config: DataConfig, setting: str = "data.source", place: str | None = None) -> list[File]:
    """Lists the files at the `place` that a setting names. That is the whole source by default."""
    place = place or config.source
    if not storage.is_local(place):
        # What is plainly text is refused with no request made.
        may_have_tokens = _has_tokens(config, place) or not (posixpath.splitext(place)[1] or config.encoding == "raw")
        listed = list_bucket(place) if may_have_tokens else []
        if not any(_has_tokens(config, file.name) for file in listed):
            raise RelposError(
                f"{setting}: {place} holds no token files, and text must be on this machine. Copy it here, or mount it."
            )
        return listed
    path = Path(place).expanduser()
    if not path.exists() and not glob.has_magic(place):
        hint = f" {unknown('corpus', place, NAMED)}" if setting == "data.source" else ""
        raise RelposError(f"{setting}: there is no file or folder {place}.{hint}")
    if not (listed := list_files(path)):
        raise RelposError(f"{setting}: {place} holds no files.")
    return listed
