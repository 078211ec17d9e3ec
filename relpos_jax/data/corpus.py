"""Holds a prepared corpus, and cuts it into the rows that training reads."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from relpos_jax import storage
from relpos_jax.data.batch import Batch
from relpos_jax.data.config import RULES
from relpos_jax.data.passages import Text
from relpos_jax.data.permutation import keyed_number, permuted
from relpos_jax.data.sources import NAMED
from relpos_jax.data.split import Order, Split
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.data.trained_on import TrainedOn
from relpos_jax.errors import RelposError


class HeldOut(NamedTuple):
    """Holds a split as it is scored.

    Attributes:
        share_trained_on: The share of the whole split's tokens that were trained on, or None if that is not known.
        note: Says what is left out, if anything is. A corpus that we know by name keeps its published split.
    """

    split: Split
    share_trained_on: float | None = None
    note: str | None = None


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Holds the splits of one source, and says how training reads them.

    Attributes:
        fingerprint: A digest of the tokens of every split.
        how: How the source was split.
        files: Each file's size and time of change, by its name in the source.
        rules: The version of the rules by which the source was read.
        fault: What was wrong with that reading, if an earlier release's rules made it.
        shuffles: Whether each epoch has the documents in a new order.
        shuffles_windows: Whether each epoch has its windows in a new order instead, so that no row reads on.
        without_trained: Given a split's name, returns it without the text that the scored weights were trained on.
    """

    name: str
    fingerprint: str
    tokenizer: Tokenizer
    splits: dict[str, Split]
    how: str = ""
    warnings: tuple[str, ...] = ()
    files: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    rules: int = RULES
    fault: str | None = None
    shuffles: bool = False
    shuffles_windows: bool = False
    random_windows: bool = False
    without_trained: Callable[[str], HeldOut] | None = None

    @property
    def training_fingerprint(self) -> str:
        """Identifies the batches that a seed gives."""
        order = (
            "random windows" if self.random_windows else "shuffled windows" if self.shuffles_windows else self.shuffles
        )
        eos = self.tokenizer.ends.end
        return storage.digest([self.fingerprint, order, eos]) if order or eos is not None else self.fingerprint

    def in_shuffled_windows(self) -> Self:
        """Returns the corpus as a model with no memory reads it. Earlier rules read on, whatever the model."""
        return self if self.rules < 4 or self.random_windows else dataclasses.replace(self, shuffles_windows=True)

    @property
    def longest_in_training(self) -> int:
        return self.splits["train"].longest_document()

    @property
    def is_named(self) -> bool:
        """Says whether this is the standard split of a corpus that we know by name."""
        return self.name in NAMED and not self.fault

    def text(self, split: str) -> Text:
        return Text(f"{self.fingerprint} {split}", self.splits[split], self.tokenizer)

    @functools.cached_property
    def trained_on(self) -> TrainedOn:
        return TrainedOn.of_text(self.text("train"), self.fingerprint, self.name if self.is_named else "")

    def checked(self, name: str) -> HeldOut:
        """Returns a split less the text that was trained on, and says how much that is."""
        if name not in self.splits:
            raise RelposError(f"{self.name} has no {name} split. Set eval.split to validation.")
        return self.without_trained(name) if self.without_trained else HeldOut(self.splits[name])

    def check_batches(self, batch_size: int, length: int) -> None:
        if (size := len(self.splits["train"])) < batch_size * length:
            raise RelposError(
                f"data.source: {self.name} is too short: it has {size:,} training tokens, and one step reads "
                f"{batch_size * length:,}. Lower train.batch_size or train.segment_length."
            )

    def training_batch(self, seed: int, step: int, rows: np.ndarray, batch_size: int, length: int) -> Batch:
        """Returns these rows of a step's batch. It depends on nothing else, so a checkpoint need only hold the step.

        Unless the corpus is read in windows, each row reads on from where it stopped. The rows are evenly spaced,
        from a place set by `seed`. An epoch ends when each row has reached the next one's start. If the corpus
        shuffles, all then go back to their own, in a new order of the documents.
        """
        if self.random_windows:
            return self._random_windows(seed, step, rows, batch_size, length)
        if self.shuffles_windows:
            before = rows.astype(np.int64)[:, None] * length
            return self.read_windows(seed, step, batch_size * length, before, length, np.arange(length))
        share, read = self.epoch_tokens // batch_size, step * length + np.arange(length)
        return self.read_on(seed, *np.broadcast_arrays(rows.astype(np.int64)[:, None] * share, share, read))

    def _random_windows(self, seed: int, step: int, rows: np.ndarray, batch_size: int, length: int) -> Batch:
        """Starts each row at any token alike. A window that passes the last document goes on into the first."""
        starts = np.random.PCG64([seed, step]).random_raw(batch_size)[rows] % np.uint64(self.epoch_tokens)
        return self.splits["train"].read(starts.astype(np.int64)[:, None] + np.arange(length), self._as_stored)

    @property
    def epoch_tokens(self) -> int:
        return int(self._as_stored.ends[-1])

    def read_on(self, seed: int, starts: np.ndarray, shares: np.ndarray, read: np.ndarray) -> Batch:
        """Reads tokens, given for each its row's start, that row's tokens in an epoch, and how many it has read."""
        train, total = self.splits["train"], self.epoch_tokens
        starts = starts + int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]) % total
        if not self.shuffles:
            return train.read(starts + read, self._as_stored)
        (epochs, along), batch = np.divmod(read, shares), Batch.empty(read.shape)
        for epoch in np.unique(epochs).tolist():
            now = epochs == epoch
            batch.fill(now, train.read((starts + along)[now] % total + epoch * total, self._shuffled(seed, epoch)))
        return batch

    def read_windows(
        self, seed: int, turn: int, tokens_in_a_turn: int, before: np.ndarray, sizes: np.ndarray | int, at: np.ndarray
    ) -> Batch:
        """Reads tokens of one turn, which is a step or a mixture's cycle, and has the same windows' sizes as any other.

        An epoch has the fewest turns that hold every token. It cuts the text, from a random place, into a stretch for
        each window of a turn. The turns then take the windows of each stretch in a shuffled order.

        Args:
            before: For each token, how many the turn reads before its window.
            sizes: For each token, the size of its window.
            at: For each token, its place in its window.
        """
        total = self.epoch_tokens
        turns = -(-total // tokens_in_a_turn)
        epoch, index = divmod(turn, turns)
        starts = keyed_number(seed, epoch) % total + before * turns + permuted(index, turns, seed, epoch) * sizes
        return self.splits["train"].read(starts + at, self._as_stored)

    @functools.cached_property
    def _as_stored(self) -> Order:
        """Training predicts an EOS after each document that does not end with one. That is never scored."""
        train, eos = self.splits["train"], self.tokenizer.ends.end
        if eos is None:
            return train.as_stored
        return Order(train.as_stored.documents, train.ends + np.cumsum(train.last_tokens() != eos), eos)

    @functools.cached_property
    def _shuffled(self) -> Callable[[int, int], Order]:
        lengths = np.diff(self._as_stored.ends, prepend=0)

        # A study trains several seeds at once, but the orders of a large corpus are large.
        @functools.lru_cache(maxsize=8 if len(lengths) < 2**20 else 2)
        def order(seed: int, epoch: int) -> Order:
            # NumPy promises the same raw bits in every version, but not the same permutations.
            documents = np.argsort(np.random.PCG64([seed, epoch]).random_raw(len(lengths)), kind="stable")
            return Order(documents, np.cumsum(lengths[documents]), self._as_stored.eos)

        return order

    def sample(self, rows: int, length: int) -> Batch:
        """Returns some held-out text, to look at a trained model with."""
        split = self.splits.get("validation") or self.splits["all"]
        return split.read(np.arange(rows)[:, None] * (len(split) // rows) + np.arange(length))

    def describe(self) -> str:
        sizes = (f"{name} {len(split):,} tokens in {len(split.ends):,}" for name, split in self.splits.items())
        return f"{self.name}: {', '.join(sizes)} documents, split {self.how}"
