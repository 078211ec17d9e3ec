"""Scores a split of a corpus. `length` is the most keys that a query sees.

    chunked   each document in chunks of `length`, with no overlap and no memory
    sliding   windows of `length`, recomputed every `stride` tokens, each scoring its new tokens
    memory    streaming through the cache, with a window of `length`

Every chunk, window and segment is placed from the start of its own document, never from the batch.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from relpos_jax.data.batch import Batch
from relpos_jax.data.corpus import Split
from relpos_jax.evaluation.scorer import Scored, Scorer

_TOKENS_PER_CALL = 4096


@dataclasses.dataclass
class TextScore:
    """Float64 sums and integer counts for each position within a window."""

    nats: np.ndarray
    counts: np.ndarray
    bytes: int

    @property
    def tokens(self) -> int:
        return int(self.counts.sum())

    @property
    def loss(self) -> float:
        return float(self.nats.sum()) / self.tokens

    def metrics(self) -> dict[str, float]:
        perplexity = math.inf if self.loss > 700 else math.exp(self.loss)
        return {"bits_per_byte": float(self.nats.sum()) / math.log(2) / self.bytes, "perplexity": perplexity}


def add_up(results: Iterator[Scored], split: Split, width: int) -> TextScore:
    total = TextScore(np.zeros(width), np.zeros(width, np.int64), split.count_bytes())
    for batch, nats, _ in results:
        total.nats += np.where(batch.scored, nats, 0).reshape(-1, width).sum(0, dtype=np.float64)
        total.counts += batch.scored.reshape(-1, width).sum(0)
    if total.tokens != len(split):
        raise AssertionError(f"Scored {total.tokens} tokens of {len(split)}. This is a fault in relpos_jax.")
    return total


class _Windows:
    """The windows of `length` that cover each document of a split in steps of `stride`, by number."""

    def __init__(self, split: Split, length: int, stride: int) -> None:
        self.split, self.length, self.stride = split, length, stride
        self.starts = np.append(0, split.ends[:-1])
        counts = 1 + -(-np.maximum(split.ends - self.starts - length, 0) // stride)
        self.firsts, self.count = np.cumsum(counts) - counts, int(counts.sum())

    def read(self, numbers: np.ndarray) -> Batch:
        """A row for each of `numbers`. One out of range gives a row of a document of its own, not scored."""
        real = (numbers >= 0) & (numbers < self.count)
        numbers = np.where(real, numbers, 0)[..., None]
        document = np.searchsorted(self.firsts, numbers, side="right") - 1
        index, column, end = numbers - self.firsts[document], np.arange(self.length), self.split.ends[document]
        positions = self.starts[document] + index * self.stride + column
        new = (index == 0) | (column >= self.length - self.stride)
        batch = self.split.read(np.minimum(positions, end - 1))
        ids = np.where(real[..., None], batch.document_ids, -1)
        return batch._replace(document_ids=ids, scored=real[..., None] & new & (positions < end))


def score_windows(scorer: Scorer, split: Split, length: int, stride: int, batch_size: int | None) -> TextScore:
    """`sliding`, and `chunked` when the stride is the length."""
    width = min(length, int(np.diff(split.ends, prepend=0).max()))
    windows = _Windows(split, width, min(stride, width))
    rows = scorer.rows(min(batch_size or _TOKENS_PER_CALL // width, windows.count))
    batches = (windows.read(np.arange(first, first + rows)) for first in range(0, windows.count, rows))
    return add_up(scorer.changed(memory_length=0).score(batches), split, width)


def fastest_segment(split: Split, window: int) -> int:
    """A relative scheme scores the same in any segments. Long ones copy the cache less often, but each
    document is padded to a whole number of them."""
    return min(window, 512, len(split) // len(split.ends) // 8)


def score_stream(scorer: Scorer, split: Split, length: int, segment_length: int, batch_size: int | None) -> TextScore:
    """`memory`. The lanes share out the segments.

    Each lane but the first starts early, without scoring, by as many tokens as can influence its first one.
    So it reaches that token in exactly the state that a single lane would have.
    """
    length = min(length, int(np.diff(split.ends, prepend=0).max()))
    segments = _Windows(split, segment_length, segment_length)
    warm_up = min(-(-scorer.config.num_layers * (length - 1) // segment_length), segments.count)
    # Each lane costs a warm-up. That is worth more where segments are too short to make large matmuls by themselves.
    least_share = max(warm_up * (8 if segment_length < 256 else 64), 1)
    lanes = scorer.rows(min(batch_size or 8, segments.count // least_share))
    share = -(-(segments.count - warm_up) // lanes)
    calls = -(-(warm_up + share) // max(_TOKENS_PER_CALL // (lanes * segment_length), 1))
    per_call = -(-(warm_up + share) // calls)

    def batch(first: int) -> Batch:
        lane, step = np.ogrid[:lanes, first : first + per_call]
        rows, own = segments.read(lane * share + step), ((lane == 0) | (step >= warm_up)) & (step < warm_up + share)
        rows = rows._replace(scored=rows.scored & own[..., None])
        return Batch(*(x.reshape(lanes, -1) for x in rows))

    streamer = scorer.changed(window=length, memory_length=length)  # One slot more than is seen, for round sizes.
    return add_up(streamer.score(map(batch, range(0, warm_up + share, per_call)), segment_length), split, 1)
