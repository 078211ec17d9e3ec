"""Measures a task by exact match.

An answer matches if each of its tokens is the model's first choice given the true ones before it,
which is so exactly when greedy decoding would produce it.
"""

import numpy as np

from relpos_jax.data.tasks import Task
from relpos_jax.errors import RelposError
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.metrics import EXACT_MATCH, Score
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.model.config import ModelConfig

MOST_TOKENS = 2**24


class TaskEvaluator(Evaluator):
    metrics = (EXACT_MATCH,)
    length_label = "problem size"
    dataset: Task

    def check(self) -> None:
        if "sliding" in self.config.eval.protocols:
            raise RelposError("eval.protocols: a task is scored whole (chunked) or in segments (memory), not sliding.")
        longest = max(self.config.eval_lengths)
        if self.tokens_at(longest) > MOST_TOKENS:
            raise RelposError(
                f"eval.lengths: a problem of size {longest:,} is over the limit of {MOST_TOKENS:,} tokens."
            )
        super().check()

    def idle_options(self, protocol: str) -> set[str]:
        return super().idle_options(protocol) | {"max_tokens"}

    def tokens_at(self, length: int) -> int:
        return self.dataset.longest(length)

    def describe(self) -> str:
        return f"{self.config.eval.problems:,} problems of each size from {self.dataset.name}"

    def most_keys_in_training(self) -> int:
        return self.config.most_keys_in_training

    def score(self, scorer: Scorer, protocol: str, length: int) -> Score:
        """Runs each problem in one pass or, under `memory`, in segments through the model's memory.

        In segments, the problems start at every place in a segment in turn, as they do in training.
        """
        options = self.config.eval
        segment_length = None
        if protocol == "memory":
            segment_length = self.segment_length
        else:
            scorer = scorer.changed(memory_length=0)
        per_call = options.batch_size or scorer.tokens_per_call // self.tokens_at(length)
        rows = scorer.rows(min(per_call, options.problems))

        matches, nats = 0, 0.0
        by_reach = np.zeros(self.tokens_at(length), np.int64)
        for first in range(0, options.problems, rows):
            batch = self.dataset.held_out(options.split, length, range(first, first + rows), segment_length or 1)
            (result,) = scorer.score([batch], segment_length)
            wanted = slice(options.problems - first)  # The last batch may hold more problems than are asked for.
            scored = batch.scored[wanted]
            matches += int((result.correct[wanted] | ~scored).all(axis=1).sum())
            nats += float(result.nats[wanted][scored].sum(dtype=np.float64))
            reach = _reach(batch.document_ids[wanted], scorer.config, segment_length)
            by_reach += np.bincount(reach[scored], minlength=len(by_reach))
        return Score({EXACT_MATCH: matches / options.problems}, nats / int(by_reach.sum()), by_reach)


def _reach(document_ids: np.ndarray, model: ModelConfig, segment_length: int | None) -> np.ndarray:
    """How far back each token sees: to the start of its problem, of the memory, or of the window."""
    column = np.arange(document_ids.shape[1])
    opens = np.diff(document_ids, axis=1, prepend=document_ids[:, :1]) != 0
    reach = column - np.maximum.accumulate(np.where(opens, column, 0), axis=1)
    if segment_length is not None:
        reach = np.minimum(reach, model.memory_length + column % segment_length)
    return np.minimum(reach, model.most_keys(len(column)) - 1)
