"""A task as a dataset."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import ClassVar

import numpy as np

from relpos_jax import storage
from relpos_jax.data.batch import Batch
from relpos_jax.data.config import RULES, SPLITS
from relpos_jax.data.tasks.problems import Problem, from_text, to_batch
from relpos_jax.data.tasks.registry import TASKS, Draw, Recipe
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.data.trained_on import TrainedOn
from relpos_jax.errors import RelposError

MOST_TOKENS = 2**24

# A task declares neither its lengths nor a version. This many of its problems show them.
SAMPLE = 256

# Draws for one problem of a split, after which the split is taken to have none.
_MOST_DRAWS = 200

# Different problems that a score needs, unless that is more than half of those that are asked for.
_LEAST_PROBLEMS = 32


@dataclasses.dataclass(frozen=True)
class Task:
    """An endless supply of problems. Training draws them up to `size`. A problem's digest decides its split.

    Attributes:
        rules: Under earlier ones, training drew any problem. Only `history` then keeps those from being scored.
        history: What the weights that are scored on it were trained on.
        prime: The token that a model reads first, in place of a newline. It has no say in a problem's split.
    """

    kind: str
    size: int
    rules: int = dataclasses.field(default=RULES, kw_only=True)
    history: tuple[TrainedOn, ...] = dataclasses.field(default=(), kw_only=True)
    prime: int | None = dataclasses.field(default=None, kw_only=True)

    # In percent, where problems are told apart by how far into the text their answer lies. They take turns.
    depths: ClassVar[tuple[int, ...]] = ()

    largest_size: ClassVar[int] = 2**16

    # As a `Corpus` has them.
    files: ClassVar[dict[str, list[int]]] = {}
    fault: ClassVar[str | None] = None

    @property
    def name(self) -> str:
        return f"task:{self.kind}"

    @property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.recipe.vocab_size).with_start_token(self.prime)

    @property
    def warnings(self) -> tuple[str, ...]:
        return ()

    @property
    def recipe(self) -> Recipe:
        return TASKS[self.kind]

    def describe(self) -> str:
        return f"{self.name}, trained on sizes 1 to {self.size}. No problem that is scored is trained on"

    def problem(self, rng: np.random.Generator, split: str, size: int, index: int) -> Problem:
        """A draw for the held-out problem of this number."""
        return self._call(self.recipe.draw, rng, size)

    def training_problem(self, rng: np.random.Generator) -> Problem:
        if self.recipe.in_training:
            return self._call(self.recipe.in_training, rng, self.size)
        return self._call(self.recipe.draw, rng, int(rng.integers(1, self.size + 1)))

    def _call(self, draw: Draw, rng: np.random.Generator, size: int) -> Problem:
        if (asked := max(size, self.size)) > self.largest_size:
            raise RelposError(f"{self.name}: the size {asked:,} is over the limit of {self.largest_size:,}.")
        with self.blamed(size):
            problem = from_text(draw(rng, size), self.recipe.shows_answers)
            problem.check_ids(self.recipe.vocab_size)
        if problem.length > MOST_TOKENS:
            raise RelposError(f"{self.name}: a problem of size {size:,} is over the limit of {MOST_TOKENS:,} tokens.")
        return problem

    @contextlib.contextmanager
    def blamed(self, size: int) -> Iterator[None]:
        """Names the task in whatever goes wrong with its function."""
        try:
            yield
        except RelposError as error:
            raise RelposError(f"{self.name}, at size {size:,}: {error}") from None
        except Exception as error:
            raise RelposError(f"{self.name} failed at size {size:,}, with {error!r}.") from error

    def _draws(self, split: str, size: int, index: int) -> Iterator[Problem]:
        rng = np.random.default_rng([SPLITS.index(split), size, index])
        return (self.problem(rng, split, size, index) for _ in range(_MOST_DRAWS))

    def examples(self, size: int, count: int) -> list[Problem]:
        """Of any split, so they are never scored."""
        return [next(self._draws("validation", size, index)) for index in range(count)]

    def held_out(self, split: str, size: int, count: int) -> list[Problem]:
        """`count` problems of this size, or none if the split has too few different ones to give a score."""

        def may_be_scored(problem: Problem) -> bool:
            was_trained = split != "train" and any(each.has_problem(problem.digest) for each in self.history)
            return self._is_in(split, problem) and not was_trained

        if (split, size, count) not in self._held_out:
            found = (next(filter(may_be_scored, self._draws(split, size, i)), None) for i in range(count))
            problems = list(filter(None, itertools.takewhile(bool, found)))
            are_enough = len({each.digest for each in problems}) >= min(_LEAST_PROBLEMS, count / 2)
            self._held_out[split, size, count] = problems if are_enough and len(problems) == count else []
        return self._held_out[split, size, count]

    @functools.cached_property
    def _held_out(self) -> dict[tuple[str, int, int], list[Problem]]:
        return {}

    def _is_in(self, split: str, problem: Problem) -> bool:
        return self.rules < 3 or problem.split == split

    def _training_sample(self) -> Iterator[Problem]:
        rng = np.random.default_rng(0)
        return (self.training_problem(rng) for _ in range(SAMPLE))

    @functools.cached_property
    def fingerprint(self) -> str:
        problems = hashlib.sha256(f"{self.kind} to {self.size}, {self.version}".encode()).hexdigest()
        return problems if self.prime is None else storage.digest([problems, self.prime])

    @property
    def training_fingerprint(self) -> str:
        """Of the batches that a seed gives."""
        return self.fingerprint if self.rules < 3 else storage.digest([self.fingerprint, 3])

    @property
    def version(self) -> str:
        """A user's task is known by the problems that it draws, which are the same under any Python."""
        if self.recipe.is_built_in:
            return "version 1"
        version = _digest(self._training_sample())
        if version != _digest(self._training_sample()):
            raise RelposError(f"{self.name} gives other problems each time. Take all its randomness from `rng`.")
        return version

    def digest(self, split: str, size: int, count: int) -> str:
        """Of these held-out problems, if a user's edit could change them and leave the fingerprint as it is."""
        return "" if self.recipe.is_built_in and not self.history else _digest(self.held_out(split, size, count))

    def longest(self, size: int, count: int = 1) -> int:
        """The most tokens in so many problems of this size. It refuses a size that the task cannot draw."""
        return max(problem.length for problem in self.examples(size, count))

    @functools.cached_property
    def longest_in_training(self) -> int:
        return max(self.longest(self.size, SAMPLE), *(problem.length for problem in self._training_sample()))

    def check_batches(self, batch_size: int, length: int) -> None:
        self._check_fits(self.longest(self.size), length)  # At once, if they are huge.
        self._check_fits(self.longest_in_training, length)

    def _check_fits(self, needed: int, length: int) -> None:
        if needed > length:
            raise RelposError(
                f"data.task_length = {self.size} makes {self.kind} problems of up to {needed} tokens, but "
                f"train.segment_length x train.segments_per_step is {length}."
            )

    def training_batch(self, seed: int, step: int, rows: np.ndarray, batch_size: int, length: int) -> Batch:
        if self.rules < 3:
            own = [self._row_by_earlier_rules(seed, step, row, length) for row in rows]
        else:
            packed = self._pack(seed, step, batch_size, length)
            own = [packed[row] for row in rows]
        batch = to_batch(own, length, self.tokenizer.start_token)
        return batch._replace(document_ids=batch.document_ids + step % 2 * (length + 1))

    def _pack(self, seed: int, step: int, batch_size: int, length: int) -> list[list[Problem]]:
        """Each problem goes into the first row with room, and the draws end once the longest might find none.

        To draw until one does not fit, and drop it, would make large sizes rare.
        """
        self._check_fits(self.longest_in_training, length)
        draws = self._training_draws(np.random.default_rng([0, seed, step]), length)
        rows: list[list[Problem]] = [[] for _ in range(batch_size)]
        room = np.full(batch_size, length)
        while room.max() >= self.longest_in_training:
            problem = next(draws)
            row = (room >= problem.length).argmax()
            if room[row] >= problem.length:  # It may be longer than any in the sample.
                rows[row].append(problem)
                room[row] -= problem.length
        return rows

    def _row_by_earlier_rules(self, seed: int, step: int, row: int, length: int) -> list[Problem]:
        """It has draws of its own, and ends at the first that does not fit."""
        draws, room = self._training_draws(np.random.default_rng([0, seed, step, row]), length), length
        problems = []
        while (problem := next(draws)).length <= room:
            problems.append(problem)
            room -= problem.length
        return problems

    def _training_draws(self, rng: np.random.Generator, length: int) -> Iterator[Problem]:
        while True:
            draws = (self.training_problem(rng) for _ in range(_MOST_DRAWS))
            problem = next((each for each in draws if self._is_in("train", each)), None)
            if problem is None:
                raise RelposError(f"{self.name} has too few problems: all that it draws are kept for scoring.")
            self._check_fits(problem.length, length)
            yield problem

    def replay(self, seed: int, steps: int, batch_size: int, length: int) -> TrainedOn:
        """All that such a run drew, under earlier rules."""
        rows = (self._row_by_earlier_rules(seed, step, i, length) for step in range(steps) for i in range(batch_size))
        return TrainedOn.of_problems(problem.digest for row in rows for problem in row)

    def _as_rows(self, problems: list[Problem], length: int) -> Batch:
        batch = to_batch(
            [[each] for each in problems], max(each.length for each in problems), self.tokenizer.start_token
        )
        return Batch._make(x[:, :length] for x in batch)

    def sample(self, rows: int, length: int) -> Batch:
        """Problems of about `length` tokens, to look at a trained model with."""

        def fits(size: int) -> bool:
            try:
                return self.longest(size, rows) <= length
            except RelposError:  # A user's task may have a largest size.
                return False

        sizes = np.unique(np.geomspace(1, length, 64).round().astype(int)).tolist()
        size = max(itertools.takewhile(fits, sizes), default=self.size)
        return self._as_rows(self.examples(size, rows), length)


def _digest(problems: Iterable[Problem]) -> str:
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(np.concatenate([[problem.length], *problem]).astype("<i4").tobytes())
    return digest.hexdigest()
