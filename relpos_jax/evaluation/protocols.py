"""One measurement: a protocol at a length, on text or on a task."""

from typing import NamedTuple

from relpos_jax.data.dataset import Dataset
from relpos_jax.data.tasks import Task
from relpos_jax.errors import RelposError
from relpos_jax.evaluation.config import EvalConfig
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.evaluation.tasks import TaskScore, score_task
from relpos_jax.evaluation.text import TextScore, fastest_segment, score_stream, score_windows


class Gap(NamedTuple):
    """Stands for a measurement that would mean nothing, and says why."""

    reason: str


def check(config: EvalConfig, dataset: Dataset, lengths: tuple[int, ...]) -> None:
    """Refuses what `measure` cannot do, before any time is spent on training."""
    if isinstance(dataset, Task):
        if "sliding" in config.protocols:
            raise RelposError("eval.protocols: a task is scored whole (chunked) or in segments (memory), not sliding.")
    elif "memory_length" in config.model:
        raise RelposError("On text, eval.lengths sets the memory at evaluation, so model.memory_length would not.")
    if "sliding" in config.protocols and (config.stride or 1) > min(lengths):
        raise RelposError(f"eval.stride ({config.stride}) is above the length {min(lengths)}, and would skip tokens.")


def measure(
    scorer: Scorer, dataset: Dataset, config: EvalConfig, protocol: str, length: int, trained_segment: int
) -> TextScore | TaskScore | Gap:
    segment_length = (config.segment_length or trained_segment) if protocol == "memory" else None
    at_once = segment_length or (dataset.longest(length) if isinstance(dataset, Task) else length)
    limit = scorer.config.scheme.longest_segment(trained_segment)
    if limit is not None and at_once > limit:
        return Gap(f"It needs {at_once} positions, and the scheme has trained {limit}.")
    if isinstance(dataset, Task):
        return score_task(scorer, dataset, config.split, length, config.problems, segment_length, config.batch_size)
    split = dataset.splits[config.split].head(config.max_tokens)
    if segment_length is not None:
        # The protocol replaces the window that the model was trained with, but not one asked for now.
        window = min(length, scorer.config.window or length) if "window" in config.model else length
        if config.segment_length is None and scorer.config.scheme.is_relative():
            segment_length = max(segment_length, fastest_segment(split, window))
        return score_stream(scorer, split, window, segment_length, config.batch_size)
    stride = length if protocol == "chunked" else config.stride or max(length // 2, 1)
    return score_windows(scorer, split, length, stride, config.batch_size)
