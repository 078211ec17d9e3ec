"""Measures a task by exact match, and by the share of its answers' tokens that are right.

A token is right if it is the model's first choice given the true ones before it. A problem matches if all of
them are, which is so exactly when greedy decoding would produce its answers and then stop.
"""

from collections.abc import Iterator

import numpy as np

from relpos_jax.config.layering import Settings
from relpos_jax.data.tasks import Task
from relpos_jax.data.tasks.problems import Problem
from relpos_jax.errors import RelposError
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.intervals import ByUnit, independent_units, share_of
from relpos_jax.evaluation.layout import Rows
from relpos_jax.evaluation.metrics import EXACT_MATCH, TOKEN_ACCURACY, Mean, Metric, Missing, Score, at_depth
from relpos_jax.evaluation.scorer import Scored, Scorer

MOST_TOKENS_AT_A_SIZE = 2**26

# The exact match at which a model counts as solving a size.
_SOLVED = 0.9


class TaskEvaluator(Evaluator):
    metrics = (EXACT_MATCH, TOKEN_ACCURACY)
    length_label = "problem size"
    dataset: Task

    def metrics_of(self, protocol: str) -> tuple[Metric, ...]:
        return (*self.metrics, *map(at_depth, self.dataset.depths))

    def default_lengths(self, training_length: int) -> tuple[int, ...]:
        most = min(self.dataset.largest_size, MOST_TOKENS_AT_A_SIZE // self.config.eval.problems)
        return tuple(n for n in super().default_lengths(training_length) if n <= most) or (training_length,)

    def check(self) -> None:
        for protocol in {"sliding", "context"} & {*self.config.eval.protocols}:
            raise RelposError(
                f"eval.protocols: a task is scored whole (chunked) or in segments (memory), not {protocol}."
            )
        for length in sorted(self.lengths, reverse=True):
            if (tokens := self.dataset.longest(length) * self.config.eval.problems) > MOST_TOKENS_AT_A_SIZE:
                raise RelposError(
                    f"eval.problems of size {length:,} have {tokens:,} tokens, and the limit is "
                    f"{MOST_TOKENS_AT_A_SIZE:,}. Ask for fewer."
                )
        super().check()

    @property
    def _has_own_memory(self) -> bool:
        return "memory_length" in self.config.eval.model

    def idle_options(self, protocol: str) -> set[str]:
        return super().idle_options(protocol) | {"max_tokens"}

    def implied_options(self, protocol: str) -> Settings:
        is_limited = protocol == "memory" and self._has_own_memory
        return {"model.memory_length": str(self.config.eval_model.memory_length)} if is_limited else {}

    @property
    def _task(self) -> Task:
        return self.dataset if self.config.trained_lengths.task_sizes else self.dataset.for_a_model_of_text

    def _problems(self, length: int) -> list[Problem]:
        return self._task.held_out(self.config.eval.split, length, self.config.eval.problems)

    def tokens_at(self, length: int) -> int:
        return max((each.length for each in self._problems(length)), default=self.dataset.longest(length))

    def why_unreached(self, length: int) -> str | None:
        return None if self._problems(length) else "This size has too few problems to keep some out of training."

    def trained_size(self) -> int:
        """This is 0 if the weights did not train on this task, as when a model of text is asked for passkeys."""
        return self.config.trained_lengths.task_sizes.get(self.dataset.kind, 0)

    def shows_learning(self, headline: float) -> bool:
        return headline >= _SOLVED

    def amount(self, protocol: str) -> str:
        asked = self.config.eval.problems
        counts = {length: len(self._problems(length)) for length in sorted(self.lengths)}
        fewer = ", ".join(f"{count:,} of size {length:,}" for length, count in counts.items() if 0 < count < asked)
        return f"{asked:,} problems of each size" + (f" (only {fewer})" if fewer else "")

    def describe(self) -> str:
        return f"{self.amount('chunked')} from {self.dataset.name}"

    def score(self, scorer: Scorer, protocol: str, length: int) -> Score:
        problems = self._problems(length)
        answers, right = np.zeros((2, len(problems)), np.int64)  # The tokens of each problem.
        nats, by_reach = 0.0, np.zeros(self.tokens_at(length), np.int64)
        for scored, reach in self._run(scorer, protocol, problems):
            np.add.at(answers, scored.rows, 1)
            np.add.at(right, scored.rows, scored.correct)
            np.add.at(by_reach, np.minimum(reach, scorer.config.most_keys(len(by_reach)) - 1), 1)
            nats += float(scored.nats.sum(dtype=np.float64))

        units, tokens = independent_units(np.arange(len(problems))), int(answers.sum())
        matches, accuracy = right == answers, ByUnit.of(units, right, answers).mean(tokens)
        means = {
            EXACT_MATCH: share_of(matches, tokens),
            TOKEN_ACCURACY: accuracy.mapped(lambda x: min(max(x, 0.0), 1.0)),
        }
        return Score(
            means | self._by_depth(matches, answers), nats / tokens, by_reach, by_unit=ByUnit.of(units, matches)
        )

    def _run(self, scorer: Scorer, protocol: str, problems: list[Problem]) -> Iterator[tuple[Scored, np.ndarray]]:
        """Yields the scores of the answers' tokens, and how many earlier tokens of its problem each had at hand.

        `memory` streams each problem through a cache that holds all of it. Given a `memory_length`, it does as training
        does: the memory is that long, and the problems start at every place in a segment in turn.
        """
        start = self.dataset.tokenizer.start_token
        rows = Rows.of([each._replace(inputs=np.append(start, each.inputs[1:])) for each in problems], start)
        batch_size, segment_length, longest = self.config.eval.batch_size, self.segment_length, int(rows.lengths.max())
        if protocol == "chunked":
            yield from ((each, each.places) for each in scorer.score(rows, batch_size))
        elif self._has_own_memory:
            leads = np.arange(len(problems)) % segment_length
            for each in scorer.score_in_segments(rows, segment_length, leads, batch_size):
                in_the_segment = (leads[each.rows] + each.places) % segment_length
                yield each, np.minimum(each.places, scorer.config.memory_length + in_the_segment)
        else:
            windows = rows.lengths if scorer.config.follows_the_length else np.full_like(rows.lengths, longest)
            for window in np.unique(windows).tolist():
                streamer, own = scorer.streaming(window), rows.only(windows == window)
                scored = streamer.score_in_segments(own, min(segment_length, longest), 0, batch_size)
                yield from ((each, each.places) for each in scored)

    def _by_depth(self, matches: np.ndarray, answers: np.ndarray) -> dict[Metric, Mean | Missing]:
        means: dict[Metric, Mean | Missing] = {}
        for turn, depth in enumerate(self.dataset.depths):
            own = slice(turn, None, len(self.dataset.depths))
            if turn < len(matches):
                means[at_depth(depth)] = share_of(matches[own], int(answers[own].sum()))
            else:
                means[at_depth(depth)] = Missing("eval.problems is too few to reach this depth.")
        return means
