"""Finds the parts of a text that were trained on. Lengths count plain bytes, as passages.py defines them.

Three rules decide what is left out:

1. Every long passage that was trained on is cut out, as is a shorter document that was trained on whole.
2. Where that took more than boilerplate from a document, scraps go too: a rest that is shorter than a long passage,
   or all the rest if that is under 15% of the document.
3. A document, or a rest of one, goes if it is a near copy: over half of it can be copied from the training text in
   short passages, where each jump to another place costs the length of one. So stock phrases do not add up to a copy.

Boilerplate is a short passage that recurs in both texts, as a licence or a prompt's template does. Rules 2 and 3 do not
count it, so what stands beside it is still scored.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relpos_jax.data import old_records
from relpos_jax.data.passages import LONG, SHORT, Block, Cells, HashSet, Text, in_blocks
from relpos_jax.data.trained_on import TrainedOn

# A passage is looked up at the start of each cell. Cells are single bytes while there are few. They grow to the usual
# size to save time, and past that only to bound the memory.
_FEW_CELLS, _USUAL_SIZE, _MOST_CELLS = 1 << 18, 8, 1 << 22

_TIMES_IN_BOILERPLATE, _LEAST_SHARE_LEFT = 3, 0.15

# Documents are laid this far apart, so that nothing that is found in one reaches the next.
_APART = 1 << 32


class Overlap(NamedTuple):
    """Holds what is left of a text once its trained parts are cut out.

    Attributes:
        starts: The first token of each range that was not trained on. Each lies within one document.
        ends: The token after each such range.
        is_mostly_trained: Whether over half of each document is left out, not counting boilerplate.
    """

    starts: np.ndarray
    ends: np.ndarray
    is_mostly_trained: np.ndarray


def find_overlaps(scored: Sequence[Text], trained: Sequence[Text], gone: Sequence[TrainedOn]) -> list[Overlap]:
    """Returns what is left of each scored text. Each trained text is read once, however many are scored.

    Args:
        gone: The records of training texts that are no longer at hand.
    """
    total = sum(text.rough_size for text in scored)
    size = math.ceil(max(min(total / _FEW_CELLS, _USUAL_SIZE), total / _MOST_CELLS))
    cells = [
        Cells._make(map(np.concatenate, zip(*in_blocks(text, lambda block: block.cells(size)), strict=True)))
        for text in scored
    ]
    sightings = _Sightings(cells)
    for text in trained:
        sightings.add(text)
    samples = HashSet(np.concatenate([np.zeros(0, np.uint64), *(each.passages for each in gone if each.stride)]))
    stride = max((each.stride for each in gone), default=0)

    overlaps = []
    for text, own in zip(scored, cells, strict=True):
        marks = _Marks(own)
        # A match may begin just after the last passage that was looked up, and end just before the next.
        marks.cut_around(sightings.long.look_up(sightings.has_long, own.long), slack=size - 1)
        if stride:
            marks.cut_around(_cells_in_sample(text, size, samples), slack=stride + size - 2)
        for each in gone:
            if each.ceiling:
                marks.is_cut |= old_records.has_documents(each, text.split)[own.documents]
        overlaps.append(marks.settle(sightings, text.split.ends))
    return overlaps


class _Sightings:
    """Notes which scored passages the training text has and, for a short one, how often and where first and last."""

    def __init__(self, cells: Sequence[Cells]) -> None:
        self.short = HashSet(np.concatenate([each.short for each in cells]))
        self.long = HashSet(np.concatenate([each.long for each in cells]))
        self.has_long = np.zeros(len(self.long), bool)
        self.counts, self.last = np.zeros((2, len(self.short)), np.int64)
        self.first = np.full(len(self.short), np.iinfo(np.int64).max)
        self._bytes_read = 0

    def add(self, text: Text) -> None:
        for size, places, short, long in in_blocks(text, self._find):
            self.has_long[long] = True
            np.add.at(self.counts, short, 1)
            np.minimum.at(self.first, short, self._bytes_read + places)
            np.maximum.at(self.last, short, self._bytes_read + places)
            self._bytes_read += size

    def _find(self, block: Block) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
        places, short = self.short.find(block.every_hash(SHORT))
        # A long passage can match only where its start, a short one, does.
        _, long = self.long.find(np.append(block.hashes(places, LONG), block.short_documents()))
        return block.size, places, short, long


def _cells_in_sample(text: Text, size: int, sample: HashSet) -> np.ndarray:
    """Returns, for each cell, whether one of the sampled passages starts in it."""

    def find(block: Block) -> np.ndarray:
        cells, (places, _) = block.cells(size), sample.find(block.every_hash(LONG))
        is_found = sample.look_up(np.ones(len(sample), bool), cells.long)
        numbers = np.searchsorted(np.cumsum(cells.sizes), places, side="right")
        is_found[numbers[cells.long[numbers] > 0]] = True
        return is_found

    return np.concatenate(list(in_blocks(text, find)))


class _Marks:
    """Marks the cells of one text that are left out."""

    def __init__(self, cells: Cells) -> None:
        self._cells, self._sizes = cells, np.maximum(cells.sizes, 1)
        self._places = np.cumsum(self._sizes) - self._sizes + (cells.documents + 1) * _APART
        self.is_cut = np.zeros(len(cells.sizes), bool)

    def cut_around(self, is_found: np.ndarray, slack: int) -> None:
        """Cuts the long passage at each found cell, and `slack` bytes on either side."""
        following = np.minimum.accumulate(np.where(is_found, self._places, np.iinfo(np.int64).max)[::-1])[::-1]
        self.is_cut |= (self._covered(is_found, LONG + slack) > 0) | (following - slack < self._places + self._sizes)

    def settle(self, sightings: _Sightings, ends: np.ndarray) -> Overlap:
        """Applies rules 2 and 3 to the rests, which are the runs of uncut cells. `ends` are those of the documents."""
        cells, sum_by_document = self._cells, functools.partial(np.bincount, self._cells.documents)
        indices, numbers = sightings.short.find(cells.short)
        is_common = np.minimum(sightings.counts[numbers], np.bincount(numbers)[numbers]) >= _TIMES_IN_BOILERPLATE
        own_bytes = self._sizes - self._covered(self._at(indices[is_common]), SHORT)

        opens = np.append(True, (np.diff(cells.documents) > 0) | np.diff(self.is_cut))
        runs, (firsts,) = np.cumsum(opens) - 1, np.nonzero(opens)
        documents = cells.documents[firsts]
        own, lost = sum_by_document(own_bytes), sum_by_document(own_bytes * self.is_cut)
        has_little_left = own - lost < _LEAST_SHARE_LEFT * own
        is_a_scrap = (lost >= SHORT)[documents] & (has_little_left[documents] | (np.bincount(runs, self._sizes) < LONG))

        indices, numbers = indices[~is_common], numbers[~is_common]
        indices, numbers = (each[sightings.counts[numbers] > 0] for each in (indices, numbers))
        shifts = np.stack([sightings.first[numbers], sightings.last[numbers]]) - self._places[indices]
        jumps = (np.abs(np.diff(shifts)) > SHORT).all(axis=0) & (np.diff(runs[indices]) == 0)
        copied = np.bincount(runs, np.minimum(self._covered(self._at(indices), SHORT), own_bytes))
        copied -= SHORT * np.bincount(runs[indices[1:][jumps]], minlength=len(firsts))
        is_a_near_copy = (copied >= SHORT) & (2 * copied > np.bincount(runs, own_bytes))

        is_kept = ~(self.is_cut[firsts] | is_a_scrap | is_a_near_copy)
        starts = cells.tokens[firsts]
        stops = np.append(starts[1:], ends[-1])
        kept, kept_own = (sum_by_document(each * is_kept[runs]) for each in (self._sizes, own_bytes))
        is_kept &= starts < stops
        return Overlap(starts[is_kept], stops[is_kept], (kept == 0) | (2 * kept_own < own))

    def _at(self, indices: np.ndarray) -> np.ndarray:
        return np.bincount(indices, minlength=len(self._sizes)) > 0

    def _covered(self, is_found: np.ndarray, length: int) -> np.ndarray:
        """Counts each cell's bytes that lie within `length` of the start of a found cell at or before it."""
        reach = np.maximum.accumulate(np.where(is_found, self._places + length, 0))
        return (reach - self._places).clip(0, self._sizes)
