"""Measures a task by exact match.

An answer matches if each of its tokens is the model's first choice given the true ones before it,
which is so exactly when greedy decoding would produce it.
"""

import numpy as np

from relpos_jax.data.tasks import Task
from relpos_jax.errors import RelposError
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.metrics import EXACT_MATCH, Score
from relpos_jax.evaluation.scorer import TOKENS_PER_CALL, Scorer


class TaskEvaluator(Evaluator):
    metrics = (EXACT_MATCH,)
    length_label = "problem size"
    dataset: Task

    def check(self) -> None:
        if "sliding" in self.config.eval.protocols:
            raise RelposError("eval.protocols: a task is scored whole (chunked) or in segments (memory), not sliding.")
        super().check()

    def idle_options(self, protocol: str) -> set[str]:
        return super().idle_options(protocol) | {"max_tokens"}

    def tokens_at(self, length: int) -> int:
        return self.dataset.longest(length)

    def keys_seen(self, protocol: str, length: int) -> int:
        model, seen = self.config.eval_model, self.tokens_at(length)
        if protocol == "memory":
            seen = min(seen, model.memory_length + self.segment_length)
        return min(seen, model.window or seen)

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
        rows = scorer.rows(min(options.batch_size or TOKENS_PER_CALL // self.tokens_at(length), options.problems))

        matches, nats, tokens = 0, 0.0, 0
        for first in range(0, options.problems, rows):
            batch = self.dataset.held_out(options.split, length, range(first, first + rows), segment_length or 1)
            (result,) = scorer.score([batch], segment_length)
            wanted = slice(options.problems - first)  # The last batch may hold more problems than are asked for.
            scored = batch.scored[wanted]
            matches += int((result.correct[wanted] | ~scored).all(axis=1).sum())
            nats += float(result.nats[wanted][scored].sum(dtype=np.float64))
            tokens += int(scored.sum())
        return Score({EXACT_MATCH: matches / options.problems}, nats / tokens, tokens)
