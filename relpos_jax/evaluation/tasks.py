"""Measures a task by exact match, and by the share of its answers' tokens that are right.

A token is right if it is the model's first choice given the true ones before it. A problem matches if all of
them are, which is so exactly when greedy decoding would produce its answers.
"""

import numpy as np

from relpos_jax.data.tasks import Task
from relpos_jax.errors import RelposError
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.metrics import EXACT_MATCH, TOKEN_ACCURACY, Gap, Mean, Metric, Score, at_depth
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.model.config import ModelConfig

# The exact match at which a model counts as solving a size.
_SOLVED = 0.9


class TaskEvaluator(Evaluator):
    metrics = (EXACT_MATCH, TOKEN_ACCURACY)
    length_label = "problem size"
    dataset: Task

    def metrics_of(self, protocol: str) -> tuple[Metric, ...]:
        return (*self.metrics, *map(at_depth, self.dataset.depths))

    def check(self) -> None:
        for protocol in {"sliding", "context"} & {*self.config.eval.protocols}:
            raise RelposError(
                f"eval.protocols: a task is scored whole (chunked) or in segments (memory), not {protocol}."
            )
        for length in sorted(self.config.eval_lengths, reverse=True):
            self.tokens_at(length)  # Refuses a size that the task cannot draw.
        super().check()

    def idle_options(self, protocol: str) -> set[str]:
        return super().idle_options(protocol) | {"max_tokens"}

    def depends_on(self, protocol: str, length: int) -> str:
        return self.dataset.digest(self.config.eval.split, length, self.config.eval.problems)

    def tokens_at(self, length: int) -> int:
        return self.dataset.longest(length, self.config.eval.split, self.config.eval.problems)

    def trained_size(self) -> int:
        """0 if the run did not train on this task, as when a model of text is asked for passkeys."""
        trained_on_it = self.config.train.steps and self.config.eval.source in (None, self.config.data.source)
        return super().trained_size() if trained_on_it else 0

    def shows_learning(self, headline: float) -> bool:
        return headline >= _SOLVED

    def holds(self, headline: float, at_trained_length: float) -> bool:
        return headline >= _SOLVED

    def describe(self) -> str:
        return f"{self.config.eval.problems:,} problems of each size from {self.dataset.name}"

    def most_keys_in_training(self) -> int:
        return self.config.most_keys_in_training

    def score(self, scorer: Scorer, protocol: str, length: int) -> Score:
        """Runs each problem in one pass or, under `memory`, in segments through the model's memory.

        In segments, the problems start at every place in a segment in turn, as they do in training.
        """
        options, longest = self.config.eval, self.tokens_at(length)
        segment_length = None
        if protocol == "memory":
            segment_length = self.segment_length
        else:
            scorer = scorer.changed(memory_length=0)
        rows = scorer.rows(min(options.batch_size or scorer.tokens_per_call // longest, options.problems))

        answers, right = np.zeros((2, options.problems), np.int64)  # The tokens of each problem.
        nats, by_reach = 0.0, np.zeros(longest, np.int64)
        for first in range(0, options.problems, rows):
            numbers = range(first, first + rows)
            batch = self.dataset.held_out(options.split, length, numbers, segment_length or 1, longest)
            (result,) = scorer.score([batch], segment_length)
            wanted = slice(options.problems - first)  # The last batch may hold more problems than are asked for.
            scored = batch.scored[wanted]
            answers[first : numbers.stop] = scored.sum(axis=1)
            right[first : numbers.stop] = (result.correct[wanted] & scored).sum(axis=1)
            nats += float(result.nats[wanted][scored].sum(dtype=np.float64))
            reach = _reach(batch.document_ids[wanted], scorer.config, segment_length)
            by_reach += np.bincount(reach[scored], minlength=longest)

        values = {EXACT_MATCH: float(np.mean(right == answers)), TOKEN_ACCURACY: float(right.sum() / answers.sum())}
        return Score(values, nats / int(answers.sum()), by_reach, means=self._by_depth(right == answers, answers))

    def _by_depth(self, matches: np.ndarray, answers: np.ndarray) -> dict[Metric, Mean | Gap]:
        means: dict[Metric, Mean | Gap] = {}
        for turn, depth in enumerate(self.dataset.depths):
            own = slice(turn, None, len(self.dataset.depths))
            if turn < len(matches):
                means[at_depth(depth)] = Mean(float(matches[own].mean()), int(answers[own].sum()))
            else:
                means[at_depth(depth)] = Gap("eval.problems is too few to reach this depth.")
        return means


def _reach(document_ids: np.ndarray, model: ModelConfig, segment_length: int | None) -> np.ndarray:
    """How far back each token sees: to the start of its problem, of the memory, or of the window."""
    column = np.arange(document_ids.shape[1])
    opens = np.diff(document_ids, axis=1, prepend=document_ids[:, :1]) != 0
    reach = column - np.maximum.accumulate(np.where(opens, column, 0), axis=1)
    if segment_length is not None:
        reach = np.minimum(reach, model.memory_length + column % segment_length)
    return np.minimum(reach, model.most_keys(len(column)) - 1)
