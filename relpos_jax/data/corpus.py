"""A prepared corpus, and the lanes in which training reads it."""

import dataclasses
import hashlib
from pathlib import Path

import numpy as np

from relpos_jax.data.batch import Batch
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError


@dataclasses.dataclass(frozen=True)
class Split:
    """Documents end to end.

    Attributes:
        ends: Where each document ends.
        prime: The input from which a document's first token is predicted.
        widths: The bytes that each token stands for, unless tokens are bytes.
        names: Of the first few documents.
    """

    tokens: np.ndarray
    ends: np.ndarray
    prime: int
    widths: np.ndarray | None = None
    names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    def head(self, count: int | None) -> "Split":
        """The first `count` tokens."""
        if count is None or count >= len(self):
            return self
        ends = np.append(self.ends[: np.searchsorted(self.ends, count)], count)
        widths = None if self.widths is None else self.widths[:count]
        return Split(self.tokens[:count], ends, self.prime, widths, self.names[: len(ends)])

    def document_lengths(self) -> np.ndarray:
        return np.diff(self.ends, prepend=0)

    def longest_document(self) -> int:
        return int(self.document_lengths().max())

    def count_copies_in(self, other: "Split") -> int:
        """How many of its documents `other` has too."""
        return int(np.isin(self._digests_at_lengths_of(other), other._digests_at_lengths_of(self)).sum())

    def _digests_at_lengths_of(self, other: "Split") -> np.ndarray:
        lengths = self.document_lengths()
        wanted = np.isin(lengths, other.document_lengths())
        documents = (self.tokens[end - n : end] for end, n in zip(self.ends[wanted], lengths[wanted], strict=True))
        return np.fromiter((int.from_bytes(hashlib.sha256(x.data).digest()[:8]) for x in documents), np.uint64)

    def count_bytes(self) -> int:
        return len(self) if self.widths is None else int(self.widths.sum(dtype=np.int64))

    def read(self, positions: np.ndarray) -> Batch:
        """The tokens at `positions` as targets. Past the end the split starts again, as new documents."""
        lap, at = np.divmod(positions, len(self))
        document = np.searchsorted(self.ends, at, side="right")
        opens = at == np.where(document > 0, self.ends[document - 1], 0)
        inputs = np.where(opens, self.prime, self.tokens[at - 1])
        ids = (document + lap * len(self.ends)) % 2**31
        inputs, targets, ids = (x.astype(np.int32) for x in (inputs, self.tokens[at], ids))
        return Batch(inputs, targets, ids, np.ones(at.shape, bool))


@dataclasses.dataclass(frozen=True)
class Corpus:
    """
    Attributes:
        how: How the source was split.
        files: Where each file really is, and its split if it is all in one by its name.
        by_first_rules: Whether it was prepared as the first release would have.
    """

    name: str
    fingerprint: str
    tokenizer: Tokenizer
    splits: dict[str, Split]
    how: str = ""
    warnings: tuple[str, ...] = ()
    files: dict[Path, str | None] = dataclasses.field(default_factory=dict)
    by_first_rules: bool = False

    def check_batches(self, batch_size: int, length: int) -> None:
        if (size := len(self.splits["train"])) < batch_size * length:
            raise RelposError(
                f"data.source: {self.name} is too short: it has {size:,} training tokens, and one step reads "
                f"{batch_size * length:,}. Lower train.batch_size or train.segment_length."
            )

    def training_batch(self, seed: int, step: int, lanes: np.ndarray, batch_size: int, length: int) -> Batch:
        """Each lane reads on from where it stopped. The lanes are evenly spaced, from a place set by `seed`.

        A batch depends on nothing but these arguments, so the step is all that a checkpoint must hold.
        """
        train = self.splits["train"]
        origin = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]) % len(train)
        starts = origin + lanes.astype(np.int64) * (len(train) // batch_size) + step * length
        return train.read(starts[:, None] + np.arange(length))

    def sample(self, rows: int, length: int) -> Batch:
        """Held-out text, to look at a trained model with."""
        split = self.splits.get("validation") or self.splits["all"]
        return split.read(np.arange(rows)[:, None] * (len(split) // rows) + np.arange(length))

    def describe(self) -> str:
        sizes = (f"{name} {len(split):,} tokens in {len(split.ends):,}" for name, split in self.splits.items())
        return f"{self.name}: {', '.join(sizes)} documents, split {self.how}"
