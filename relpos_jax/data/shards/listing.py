"""Finds the token files of a source, and their order."""

import glob
import posixpath
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from relpos_jax import storage
from relpos_jax.data.config import SPLITS, DataConfig, SplitFiles
from relpos_jax.data.listing import Listed, list_files
from relpos_jax.data.naming import read_names, without_notes
from relpos_jax.data.shards.files import SUFFIXES, file_system, sizes_in
from relpos_jax.data.shards.manifest import MANIFEST
from relpos_jax.data.sources import NAMED
from relpos_jax.errors import RelposError

# These lie beside a token file, under its name: Megatron's index, and Dolma's list of documents.
_COMPANIONS = (".idx", ".csv.gz")


class Shard(NamedTuple):
    """A file that is listed as part of a source of token files.

    Attributes:
        name: Its path from the source's folder.
        is_named_in_full: Whether the user named this very file, and not its folder or a glob.
        pattern: The number of the entry under `data.splits` that names it.
    """

    path: str
    name: str
    is_named_in_full: bool
    split: str | None = None
    pattern: int = 0


def find_shards(config: DataConfig, whole: bool = False, only: Collection[str] | None = None) -> list[Shard]:
    """Returns the token files, or none if the source is text. The arguments are those of `find_source`."""
    if config.source in NAMED or config.task or config.encoding == "raw":
        return []
    if isinstance(config.splits, SplitFiles):
        every = _named_outright(config.source, config.splits)
    else:
        every = _list(config.source)
    every = [each for each in every if only is None or each.name in only]
    shards = [each for each in every if each.name.lower().endswith(SUFFIXES)]
    if not shards:
        return []

    # nanoGPT keeps train.bin and val.bin beside the text and the script that made them.
    others = {file.names[0] for file in without_notes(_as_listed(every))} - {each.name for each in shards}
    others -= {posixpath.splitext(each.name)[0] + suffix for each in shards for suffix in _COMPANIONS}
    others -= {MANIFEST, "tokenizer.json"}
    reads_names = config.splits is None and (others or not whole)
    splits = read_names(config.source, _as_listed(shards), needs_a_test=False) if reads_names else {}
    if others and not splits:
        raise RelposError(
            f"data.source: {config.source} has both token files, such as {shards[0].name}, and others, such as "
            f"{min(others)}. Name one kind with a glob."
        )
    return [each._replace(split="all" if whole else splits.get(each.name, each.split)) for each in shards]


def _as_listed(shards: list[Shard]) -> list[Listed]:
    return [Listed(Path(each.name), [each.name]) for each in shards]


def _list(source: str) -> list[Shard]:
    is_one_file = source.lower().endswith(SUFFIXES) and not glob.has_magic(source)
    if storage.is_local(source):
        return [Shard(str(file.path), file.names[0], is_one_file) for file in list_files(Path(source).expanduser())]
    if not source.lower().endswith(SUFFIXES) and posixpath.splitext(source)[1]:
        return []  # Text, which is refused with no request made.
    system = file_system(source)
    system.invalidate_cache()
    paths = system.glob(source) if glob.has_magic(source) else system.find(source)
    folder = posixpath.commonpath([posixpath.dirname(path) for path in paths] or [""])
    protocol = source.partition("://")[0]
    return [Shard(f"{protocol}://{x.lstrip('/')}", posixpath.relpath(x, folder), is_one_file) for x in sorted(paths)]


def _named_outright(source: str, splits: SplitFiles) -> list[Shard]:
    shards: dict[str, Shard] = {}
    for split in SPLITS:
        for number, pattern in enumerate(splits.patterns(split)):
            listed = _list(posixpath.join(source, pattern))
            if not listed and pattern.lower().endswith(SUFFIXES):
                raise RelposError(f"data.splits.{split}: {source} has no {pattern}.")
            for path, name, is_one_file, *_ in listed:
                own = Shard(path, posixpath.join(posixpath.dirname(pattern), name), is_one_file, split, number)
                if shards.setdefault(path, own).split != split and path.lower().endswith(SUFFIXES):
                    raise RelposError(f"data.splits: {path} is in both {shards[path].split} and {split}.")
    return list(shards.values())


def in_order(shards: list[Shard]) -> list[Shard]:
    """Sorts the files by their names, in which a number counts by its value. So part 2 comes before part 10."""

    def key(shard: Shard) -> tuple[int, list[list[object]]]:
        parts = (re.split("([0-9]+)", part) for part in shard.name.split("/"))
        return shard.pattern, [[int(x) if i % 2 else x for i, x in enumerate(each)] for each in parts]

    return sorted(shards, key=key)


def check_no_gaps(shards: list[Shard]) -> None:
    """Refuses files that are numbered in a series, if their folder lacks one of it. A glob may leave some out."""
    by_folder: dict[str, list[str]] = {}
    for shard in shards:
        if not shard.is_named_in_full:
            by_folder.setdefault(posixpath.dirname(shard.path), []).append(posixpath.basename(shard.path))
    for folder, names in by_folder.items():
        there = _series([name for name in sizes_in(folder) if name.lower().endswith(SUFFIXES)])
        for (prefix, total), numbers in _series(names).items():
            first, last, known = min(numbers), max(numbers), there.get((prefix, total), numbers)
            counts = first < 2 or any(each + 1 in known for each in known)  # Other numbers may be years, or sizes.
            if total:
                first = min(*known, 1)
                last = first + total - 1
            missing = next((each for each in range(first, last + 1) if each not in known), None)
            if missing is not None and (counts or total):
                raise RelposError(
                    f"The token files {folder}/{prefix}* are numbered from {first} to {last}, but number {missing} "
                    "is missing. Copy it again. To go on without it, list each file by name under data.splits."
                )


def _series(names: list[str]) -> dict[tuple[str, int], set[int]]:
    """Returns the numbers that follow each start of a name, and their total as in part-1-of-8, or else 0."""
    series: dict[tuple[str, int], set[int]] = {}
    for name in names:
        for found in re.finditer(r"(?<![^\W_])[a-zA-Z]*?([0-9]+)(?:[-_]of[-_]([0-9]+))?(?![^\W_])", name):
            series.setdefault((name[: found.start(1)], int(found[2] or 0)), set()).add(int(found[1]))
    return series
