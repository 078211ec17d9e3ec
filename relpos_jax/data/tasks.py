"""Synthetic tasks that need length. Each problem is text: a prompt, an answer, and a newline.

    copy       3141=3141             size: digits
    reverse    3141=1413             size: digits
    addition   314+159=473           size: digits in each number
    recall     C7B2D5A0......b2      size: the distance from a key's value to the question about it

In recall, a capital letter is a key and the digit after it is its value. The same letter in lower case
asks for that value. Only answers are scored, with the newline where it ends one.
"""

import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from relpos_jax.data.batch import Batch
from relpos_jax.data.config import SPLITS
from relpos_jax.data.corpus import Split
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError

_KEYS = "ABCD"


class Problem(NamedTuple):
    """`scored` has a "1" under each character of `text` that is an answer, and a "0" under the others."""

    text: str
    scored: str


def _answered(prompt: str, answer: str) -> Problem:
    return Problem(f"{prompt}={answer}\n", "0" * (len(prompt) + 1) + "1" * (len(answer) + 1))


def _digits(rng: np.random.Generator, count: int) -> str:
    return rng.integers(ord("0"), ord("9") + 1, count, dtype=np.uint8).tobytes().decode()


def _copy(rng: np.random.Generator, size: int, _: int) -> Problem:
    return _answered(digits := _digits(rng, size), digits)


def _reverse(rng: np.random.Generator, size: int, _: int) -> Problem:
    return _answered(digits := _digits(rng, size), digits[::-1])


def _addition(rng: np.random.Generator, size: int, _: int) -> Problem:
    a, b = (str(rng.integers(size > 1, 10)) + _digits(rng, size - 1) for _ in range(2))
    total, carry = [], 0
    for x, y in zip(a[::-1], b[::-1], strict=True):  # By hand, because Python's int() stops at 4,300 digits.
        carry, digit = divmod(int(x) + int(y) + carry, 10)
        total.append(str(digit))
    return _answered(f"{a}+{b}", "1" * carry + "".join(total[::-1]))


def _recall(rng: np.random.Generator, size: int, follow_ups: int) -> Problem:
    """Asks at distance `size`, then about each other key whose value is within `follow_ups` tokens.

    The pair asked about is equally likely to be any of those near enough, so its place gives nothing away.
    """
    keys, values = rng.permutation(len(_KEYS)), _digits(rng, len(_KEYS))
    text = "".join(_KEYS[key] + value for key, value in zip(keys, values, strict=True))
    order = sorted(rng.permutation(len(keys)), key=lambda i: 2 * i + 1 + size < len(text))
    text = text.ljust(2 * order[0] + 1 + size, ".")
    scored = "0" * len(text)
    for i in order:
        if i == order[0] or len(text) - (2 * i + 1) <= follow_ups:
            text, scored = text + _KEYS[keys[i]].lower() + values[i], scored + "01"
    return Problem(text + "\n", scored + "0")


class _Kind(NamedTuple):
    draw: Callable[[np.random.Generator, int, int], Problem]
    longest: Callable[[int], int]


TASKS = {
    "copy": _Kind(_copy, lambda size: 2 * size + 2),
    "reverse": _Kind(_reverse, lambda size: 2 * size + 2),
    "addition": _Kind(_addition, lambda size: 3 * size + 4),
    "recall": _Kind(_recall, lambda size: size + 2 * len(_KEYS) + 2),
}


@dataclasses.dataclass(frozen=True)
class Task:
    """An endless supply of problems. Training draws sizes evenly from 1 to `size`."""

    kind: str
    size: int
    tokenizer = Tokenizer()

    # As a `Corpus` has them. A task stores nothing.
    splits: ClassVar[dict[str, Split]] = {}
    files: ClassVar[dict[Path, str | None]] = {}
    warnings = ()
    by_first_rules = False

    @property
    def name(self) -> str:
        return f"task:{self.kind}"

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.kind} to {self.size}, version 1".encode()).hexdigest()

    def longest(self, size: int) -> int:
        """The most tokens in a problem of this size."""
        return TASKS[self.kind].longest(size)

    def check_batches(self, batch_size: int, length: int) -> None:
        if (needed := self.longest(self.size)) > length:
            raise RelposError(
                f"data.task_length = {self.size} makes {self.kind} problems of up to {needed} tokens, but "
                f"train.segment_length x train.segments_per_step is {length}."
            )

    def training_batch(self, seed: int, step: int, lanes: np.ndarray, batch_size: int, length: int) -> Batch:
        """Rows of whole problems, each its own document, packed until the next does not fit."""

        def row(lane: int) -> list[Problem]:
            rng, room = np.random.default_rng([0, seed, step, lane]), length
            problems: list[Problem] = []
            while True:
                problem = TASKS[self.kind].draw(rng, int(rng.integers(1, self.size + 1)), self.size)
                if (room := room - len(problem.text)) < 0:
                    return problems
                problems.append(problem)

        batch = _to_batch([row(lane) for lane in lanes], length)
        return batch._replace(document_ids=batch.document_ids + step % 2 * (length + 1))

    def held_out(self, split: str, size: int, indices: range, stagger: int = 1) -> Batch:
        """One problem of exactly `size` in each row, after fewer than `stagger` tokens of padding."""

        def row(index: int) -> list[Problem]:
            rng, lead = np.random.default_rng([SPLITS.index(split), size, index]), index % stagger
            return [Problem("\n" * lead, "0" * lead), TASKS[self.kind].draw(rng, size, 0)]

        return _to_batch([row(index) for index in indices], self.longest(size) + stagger - 1)

    def sample(self, rows: int, length: int) -> Batch:
        """Held-out problems of about `length` tokens, to look at a trained model with."""
        size = max(size for size in range(1, length + 1) if size == 1 or self.longest(size) <= length)
        return self.held_out("validation", size, range(rows))

    def describe(self) -> str:
        return f"{self.name}, trained on sizes 1 to {self.size}. Splits are drawn apart, so small problems recur"


def _to_batch(rows: list[list[Problem]], length: int) -> Batch:
    def table(lines: list[str], fill: str) -> np.ndarray:
        text = "".join(line.ljust(length, fill) for line in lines)
        return np.frombuffer(text.encode(), np.uint8).reshape(len(lines), length).astype(np.int32)

    targets = table(["".join(problem.text for problem in row) for row in rows], "\n")
    scored = table(["".join(problem.scored for problem in row) for row in rows], "0") == ord("1")
    # The newline that ends one problem primes the next.
    inputs = np.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=Tokenizer.prime)
    return Batch(inputs, targets, np.cumsum(inputs == Tokenizer.prime, axis=1, dtype=np.int32), scored)
