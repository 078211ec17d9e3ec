"""Passkey retrieval (Mohtashami and Jaggi, 2023), in real text and with any tokenizer."""

import dataclasses

import numpy as np

from relpos_jax import storage
from relpos_jax.data.batch import Batch
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.tasks.problems import Problem
from relpos_jax.data.tasks.task import MOST_TOKENS, Task
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError

DEFAULT_SIZE = 64

_CUE = "\nThe passkey is "
_DIGITS = 5
# No tokenizer needs more for the two sentences than a token for each byte, and a space before each.
_LEAST_SIZE = 2 * (len(_CUE) + _DIGITS + 1) + len(".\n")


@dataclasses.dataclass(frozen=True)
class Passkey(Task):
    """`size` tokens in all: a passage with the key's sentence somewhere in it, and then that sentence again.

    At depth 0 the key comes before all of the passage, and at 100 after it. Each split of `haystack` serves its own.
    """

    haystack: Corpus

    depths = (0, 25, 50, 75, 100)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.haystack.tokenizer

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.haystack.warnings

    @property
    def is_built_in(self) -> bool:
        return True

    @property
    def fingerprint(self) -> str:
        return storage.digest([self.kind, self.size, self.haystack.fingerprint, "version 1"])

    def describe(self) -> str:
        return f"{self.name}, hidden in {self.haystack.describe()}"

    def longest(self, size: int, split: str = "validation", count: int = 1) -> int:
        if not _LEAST_SIZE <= size <= MOST_TOKENS:
            raise RelposError(f"{self.name} needs a length from {_LEAST_SIZE} to {MOST_TOKENS:,} tokens, not {size:,}.")
        return size

    def problem(self, rng: np.random.Generator, split: str, size: int, index: int) -> Problem:
        return self._hide(rng, split, size, self.depths[index % len(self.depths)] / 100)

    def training_problem(self, rng: np.random.Generator) -> Problem:
        return self._hide(rng, "train", int(rng.integers(_LEAST_SIZE, self.longest(self.size) + 1)), rng.random())

    def sample(self, rows: int, length: int) -> Batch:
        return Batch._make(x[:, :length] for x in self.held_out("validation", max(length, _LEAST_SIZE), range(rows)))

    def _hide(self, rng: np.random.Generator, split: str, size: int, depth: float) -> Problem:
        key = rng.integers(10 ** (_DIGITS - 1), 10**_DIGITS)
        needle, _ = self._encode(f"{_CUE}{key}.\n")
        question, ends = self._encode(f"{_CUE}{key}")

        text, room = self.haystack.splits[split], size - len(needle) - len(question)
        passage = text.tokens[(rng.integers(len(text)) + np.arange(room)) % len(text)]
        before, after = np.split(passage, [round(depth * room)])

        tokens = np.concatenate([before, needle, after, question])
        holds_a_digit = ends > len(_CUE)
        return Problem.of_tokens(tokens, np.pad(holds_a_digit, (size - len(question), 0)), self.tokenizer.prime)

    def _encode(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and the byte at which each ends."""
        ((ids, widths, change),) = self.tokenizer.encode([text.encode()])
        if change:
            raise RelposError(f"The tokenizer {self.tokenizer.name} loses {change.describe()} of a passkey's sentence.")
        return ids.astype(np.int64), np.cumsum(np.ones(len(ids), int) if widths is None else widths)
