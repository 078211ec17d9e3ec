"""Transformer-XL's memory (Dai et al. 2019), as explicit state that `jax.lax.scan` carries from segment to segment.

Each layer remembers its last M inputs, m. For a segment x, with SG for "stop the gradient":

    joined = [SG(m), x]
    out    = attention(queries of x, keys and values of joined)
    next m = SG(the last M of joined)

A `Layer` in blocks.py has those three lines. Here are what it keeps, and the loop over segments, through which
training, scoring and `scan_segments` all run. Evaluation and generation carry a KV cache in place of a `Memory`.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from relpos_jax.attention.masks import Mask
from relpos_jax.model.config import ModelConfig

Carry = TypeVar("Carry")

# The body of a scan over segments: (carry, the segment's index, the segment) -> (carry, results).
Step = Callable[[Carry, Array | int, PyTree], tuple[Carry, PyTree]]


class Memory(NamedTuple):
    """Each layer's last inputs, oldest first. Training uses it, so that W_k and W_v learn from remembered tokens.

    Attributes:
        valid: Which slots hold a token of the current document. No other is attended to.
        document_id: The current document's id.
    """

    inputs: Float[Array, "L B M E"]
    valid: Bool[Array, "B M"]
    document_id: Int[Array, "B"]


def keep_last(x: Float[Array, "B S ..."], config: ModelConfig, mask: Mask) -> Float[Array, "B M ..."]:
    """Returns the last `memory_length` tokens, with gradients stopped. If there are too few, empty ones go first.

    With attention sinks, the first `sinks` slots keep the document's first tokens, and the rest keep the newest.
    Under `key_shift`, an extra slot in front keeps the token before those newest.
    """
    x, sinks = jax.lax.stop_gradient(x[:, -mask.key_length :]), config.sink_slots
    if (missing := config.memory_slots - mask.key_length) > 0:
        x = jnp.pad(x, [(0, 0), (missing, 0)] + [(0, 0)] * (x.ndim - 2))
    kept = x[:, x.shape[1] - config.memory_length :]
    if sinks and mask.key_length > config.memory_length:
        start = jnp.minimum(mask.first_real_key()[:, -1:], mask.key_length - config.memory_length)
        first_tokens = x[jnp.arange(len(x))[:, None], start + jnp.arange(sinks)]
        kept = jnp.concatenate([first_tokens, kept[:, sinks:]], axis=1)
    if config.memory_slots > config.memory_length:
        kept = jnp.concatenate([x[:, sinks - config.memory_slots, None], kept], axis=1)
    return kept


def scan(
    make_step: Callable[[int], Step[Carry]], carry: Carry, sequences: PyTree, segment_length: int
) -> tuple[Carry, PyTree]:
    """Runs `jax.lax.scan` over the segments of a tree of [B, T, ...] arrays, and joins the results along T again.

    `make_step(length)` gives the body. A remainder runs as a shorter segment, because padding would
    push real tokens out of the memory.
    """
    batch, total = jax.tree.leaves(sequences)[0].shape[:2]
    count, remainder = divmod(total, segment_length)
    whole = count * segment_length

    def cut(x: Array) -> Array:
        return x[:, :whole].reshape(batch, count, segment_length, *x.shape[2:]).swapaxes(0, 1)

    def join(y: Array) -> Array:
        return y.swapaxes(0, 1).reshape(batch, whole, *y.shape[3:])

    pieces = []
    if count:
        step = make_step(segment_length)
        numbered = (jnp.arange(count), jax.tree.map(cut, sequences))
        carry, results = jax.lax.scan(lambda carry, each: step(carry, *each), carry, numbered)
        pieces.append(jax.tree.map(join, results))
    if remainder:
        rest = jax.tree.map(lambda x: x[:, whole:], sequences)
        carry, results = make_step(remainder)(carry, count, rest)
        pieces.append(results)
    return carry, jax.tree.map(lambda *y: jnp.concatenate(y, axis=1), *pieces)
