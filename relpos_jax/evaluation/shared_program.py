"""One compiled program for all of a small model's scores, since compiling one takes longer than running it.

It is a stream in segments of a fixed size, whose window is an argument. Windows that are scored alone become documents
of that stream, end to end. The CPU kernel skips the keys that a query does not see, so a narrow window stays cheap.
"""

import jax
import numpy as np

from relpos_jax.arrays import ceil_div
from relpos_jax.attention.dispatch import has_cpu_kernel
from relpos_jax.data.batch import Batch
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.weights import weight_shapes

WIDEST_WINDOW, SEGMENT_LENGTH, TOKENS_IN_A_ROW = 1024, 512, 2048

# A call may be nearly all padding. Beyond this, that could cost more than compiling.
_MOST_PARAMETERS = 4_000_000


def suits(model: ModelConfig) -> bool:
    """On a CPU. Its scores must be the same in any segments, and under any window that holds the keys in sight."""
    is_invariant = model.is_built_in and model.is_relative and model.allows_memory
    follows_the_window = model.follows_the_length or model.sinks
    is_fused = model.backend in ("auto", "cpu") and not any(each.overrides("rewrite_scores") for each in model.schemes)
    if follows_the_window or not (is_invariant and is_fused and has_cpu_kernel()):
        return False
    return sum(x.size for x in jax.tree.leaves(weight_shapes(model))) <= _MOST_PARAMETERS


def pack(batch: Batch, streams: int) -> list[Batch]:
    """Its rows as documents, end to end in so many streams, and cut into calls."""
    opens_a_document = np.diff(batch.document_ids, prepend=batch.document_ids[:, :1] - 1) != 0
    ids = np.cumsum(opens_a_document, dtype=np.int32)
    calls = ceil_div(batch.inputs.size // streams, TOKENS_IN_A_ROW)

    def cut(x: np.ndarray) -> list[np.ndarray]:
        x = x.reshape(streams, -1)
        return np.split(np.pad(x, ((0, 0), (0, calls * TOKENS_IN_A_ROW - x.shape[1]))), calls, axis=1)

    return [Batch._make(call) for call in zip(*map(cut, batch._replace(document_ids=ids)), strict=True)]


def unpack(by_call: list[np.ndarray], batch: Batch) -> np.ndarray:
    """A result for each token, in the shape of the batch again."""
    streams = np.concatenate(by_call, axis=1)
    return streams[:, : batch.inputs.size // len(streams)].reshape(batch.inputs.shape)
