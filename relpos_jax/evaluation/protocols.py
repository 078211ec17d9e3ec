"""Scores a split of a corpus. `length` is the most keys that a query sees.

    chunked   each document in chunks of `length`, with no overlap and no memory
    sliding   windows of `length`, recomputed every `stride` tokens, each scoring its new tokens
    memory    streaming through the cache, with a window of `length`

Every chunk, window and segment is placed from the start of its own document, never from the batch.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from relpos_jax.arrays import ceil_div
from relpos_jax.data.batch import Batch
from relpos_jax.data.split import Split
from relpos_jax.errors import RelposError
from relpos_jax.evaluation import shared_program
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.model.kv_cache import MOST_TOKENS_IN_A_STREAM

# Narrower windows get a program of their own if that saves this many tokens of padding, and this share of all tokens.
_LEAST_SAVING, _LEAST_SHARE_SAVED = 8192, 1 / 8

# For the shared program, which pads each batch to whole calls, and whose segments may hold several documents.
_TOKENS_IN_A_SHARED_BATCH, _PADDED_TO = 65_536, 32

Documents = np.ndarray | slice  # An index into a split's.
_ALL = slice(None)


class _Read(NamedTuple):
    """A batch, and where in the split each of its targets is."""

    batch: Batch
    positions: np.ndarray


class Losses(NamedTuple):
    """Of some tokens, in nats, and where each is in the split."""

    positions: np.ndarray
    nats: np.ndarray


def _score(scorer: Scorer, reads: Iterable[_Read], segment_length: int | None = None) -> Iterator[Losses]:
    for_the_model, for_us = itertools.tee(reads)
    results = scorer.score((each.batch for each in for_the_model), segment_length)
    for result, (batch, positions) in zip(results, for_us, strict=True):
        yield Losses(positions[batch.scored], result.nats[batch.scored])


def in_order(losses: Iterable[Losses], split: Split) -> np.ndarray:
    """The loss of each token of the split."""
    nats = np.full(len(split), np.nan, np.float32)
    for each in losses:
        nats[each.positions] = each.nats
    return nats


class _Windows:
    """The windows of `length` that cover some documents of a split in steps of `stride`, by number."""

    def __init__(self, split: Split, length: int, stride: int, documents: Documents) -> None:
        self.split, self.length, self.stride = split, length, stride
        self.starts, self.ends = np.append(0, split.ends[:-1])[documents], split.ends[documents]
        past_the_first_window = np.maximum(self.ends - self.starts - length, 0)
        per_document = 1 + (past_the_first_window + stride - 1) // stride
        self.first_numbers = np.cumsum(per_document) - per_document
        self.count = int(per_document.sum())

    def first_of_document(self, numbers: np.ndarray) -> np.ndarray:
        return self.first_numbers[self._document(numbers)]

    def _document(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.first_numbers, numbers, side="right") - 1

    def _start(self, numbers: np.ndarray) -> np.ndarray:
        document = self._document(numbers)
        return self.starts[document] + (numbers - self.first_numbers[document]) * self.stride

    def sizes(self) -> np.ndarray:
        """The tokens in each."""
        numbers = np.arange(self.count)
        return np.minimum(self.ends[self._document(numbers)] - self._start(numbers), self.length)

    def read(self, numbers: np.ndarray, width: int) -> _Read:
        """A row for each of `numbers`. One out of range gives a row of a document of its own, not scored."""
        numbers = numbers[..., None]
        exists = (numbers >= 0) & (numbers < self.count)
        numbers = np.where(exists, numbers, 0)

        column = np.arange(width)
        positions, end = self._start(numbers) + column, self.ends[self._document(numbers)]
        is_new = (numbers == self.first_of_document(numbers)) | (column >= self.length - self.stride)
        batch = self.split.read(np.minimum(positions, end - 1))
        is_real = exists & (positions < end)
        ids, scored = np.where(is_real, batch.document_ids, -1), is_real & is_new
        return _Read(batch._replace(document_ids=ids, scored=scored), positions)


def places(split: Split, positions: np.ndarray, length: int | None = None, stride: int | None = None) -> np.ndarray:
    """How many tokens come before each of these in the window that scores it or, with no `length`, in its document."""
    documents = np.searchsorted(split.ends, positions, side="right")
    offsets = positions - np.where(documents > 0, split.ends[documents - 1], 0)
    if length is None:
        return offsets
    stride = min(stride or length, length)
    return np.where(offsets < length, offsets, (offsets - length) % stride + length - stride)


def score_windows(
    scorer: Scorer, split: Split, length: int, stride: int, batch_size: int | None, documents: Documents = _ALL
) -> Iterator[Losses]:
    """`sliding`, and `chunked` when the stride is the length."""
    length = min(length, split.longest_document())
    windows = _Windows(split, length, min(stride, length), documents)
    widths = _widths(windows.sizes())
    for width in np.unique(widths).tolist():
        numbers = np.flatnonzero(widths == width)
        own = scorer.changed(memory_length=0).for_rows(len(numbers))
        rows = own.rows(min(batch_size or own.tokens_per_call // width, len(numbers)))
        if own.can_share_a_program(width):
            rows = own.rows(ceil_div(len(numbers), ceil_div(len(numbers) * width, _TOKENS_IN_A_SHARED_BATCH)))
        numbers = np.pad(numbers, (0, -len(numbers) % rows), constant_values=-1)
        yield from _score(own, (windows.read(each, width) for each in numbers.reshape(-1, rows)))


def _widths(sizes: np.ndarray) -> np.ndarray:
    """The greatest size, halved as often as a window allows and the saving is worth another program."""
    widths = np.full_like(sizes, half := int(sizes.max()))
    while half > 1:
        fits = sizes <= (half := ceil_div(half, 2))
        narrower_fits = sizes <= ceil_div(half, 2)
        least = max(_LEAST_SAVING, _LEAST_SHARE_SAVED * sizes.sum())
        if (widths[fits] - half).sum() >= least and (fits & ~narrower_fits).any():
            widths[fits] = half
    return widths


@dataclasses.dataclass(frozen=True)
class _Streams:
    """How the rows of a batch, each a stream, share out the segments.

    With a `warm_up` of 2 and a `share` of 3, these are scored:

        stream 0   0 1 2 3 4
        stream 1         . . 5 6 7
        stream 2               . . 8 9 10

    The dots are as many tokens as can influence a stream's first scored one. So each stream reaches
    that token in exactly the state that a single stream would have. Sinks reach any distance, so the first
    `opening` steps of the warm-up read the start of the stream's document.
    """

    count: int
    warm_up: int
    share: int
    opening: int

    @property
    def steps(self) -> int:
        return self.warm_up + self.share

    def calls(self, segments: _Windows, steps: int) -> Iterator[_Read]:
        """Of so many steps each."""
        if self.steps * segments.length >= MOST_TOKENS_IN_A_STREAM:
            raise RelposError(f"A stream holds under {MOST_TOKENS_IN_A_STREAM:,} tokens. Raise eval.batch_size.")
        return (self._read(segments, range(first, first + steps)) for first in range(0, self.steps, steps))

    def _read(self, segments: _Windows, steps: range) -> _Read:
        """Each stream's segments at these steps, end to end."""
        stream, step = np.arange(self.count)[:, None], np.array(steps)
        numbers = stream * self.share + step
        from_the_start = segments.first_of_document(stream * self.share + self.opening) + step
        numbers = np.where(step < self.opening, np.minimum(from_the_start, numbers), numbers)
        batch, positions = segments.read(numbers, segments.length)
        is_warm = (stream == 0) | (step >= self.warm_up)
        is_own = is_warm & (step < self.steps)
        batch = batch._replace(scored=batch.scored & is_own[..., None])
        return _Read(Batch._make(x.reshape(self.count, -1) for x in batch), positions.reshape(self.count, -1))


