"""Lays rows of tokens out in batches of a few shapes.

A row is some tokens that the model reads as a document of their own, of which some targets count. A lane is one line
of a batch. Rows are put on a tape, which is then cut into lanes. What lies between them is padding: another document.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from relpos_jax.arrays import ceil_div
from relpos_jax.data.batch import Batch
from relpos_jax.data.tasks.problems import Problem

# Short rows get a program of their own if that saves this many tokens of padding, and this share of all tokens.
_LEAST_SAVING, _LEAST_SHARE_SAVED = 8192, 1 / 8


class Rows(NamedTuple):
    """What to score. Tokens are read only as they are needed, so the rows may be those of a whole corpus.

    Attributes:
        lengths: A row of length 0 is left out.
        read: Takes the numbers of some rows and a place in each, and returns the tokens there.
        padding: The token that lies between rows.
    """

    lengths: np.ndarray
    read: Callable[[np.ndarray, np.ndarray], Batch]
    padding: int

    @classmethod
    def of(cls, problems: Sequence[Problem], padding: int) -> Self:
        lengths = np.array([each.length for each in problems])
        starts = np.cumsum(lengths) - lengths
        inputs, targets, scored = map(np.concatenate, zip(*problems, strict=True))

        def read(rows: np.ndarray, places: np.ndarray) -> Batch:
            at = starts[rows] + places
            return Batch(inputs[at], targets[at], rows, scored[at])

        return cls(lengths, read, padding)

    def only(self, is_kept: np.ndarray) -> Self:
        return self._replace(lengths=self.lengths * is_kept)


class Call(NamedTuple):
    """A batch whose document ids are the numbers of its rows, or -1 at padding.

    Attributes:
        places: Each token's place in its row.
        goes_on: Whether its lanes continue those of the call before.
    """

    batch: Batch
    places: np.ndarray
    goes_on: bool = False


class Tape(NamedTuple):
    """The rows with these `numbers` lie in that order, at these `starts`."""

    rows: Rows
    numbers: np.ndarray
    starts: np.ndarray
    size: int

    @classmethod
    def in_turn(cls, rows: Rows, unit: int, leads: np.ndarray | int = 0) -> Self:
        """Starts each row at the next multiple of `unit`, and after so much more padding as `leads` gives it."""
        (numbers,) = np.nonzero(rows.lengths)
        leads = np.broadcast_to(leads, rows.lengths.shape)[numbers]
        sizes = -(-(leads + rows.lengths[numbers]) // unit) * unit
        return cls(rows, numbers, np.cumsum(sizes) - sizes + leads, int(sizes.sum()))

    @classmethod
    def packed(cls, rows: Rows, width: int) -> Self:
        """Fills one lane of `width` after another, always with the longest row that still fits."""
        full = np.flatnonzero(rows.lengths == width)
        by_length: dict[int, list[int]] = {}
        for number in np.flatnonzero(rows.lengths % width).tolist():
            by_length.setdefault(int(rows.lengths[number]), []).append(number)
        left, end, placed = sorted(by_length), len(full) * width, []
        while left:
            if not (fitting := bisect.bisect_right(left, width - end % width)):
                end += -end % width
                continue
            length = left[fitting - 1]
            placed.append((by_length[length].pop(), end))
            end += length
            if not by_length[length]:
                del left[fitting - 1]
        numbers, starts = np.array(placed, np.int64).reshape(-1, 2).T
        return cls(rows, np.append(full, numbers), np.append(np.arange(len(full)) * width, starts), end + -end % width)

    def in_lanes(self, lanes: int, width: int) -> Iterator[Call]:
        at = np.arange(lanes * width).reshape(lanes, width)
        return (Call(*self._read(first + at)) for first in range(0, self.size, at.size))

    def in_streams(self, lanes: int, width: int, share: int, warm_up: int, opening: int) -> Iterator[Call]:
        """Gives each lane a share of the tape, to be read over many calls. With a warm-up of 2 and a share of 3:

            lane 0   0 1 2 3 4
            lane 1         . . 5 6 7
            lane 2               . . 8 9 10

        The dots are as many tokens as can influence a lane's first scored one. So each lane reaches that token in
        exactly the state that a single stream would have. Sinks reach any distance, so the first `opening` tokens of
        the warm-up are those at the start of the row.
        """
        lane = np.arange(lanes)[:, None]
        origin = lane * share
        start_of_the_row = np.minimum(self.starts[self._last_begun(origin + opening)], origin)
        for first in range(0, warm_up + share, width):
            step = first + np.arange(width)
            batch, places = self._read(np.where(step < opening, start_of_the_row, origin) + step)
            is_own = ((lane == 0) | (step >= warm_up)) & (step < warm_up + share)
            yield Call(batch._replace(scored=batch.scored & is_own), places, goes_on=first > 0)

    def _last_begun(self, at: np.ndarray) -> np.ndarray:
        return np.maximum(np.searchsorted(self.starts, at, side="right") - 1, 0)

    def _read(self, at: np.ndarray) -> tuple[Batch, np.ndarray]:
        begun = self._last_begun(at)
        numbers, places = self.numbers[begun], at - self.starts[begun]
        is_real, batch = (places >= 0) & (places < self.rows.lengths[numbers]), Batch.empty(at.shape)
        batch.inputs[:] = self.rows.padding
        batch.fill(is_real, self.rows.read(numbers[is_real], places[is_real]))
        return batch._replace(document_ids=np.where(is_real, numbers, -1).astype(np.int32)), places


def is_worth_a_program(saved: int, total: int) -> bool:
    return saved >= max(_LEAST_SAVING, _LEAST_SHARE_SAVED * total)


def widths(lengths: np.ndarray) -> np.ndarray:
    """Gives each row the greatest length, halved as often as the row allows and the saving is worth another program."""
    found = np.where(lengths > 0, half := int(lengths.max()), 0)
    while half > 1:
        fits = (lengths > 0) & (lengths <= (half := ceil_div(half, 2)))
        is_needed = (lengths[fits] > ceil_div(half, 2)).any()
        if is_needed and is_worth_a_program((found[fits] - half).sum(), lengths.sum()):
            found[fits] = half
    return found
