"""Orders token files that are numbered in a series, and checks that all are there."""

import posixpath
import re

from relpos_jax.data.listing import File
from relpos_jax.data.shards.files import SUFFIXES, sizes_in
from relpos_jax.errors import RelposError


def in_order(shards: list[File]) -> list[File]:
    """Sorts the files by their names, in which a number counts by its value. So part 2 comes before part 10."""

    def key(shard: File) -> tuple[int, list[list[object]]]:
        parts = (re.split("([0-9]+)", part) for part in shard.name.split("/"))
        return shard.pattern, [[int(x) if i % 2 else x for i, x in enumerate(each)] for each in parts]

    return sorted(shards, key=key)


def check_no_gaps(shards: list[File]) -> None:
    """Refuses files that are numbered in a series, if their folder lacks one of it. A glob may leave some out."""
    by_folder: dict[str, list[str]] = {}
    for shard in shards:
        if not shard.is_named_in_full:
            by_folder.setdefault(posixpath.dirname(shard.location), []).append(posixpath.basename(shard.location))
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