def _share_out(scorer: Scorer, segments: _Windows, window: int, batch_size: int | None) -> _Streams:
    reach = scorer.config.num_layers * (window - 1 + scorer.config.key_shift)
    if scorer.config.is_a_users_model:  # Its state may hold anything since the document began.
        reach = segments.split.longest_document()
    opening = ceil_div(scorer.config.sinks, segments.length)
    warm_up = min(opening + ceil_div(reach, segments.length), segments.count)

    # Each stream costs a warm-up. That is worth more where segments are too short to make large matmuls by themselves.
    # An accelerator runs more streams in nearly the same time, so there a stream need only score as much as it wastes.
    scored_for_each_wasted = 1
    if scorer.is_on_cpu:
        scored_for_each_wasted = 8 if segments.length < 256 else 64
    least_share = max(warm_up * scored_for_each_wasted, 1)
    scorer = scorer.for_rows(segments.count // max(warm_up, 1))  # More would do little but warm up.
    count = scorer.rows(min(batch_size or scorer.most_streams(window), segments.count // least_share))
    return _Streams(count, warm_up, share=ceil_div(segments.count - warm_up, count), opening=opening)


def score_memory(
    scorer: Scorer, split: Split, length: int, segment_length: int, batch_size: int | None
) -> Iterator[Losses]:
    """`memory`, for a model that scores the same in any segments. They are at least `segment_length` long.

    Documents that fit the window take one pass, if they are many or a scaling must follow their own length.
    """
    window = min(length, split.longest_document())
    if batch_size is None and scorer.can_share_a_program(window):
        yield from _stream_in_the_shared_program(scorer, split, window)
        return

    lengths = split.document_lengths()
    is_short = lengths < min(length, lengths.max())
    padded = np.maximum(lengths, segment_length)
    are_many = padded[is_short].sum() >= max(_LEAST_SAVING, _LEAST_SHARE_SAVED * padded.sum())
    is_short &= are_many or scorer.config.follows_the_length
    if is_short.any():
        yield from score_windows(scorer, split, length, length, batch_size, is_short)

    # Long segments read the cache less often, but each document is padded to a whole number of them.
    fastest = min(length, 512, int(lengths[~is_short].mean()) // 8)
    yield from score_stream(scorer, split, length, max(segment_length, fastest), batch_size, ~is_short)


def _stream_in_the_shared_program(scorer: Scorer, split: Split, window: int) -> Iterator[Losses]:
    pieces = _Windows(split, _PADDED_TO, _PADDED_TO, _ALL)
    streams = _share_out(scorer, pieces, window, batch_size=1)
    reads = streams.calls(pieces, shared_program.TOKENS_IN_A_ROW // _PADDED_TO)
    return _score(scorer.for_rows(streams.count).in_the_shared_program(window), reads, shared_program.SEGMENT_LENGTH)


def score_stream(
    scorer: Scorer, split: Split, length: int, segment_length: int, batch_size: int | None, documents: Documents = _ALL
) -> Iterator[Losses]:
    """`memory`, in segments of just this length."""
    window, segment_length = (min(each, split.longest_document()) for each in (length, segment_length))
    segments = _Windows(split, segment_length, segment_length, documents)
    streams = _share_out(scorer, segments, window, batch_size)

    # Calls of one size, so that one program serves them all.
    most_steps = max(scorer.tokens_per_call // (streams.count * segment_length), 1)
    reads = streams.calls(segments, ceil_div(streams.steps, ceil_div(streams.steps, most_steps)))

    config = scorer.config.streaming(window, memory_length=window)  # One slot more than is seen, for round sizes.
    streamer = dataclasses.replace(scorer.for_rows(streams.count), config=config)
    return _score(streamer, reads, segment_length)
