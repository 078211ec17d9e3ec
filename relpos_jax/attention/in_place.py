"""Attends from a few queries to a ring buffer where it lies, as a decoder does.

A decoder waits on memory. So nothing of the cache's size is written: not the keys in order, and not a head of them
for each head of queries. This is the reference, but for its two products, which turn the scores instead.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.arrays import Queries, dot
from relpos_jax.attention import reference
from relpos_jax.attention.operands import Operands, RingOfKeys, Slot, unpack
from relpos_jax.attention.reference import Pairs

# With more, the scores are no longer small beside the cache, and a kernel's tile is worth filling.
_MOST_QUERIES = 16

_COST_OF_A_COPY = 3  # It is read, written and read again.


def takes(x: Operands) -> bool:
    reads_keys_elsewhere = x.needs_whole_rows or x.far is not None or x.terms.queries is not None
    return x.oldest is not None and x.query_length <= _MOST_QUERIES and not reads_keys_elsewhere


def attend(x: Operands) -> Queries:
    in_sight = len(x.mask.offsets) + x.query_length - 1
    if _COST_OF_A_COPY * in_sight < x.key_length and x.dropout is None:
        x = _newest(x, in_sight)
    assert x.oldest is not None
    return reference.attend(x, functools.partial(_match, x.oldest, x.key_length), functools.partial(_mix, x.oldest))


def _newest(x: Operands, count: int) -> Operands:
    """Copies out the few keys that a hybrid's local layer sees, from a ring that is sized for its global ones."""
    assert x.oldest is not None
    skipped = x.key_length - count
    k, v = (unpack(ring, x.oldest + skipped, count, ring.shape[1]).swapaxes(1, 2) for ring in (x.k, x.v))
    x = x.cut(lambda by_query: by_query, lambda by_key: by_key[:, skipped:])
    mask = dataclasses.replace(x.mask, first=x.mask.first - skipped, last=x.mask.last - skipped)
    return dataclasses.replace(x, k=k, v=v, mask=mask, oldest=jnp.int32(0))


def _match(oldest: Slot, key_length: int, q: Queries, k: RingOfKeys) -> Pairs:
    batch, length, heads, head_dim = q.shape
    by_slot = dot("btgrd,bgsd->bgrts", q.reshape(batch, length, k.shape[1], -1, head_dim), k)
    return jnp.roll(by_slot.reshape(batch, heads, length, -1), -oldest, axis=-1)[..., :key_length]


def _mix(oldest: Slot, weights: Pairs, v: RingOfKeys) -> Float[Array, "B H T D"]:
    (batch, heads, length, key_length), (_, groups, slots, _) = weights.shape, v.shape
    by_slot = jnp.roll(jnp.pad(weights, [(0, 0)] * 3 + [(0, slots - key_length)]), oldest, axis=-1)
    return dot("bgrts,bgsd->bgrtd", by_slot.reshape(batch, groups, -1, length, slots), v).reshape(
        batch, heads, length, -1
    )
