"""Says which rows of a corpus each protocol scores. `length` is the most keys that a query sees.

    chunked   each document in chunks of `length`, with no overlap and no memory
    sliding   windows of `length`, recomputed every `stride` tokens, each scoring its new tokens
    memory    streaming through the cache, with a window of `length`

Every chunk, window and segment is placed from the start of its own document, never from the batch.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from relpos_jax.data.batch import Batch
from relpos_jax.data.split import Split, locate
from relpos_jax.evaluation.layout import Rows
from relpos_jax.evaluation.scorer import Scorer


class Losses(NamedTuple):
    """Where some tokens are in the split, and the loss of each in nats."""

    positions: np.ndarray
    nats: np.ndarray


def score_windows(scorer: Scorer, split: Split, length: int, stride: int, batch_size: int | None) -> Iterator[Losses]:
    """Scores by `sliding`, which is `chunked` when the stride is the length."""
    rows, starts = _windows(split, length, min(stride, length))
    return (Losses(starts[each.rows] + each.places, each.nats) for each in scorer.score(rows, batch_size))


def score_memory(
    scorer: Scorer, split: Split, length: int, segment_length: int, batch_size: int | None, may_recut: bool = False
) -> Iterator[Losses]:
    """Scores by `memory`. The arguments are those of `Scorer.stream`."""
    documents, starts = _windows(split, len(split), len(split))
    scored = scorer.stream(documents, length, segment_length, batch_size, may_recut)
    return (Losses(starts[each.rows] + each.places, each.nats) for each in scored)


def _windows(split: Split, length: int, stride: int) -> tuple[Rows, np.ndarray]:
    """Returns the windows that cover each document in steps of `stride`, and where in the split they start."""
    sizes = split.document_lengths()
    counts = 1 + (np.maximum(sizes - length, 0) + stride - 1) // stride
    documents, turns = locate(np.cumsum(counts), np.arange(counts.sum()))
    starts = (split.ends - sizes)[documents] + turns * stride

    def read(rows: np.ndarray, places: np.ndarray) -> Batch:
        is_new = (turns[rows] == 0) | (places >= length - stride)
        return split.read(starts[rows] + places)._replace(scored=is_new)

    return Rows(np.minimum(split.ends[documents] - starts, length), read, split.start_token), starts


def places(split: Split, positions: np.ndarray, length: int | None = None, stride: int | None = None) -> np.ndarray:
    """Counts the tokens before each of these in the window that scores it or, with no `length`, in its document."""
    _, offsets = locate(split.ends, positions)
    if length is None:
        return offsets
    stride = min(stride or length, length)
    return np.where(offsets < length, offsets, (offsets - length) % stride + length - stride)


def in_order(losses: Iterable[Losses], split: Split) -> np.ndarray:
    """Returns the loss of each token of the split."""
    nats = np.full(len(split), np.nan, np.float32)
    for each in losses:
        nats[each.positions] = each.nats
    return nats
