"""Makes a dataset of a task."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import ClassVar, Self

import numpy as np

from relpos_jax import storage
from relpos_jax.data.batch import Batch
from relpos_jax.data.config import RULES, SPLITS
from relpos_jax.data.tasks.problems import Problem, from_text, to_batch
from relpos_jax.data.tasks.registry import TASKS, Draw, Recipe, stops_of
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.data.trained_on import TrainedOn
from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig

MOST_TOKENS = 2**24

# A user's task declares neither its lengths nor a version. This many of its problems show them.
SAMPLE = 256

# A sample of problems with more tokens than this takes a while, so one that is too long is refused at once.
_QUICK_TO_SAMPLE = 2**14

# After so many draws for one problem of a split, the split is taken to have no more.
_MOST_DRAWS = 2000

# A score needs so many different problems, unless that is more than half of those that are asked for.
_LEAST_PROBLEMS = 32


@dataclasses.dataclass(frozen=True)
class Task:
    """Supplies problems without end. Training draws them up to `size`. A problem's digest decides its split.

    Attributes:
        history: What the weights that are scored on it were trained on.
        prime: The token that a model reads first, in place of a newline. It has no say in a problem's split.
    """

    kind: str
    size: int
    history: tuple[TrainedOn, ...] = dataclasses.field(default=(), kw_only=True)
    prime: int | None = dataclasses.field(default=None, kw_only=True)

    # Some tasks hide the answer at each of these depths in turn, in percent of the text.
    depths: ClassVar[tuple[int, ...]] = ()

    largest_size: ClassVar[int] = 2**16

    # A `Corpus` names its files here, and a task has none.
    files: ClassVar[dict[str, list[int]]] = {}

    # legacy.py overrides these for the runs of earlier releases.
    rules = RULES
    _trains_end = True

    @property
    def _scores_end(self) -> bool:
        return True

    @property
    def fault(self) -> str | None:
        """Says what made the results under an earlier release's rules wrong, if anything did."""
        return None

    @functools.cached_property
    def _lacks_end(self) -> bool:
        """Says whether the task's function leaves it to us to end its last answer."""
        pairs = zip(self._training_sample(ends=True), self._training_sample(ends=False), strict=True)
        return any(not np.array_equal(ended.scored, as_drawn.scored) for ended, as_drawn in pairs)

    @property
    def for_a_model_of_text(self) -> Self:
        """Returns the task as it is put to weights that were trained on no task."""
        return self

    @property
    def name(self) -> str:
        return f"task:{self.kind}"

    @property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.recipe.vocab_size).with_ends(self.prime, stops_of(self.kind))

    @property
    def warnings(self) -> tuple[str, ...]:
        return ()

    @property
    def recipe(self) -> Recipe:
        return TASKS[self.kind]

    def describe(self) -> str:
        return f"{self.name}, trained on sizes 1 to {self.size}. No problem that is scored is trained on"

    def problem(self, rng: np.random.Generator, split: str, size: int, index: int) -> Problem:
        """Draws a candidate for the held-out problem of this number."""
        return self._call(self.recipe.draw, rng, size, self._scores_end)

    def training_problem(self, rng: np.random.Generator, ends: bool) -> Problem:
        """Draws a problem to train on. With `ends`, its last answer includes the end token."""
        if self.recipe.in_training:
            return self._call(self.recipe.in_training, rng, self.size, ends)
        return self._call(self.recipe.draw, rng, int(rng.integers(1, self.size + 1)), ends)

    def _call(self, draw: Draw, rng: np.random.Generator, size: int, ends: bool) -> Problem:
        if (asked := max(size, self.size)) > self.largest_size:
            raise RelposError(f"{self.name}: the size {asked:,} is over the limit of {self.largest_size:,}.")
        with self.blamed(size):
            problem = from_text(draw(rng, size), self.recipe.shows_answers, ends)
            if (largest := max(problem.inputs.max(), problem.targets.max())) >= self.recipe.vocab_size:
                raise RelposError(f"It gave the byte {largest}, but its vocab_size is {self.recipe.vocab_size}.")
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
        """Returns problems that may belong to any split, and so must never be scored."""
        return [next(self._draws("validation", size, index)) for index in range(count)]

    def held_out(self, split: str, size: int, count: int) -> list[Problem]:
        """Returns up to `count` different problems of this size, or none if the split has too few to give a score."""
        if (split, size, count) not in self._held_out:
            problems = list(itertools.islice(self._different_problems(split, size), count))
            self._held_out[split, size, count] = problems if len(problems) >= min(_LEAST_PROBLEMS, count / 2) else []
        return self._held_out[split, size, count]

    def _different_problems(self, split: str, size: int) -> Iterator[Problem]:
        taken: set[int] = set()

        def may_be_scored(problem: Problem) -> bool:
            was_trained = split != "train" and any(each.has_problem(problem.digest) for each in self.history)
            return self._is_in(split, problem) and not was_trained and problem.digest not in taken

        while problem := next(filter(may_be_scored, self._draws(split, size, index=len(taken))), None):
            taken.add(problem.digest)
            yield problem

    @functools.cached_property
    def _held_out(self) -> dict[tuple[str, int, int], list[Problem]]:
        return {}

    def _is_in(self, split: str, problem: Problem) -> bool:
        return problem.split == split

    def _training_sample(self, ends: bool = False) -> Iterator[Problem]:
        rng = np.random.default_rng(0)
        return (self.training_problem(rng, ends) for _ in range(SAMPLE))

    @functools.cached_property
    def fingerprint(self) -> str:
        problems = hashlib.sha256(f"{self.kind} to {self.size}, {self.version}".encode()).hexdigest()
        return problems if self.prime is None else storage.digest([problems, self.prime])

    @property
    def training_fingerprint(self) -> str:
        """Identifies the batches that a seed gives. Rules that leave them as they were leave this too."""
        return storage.digest([self.fingerprint, 4 if self._trains_end and self._lacks_end else 3])

    @property
    def version(self) -> str:
        """A task that declares no version is known by its problems, which are the same under any Python."""
        if self.recipe.version:
            return self.recipe.version
        version = _digest(self._training_sample())
        if version != _digest(self._training_sample()):
            raise RelposError(f"{self.name} gives other problems each time. Take all its randomness from `rng`.")
        return version

    def longest(self, size: int, count: int = 1) -> int:
        """Returns the most tokens in so many problems of this size. It refuses a size that the task cannot draw."""
        return max(problem.length for problem in self.examples(size, count))

    @functools.cached_property
    def longest_in_training(self) -> int:
        return max(self.longest(self.size, SAMPLE), *(problem.length for problem in self._training_sample()))

    def check_batches(self, batch_size: int, length: int) -> None:
        if (one := self.longest(self.size)) > _QUICK_TO_SAMPLE:
            self._check_fits(one, length)
        self._check_fits(self.longest_in_training, length)

    def _check_fits(self, needed: int, length: int) -> None:
        if needed > length:
            raise RelposError(
                f"data.task_length = {self.size} makes {self.kind} problems of up to {needed} tokens, but "
                f"a step reads {length} from each row. Set train.segment_length to at least {needed}."
            )

    def check_segments(self, model: ModelConfig, segment_length: int, segments: int) -> None:
        """Refuses a memory so short that the start of a segment would cut an answer off from its prompt.

        Problems are packed without regard to segments, so even a short one may lie across two.
        """
        longest = self.longest_in_training
        needed = min(model.most_keys(longest) - 1, (segments - 1) * segment_length)
        if model.memory_length >= needed:
            return
        with_memory = f", or set model.memory_length = {needed}" if model.allows_memory else ""
        raise RelposError(
            f"train.segments_per_step = {segments} cuts {self.kind} problems of up to {longest} tokens into segments, "
            f"and model.memory_length = {model.memory_length} is too short to show each answer its prompt. "
            f"Set train.segments_per_step = 1 and train.segment_length = {max(longest, segment_length)}{with_memory}."
        )

    def training_batch(self, seed: int, step: int, rows: np.ndarray, batch_size: int, length: int) -> Batch:
        packed = self._pack(seed, step, batch_size, length)
        batch = to_batch([packed[row] for row in rows], length, self.tokenizer.start_token)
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

    def _training_draws(self, rng: np.random.Generator, length: int) -> Iterator[Problem]:
        while True:
            draws = (self.training_problem(rng, self._trains_end) for _ in range(_MOST_DRAWS))
            problem = next((each for each in draws if self._is_in("train", each)), None)
            if problem is None:
                raise RelposError(f"{self.name} has too few problems: all that it draws are kept for scoring.")
            self._check_fits(problem.length, length)
            yield problem

    def trained_on(self, seed: int, steps: int, batch_size: int, length: int) -> tuple[TrainedOn, ...]:
        """Returns a record of the problems that such a run drew, if any of them could otherwise be scored."""
        return ()

    def _as_rows(self, problems: list[Problem], length: int) -> Batch:
        batch = to_batch(
            [[each] for each in problems], max(each.length for each in problems), self.tokenizer.start_token
        )
        return Batch._make(x[:, :length] for x in batch)

    def sample(self, rows: int, length: int) -> Batch:
        """Returns problems of about `length` tokens, to look at a trained model with."""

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
