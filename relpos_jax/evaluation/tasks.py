"""Scores a task by exact match.

An answer matches if each of its tokens is the model's first choice given the true ones before it,
which is so exactly when greedy decoding would produce it.
"""

from typing import NamedTuple

import numpy as np

from relpos_jax.data.tasks import Task
from relpos_jax.evaluation.scorer import Scorer


class TaskScore(NamedTuple):
    exact_match: float
    loss: float
    tokens: int

    def metrics(self) -> dict[str, float]:
        return {"exact_match": self.exact_match}


def score_task(
    scorer: Scorer, task: Task, split: str, size: int, problems: int, segment_length: int | None, batch_size: int | None
) -> TaskScore:
    """Runs each problem in one pass or, given `segment_length`, in segments through the model's memory.

    In segments, the problems start at every place in a segment in turn, as they do in training.
    """
    rows = scorer.rows(min(batch_size or 4096 // task.longest(size), problems))
    scorer = scorer if segment_length else scorer.changed(memory_length=0)
    matches, nats, tokens = 0, 0.0, 0
    for first in range(0, problems, rows):
        batch = task.held_out(split, size, range(first, first + rows), segment_length or 1)
        (result,) = scorer.score([batch], segment_length)
        scored, losses, correct = (x[: problems - first] for x in (batch.scored, result.nats, result.correct))
        matches += int((correct | ~scored).all(axis=1).sum())
        nats += float(losses[scored].sum(dtype=np.float64))
        tokens += int(scored.sum())
    return TaskScore(matches / problems if np.isfinite(nats) else np.nan, nats / tokens, tokens)
