"""Mixes several corpora, each with its share of the training tokens.

A row's memory must hold the text just before it, so the sources share out the rows. With shares of 5 to 3 in a batch
of 4, the first source has two rows and half of the third:

    row 0   aaaaaaaa
    row 1   aaaaaaaa
    row 2   aaaabbbb      and the same again, every 8 steps
    row 3   bbbbbbbb
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from relpos_jax import storage
from relpos_jax.data.batch import Batch
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError

STEPS_IN_A_CYCLE = 8


class Ingredient(NamedTuple):
    """Holds one corpus of a mixture. `source` is as `data.mixture` names it, and the shares add up to 1."""

    source: str
    share: float
    corpus: Corpus


@dataclasses.dataclass(frozen=True)
class Mixture:
    parts: tuple[Ingredient, ...]

    @property
    def rules(self) -> int:
        return self.parts[0].corpus.rules

    def map(self, change: Callable[[Corpus], Corpus]) -> Self:
        return type(self)(tuple(part._replace(corpus=change(part.corpus)) for part in self.parts))

    def in_shuffled_windows(self) -> Self:
        return self.map(lambda corpus: corpus.in_shuffled_windows())

    @functools.cached_property
    def _ordered(self) -> list[Ingredient]:
        """The parts are ordered by what they hold, so that moving a source changes no batch."""
        return sorted(self.parts, key=lambda part: (part.corpus.fingerprint, part.share))

    @property
    def name(self) -> str:
        return " + ".join(part.corpus.name for part in self.parts)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.parts[0].corpus.tokenizer

    @property
    def fingerprint(self) -> str:
        return storage.digest([part.corpus.fingerprint for part in self._ordered])

    @property
    def training_fingerprint(self) -> str:
        return storage.digest([(part.corpus.training_fingerprint, part.share) for part in self._ordered])

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(warning for part in self.parts for warning in part.corpus.warnings)

    @property
    def files(self) -> dict[str, list[int]]:
        return {f"{i}/{name}": facts for i, part in enumerate(self.parts) for name, facts in part.corpus.files.items()}

    def most_keys(self, steps: int, batch_size: int, length: int, segment_length: int, memory_length: int) -> int:
        """Returns the most keys in a query's view. A document is cut off wherever its row changes source."""
        cycle, most = length * STEPS_IN_A_CYCLE, 0
        for part, (low, high) in zip(self._ordered, self._spans(batch_size, length), strict=True):
            longest = part.corpus.longest_in_training
            for row in range(low // cycle * cycle, high, cycle):
                start, end = max(low - row, 0), min(high - row, cycle)
                end = steps * length if end - start == cycle else min(end, steps * length)  # A whole row goes on.
                # The last segment may be cut short, and then the one before it sees most.
                last = (end - 1) // segment_length * segment_length
                for first in (last - segment_length, last):
                    in_view = min(end, first + segment_length) - max(start, first - memory_length)
                    most = max(most, min(in_view, longest))
        return most

    def describe(self) -> str:
        return ". ".join(f"{100 * part.share:.3g}% from {part.corpus.describe()}" for part in self.parts)

    def check_batches(self, batch_size: int, length: int) -> None:
        for part, (low, high) in zip(self._ordered, self._spans(batch_size, length), strict=True):
            if low == high:
                raise RelposError(
                    f"data.mixture: the share of {part.source} is under a token in {STEPS_IN_A_CYCLE} steps."
                )
            part.corpus.check_batches(max(round(part.share * batch_size), 1), length)

    def _spans(self, batch_size: int, length: int) -> list[tuple[int, int]]:
        """Returns the range of each source's tokens in a cycle, counted through one row after another."""
        shares = np.cumsum([0, *(part.share for part in self._ordered)])
        edges = np.round(shares / shares[-1] * batch_size * length * STEPS_IN_A_CYCLE).astype(np.int64).tolist()
        return list(itertools.pairwise(edges))

    def training_batch(self, seed: int, step: int, rows: np.ndarray, batch_size: int, length: int) -> Batch:
        """Each row has a stretch of each of its sources, in proportion to how fast it reads, and goes on through it.

        In shuffled windows, each source's part of a row is a window of its own in every step.
        """
        cycle = length * STEPS_IN_A_CYCLE
        cycles, turn = divmod(step, STEPS_IN_A_CYCLE)
        places = rows.astype(np.int64)[:, None] * cycle + turn * length + np.arange(length)
        batch = Batch.empty(places.shape)
        for i, (part, (low, high)) in enumerate(zip(self._ordered, self._spans(batch_size, length), strict=True)):
            is_own = (low <= places) & (places < high)
            unbroken = length if part.corpus.shuffles_windows else cycle
            opens = places[is_own] // unbroken * unbroken
            start, end = np.maximum(opens, low), np.minimum(opens + unbroken, high)
            at = places[is_own] - start
            if part.corpus.shuffles_windows:
                own = part.corpus.read_windows(seed, cycles, high - low, start - low, end - start, at)
            else:
                scale = part.corpus.epoch_tokens / (high - low)
                first, last = (((each - low) * scale).astype(np.int64) for each in (start, end))
                own = part.corpus.read_on(seed, first, np.maximum(last - first, 1), cycles * (end - start) + at)
            ids = (own.document_ids.astype(np.int64) * len(self.parts) + i) % 2**31
            batch.fill(is_own, own._replace(document_ids=ids))
        return batch


def short_names(sources: list[str]) -> dict[str, str]:
    """Names each source by the last part of its path, or by as many parts as tell it from the others."""
    parts = {source: source.rstrip("/").split("/") for source in sources}
    for count in range(1, max(map(len, parts.values()), default=0) + 1):
        names = {source: "/".join(own[-count - ("*" in own[-1]) :]) for source, own in parts.items()}
        if len(set(names.values())) == len(names):
            return names
    return {source: source for source in sources}
