"""Hides a task's first prompt in real text, under any tokenizer."""

import dataclasses
import functools
from typing import Self

import numpy as np

from relpos_jax import storage
from relpos_jax.data.batch import Batch
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.tasks.problems import Problem, as_bytes, ended, join
from relpos_jax.data.tasks.registry import Draw
from relpos_jax.data.tasks.task import MOST_TOKENS, SAMPLE, Task
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError


@dataclasses.dataclass(frozen=True)
class InHaystack(Task):
    """A problem has `size` tokens in all: a passage with the needle somewhere in it, and then the questions.

    At depth 0 the needle comes before all of the passage, and at 100 after it. Each split of `haystack` serves its own.

    Attributes:
        may_end: Whether a newline ends the last answer. A model of text has never been taught that one should.
    """

    haystack: Corpus
    may_end: bool = True

    depths = (0, 25, 50, 75, 100)
    largest_size = MOST_TOKENS

    @property
    def tokenizer(self) -> Tokenizer:
        return self.haystack.tokenizer

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.haystack.warnings

    @functools.cached_property
    def for_a_model_of_text(self) -> Self:
        return dataclasses.replace(self, may_end=False)

    @functools.cached_property
    def fingerprint(self) -> str:
        return storage.digest([self.kind, self.size, self.haystack.fingerprint, self.version])

    def describe(self) -> str:
        return f"{self.name}, hidden in {self.haystack.describe()}"

    @functools.cached_property
    def least_size(self) -> int:
        """No tokenizer needs more than a token for each byte, and a space before the needle and the questions."""
        rng = np.random.default_rng(0)
        with self.blamed(self.size):
            texts = [join(as_bytes(self.recipe.draw(rng, self.size)))[0] for _ in range(SAMPLE)]
        return max(map(len, texts)) + 2

    def longest(self, size: int, count: int = 1) -> int:
        if not self.least_size <= size <= MOST_TOKENS:
            raise RelposError(
                f"{self.name} needs a length from {self.least_size} to {MOST_TOKENS:,} tokens, not {size:,}."
            )
        return size

    def problem(self, rng: np.random.Generator, split: str, size: int, index: int) -> Problem:
        depth = self.depths[index % len(self.depths)] / 100
        return self._hide(self.recipe.draw, rng, split, size, depth, self.may_end and self._scores_end)

    @property
    def longest_in_training(self) -> int:
        return self.size

    def training_problem(self, rng: np.random.Generator, ends: bool) -> Problem:
        size = int(rng.integers(self.least_size, self.longest(self.size) + 1))
        return self._hide(self.recipe.in_training or self.recipe.draw, rng, "train", size, rng.random(), ends)

    def sample(self, rows: int, length: int) -> Batch:
        return self._as_rows(self.examples(max(length, self.least_size), rows), length)

    def _hide(self, draw: Draw, rng: np.random.Generator, split: str, size: int, depth: float, ends: bool) -> Problem:
        with self.blamed(size):
            pairs = as_bytes(draw(rng, size))
            first, *others = ended(pairs) if ends else pairs
            if first.answer:
                raise RelposError('Its first pair is what is hidden, so that pair\'s answer must be "".')
            needle, _ = self._encode(first.prompt, np.zeros(len(first.prompt), bool))
            questions, scored = self._encode(*join(others))
            if (room := size - len(needle) - len(questions)) < 0:
                raise RelposError(f"Its own text takes {size - room:,} tokens.")

        text = self.haystack.splits[split]
        passage = text.tokens[(rng.integers(len(text)) + np.arange(room)) % len(text)]
        before, after = np.split(passage, [round(depth * room)])
        tokens = np.concatenate([before, needle, after, questions], dtype=np.int32)
        return Problem.of_tokens(tokens, np.pad(scored, (size - len(scored), 0)), self.tokenizer.start_token)

    def _encode(self, text: bytes, is_answer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the tokens, and which of them hold a byte of an answer."""
        ((ids, widths, change),) = self.tokenizer.encode([text])
        if change:
            raise RelposError(f"The tokenizer {self.tokenizer.name} loses {change.describe()} of its text.")
        ends = np.cumsum(np.ones(len(ids), int) if widths is None else widths)
        answer_bytes_before = np.concatenate([[0], np.cumsum(is_answer)])
        return ids.astype(np.int64), np.diff(answer_bytes_before[ends], prepend=0) > 0
