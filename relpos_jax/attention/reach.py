"""Finds the keys that are too far from a query to count, where a bias falls with distance. Every backend skips them.

Compare key j with the query's own key, i. If no key of the head is longer than K, and no value longer than V,

    s_ij - s_ii  <=  scale (|q_i| K - q_i . k_i)  +  bias_ij - bias_ii
    p_ij |v_j|   <=  p_ii |v_i|  x  exp(s_ij - s_ii) V / |v_i|

A key is left out only if that last factor is under 2^-24 / S. All such keys together then add less to the output, and
to the softmax's total, than float32's rounding of the query's own term. The bound is taken from the call's own
numbers, so a far key with a large score or a large value stays in. So does everything, if any of them is NaN.
Lin et al. (2025, arXiv 2504.06949) prune the Forgetting Transformer by a like bound.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from relpos_jax.arrays import at_least_float32, ceil_div
from relpos_jax.attention.masks import query_positions
from relpos_jax.attention.operands import Operands, PackedKeys, unpack

# Queries share a reach in blocks of this many. With fewer, the bound would cost as much as the attention.
BLOCK = 64

# With fewer offsets in sight, or fewer rows in the bias's table, there is too little to skip.
LEAST_OFFSETS = 512

# A product may round its operands, so that a score passes its bound by a little.
_SLACK = 1.02


class Reach(NamedTuple):
    """In each head, a query sees and needs only the keys from `first` to `last`."""

    first: Int[Array, "B #H T"]
    last: Int[Array, "B #H T"]

    @property
    def differs_by_head(self) -> bool:
        return self.first.shape[1] > 1


def find_reach(operands: Operands) -> Reach:
    """Narrows the mask's intervals to the keys that count. A backend may still visit any other key that is visible."""
    first, last = operands.mask.first[:, None], operands.mask.last[:, None]
    if not may_skip(operands):
        return Reach(first, last)
    x = jax.lax.stop_gradient(operands)
    (batch, query_length, heads, _), key_length = x.q.shape, x.key_length
    place = query_positions(query_length, key_length)

    # The bias of a pair is by_offset[S + j - i] + by_key[j], less a number that is the same for all of a query's keys.
    by_offset, by_key = jnp.zeros((1, 1, 1)), jnp.zeros((1, 1, 1))
    floor = _least_bias_that_counts(x)
    if x.terms.bias is not None:
        by_offset = x.terms.over(range(-key_length, key_length)).bias[None]  # type: ignore[index]
        floor += by_offset[..., key_length, None]
    if x.key_bias is not None:
        by_key = (x.key_bias.key + x.key_bias.rest).swapaxes(1, 2)
        floor += by_key[..., -query_length:]
        by_key = jnp.where(x.mask.key_mask[:, None], by_key, -jnp.inf)

    # A query that does not see itself has no bound, and one that sees nothing needs none.
    is_real = x.mask.key_mask[:, None, -query_length:]
    floor = jnp.where((first <= place) & (place <= last) & is_real & jnp.isfinite(floor), floor, -jnp.inf)
    floor = jnp.where(first > last, jnp.inf, floor)

    blocks = ceil_div(query_length, BLOCK)
    floor = jnp.pad(floor, [(0, 0), (0, 0), (0, blocks * BLOCK - query_length)], mode="edge")
    floor = floor.reshape(batch, heads, blocks, BLOCK).min(-1)

    def for_each_query(counts: Int[Array, "B H blocks"]) -> Int[Array, "B H T"]:
        return jnp.repeat(counts, BLOCK, axis=2)[..., :query_length]

    opening, end = place[::BLOCK], key_length - 1
    earlier = _count_far_keys(by_offset[..., : key_length + 1], by_key, opening, floor, key_length)
    later = jnp.zeros_like(earlier)
    if x.mask.offsets[-1] > 0:  # Later keys are the earlier ones of the reversed sequence.
        closing, by_offset = jnp.minimum(opening + BLOCK - 1, end), jnp.roll(by_offset[..., ::-1], 1, axis=-1)
        later = _count_far_keys(by_offset[..., : key_length + 1], by_key[..., ::-1], end - closing, floor, key_length)
    return Reach(jnp.maximum(first, for_each_query(earlier)), jnp.minimum(last, end - for_each_query(later)))


def may_skip(x: Operands) -> bool:
    """The bound does not cover tables of vectors, or scores that JAX has made."""
    has_a_bias = x.key_bias is not None or (x.terms.bias is not None and len(x.terms.offsets) >= LEAST_OFFSETS)
    has_more = jax.tree.leaves(dataclasses.replace(x.terms, bias=None)) or x.needs_whole_rows
    is_large = x.query_length >= BLOCK and len(x.mask.offsets) >= LEAST_OFFSETS
    return has_a_bias and not has_more and is_large and 0 in x.mask.offsets


def _least_bias_that_counts(x: Operands) -> Float[Array, "B H T"]:
    """Solves the bound for bias_ij - bias_ii. The keys may be packed, and their padding may hold anything."""
    q, k, v = map(at_least_float32, (x.q, x.k, x.v))
    heads, real = q.shape[2], x.mask.key_mask[..., None]

    def lengths(packed: PackedKeys) -> Float[Array, "B S H"]:
        of_each = unpack(jnp.linalg.norm(packed, axis=-1, keepdims=True), x.oldest, x.key_length, heads)
        return jnp.where(real, _nan_as_infinity(of_each[..., 0]), 0)

    key_size, value_size = lengths(k), lengths(v)
    own_key = unpack(k, x.oldest, x.key_length, heads)[:, -x.query_length :]
    most_score = _SLACK * jnp.linalg.norm(q, axis=-1) * key_size.max(1, keepdims=True)
    gain_in_score = x.scale * (most_score - (q * own_key).sum(-1))
    gain_in_value = jnp.log(value_size.max(1, keepdims=True) / value_size[:, -x.query_length :])
    rounding = math.log(jnp.finfo(q.dtype).eps / 2 / x.key_length)
    return (rounding - gain_in_score - gain_in_value).swapaxes(1, 2)


def _count_far_keys(
    by_offset: Float[Array, "#B #H #S+1"],
    by_key: Float[Array, "#B #H #S"],
    place: Int[Array, " blocks"],
    floor: Float[Array, "B H blocks"],
    key_length: int,
) -> Int[Array, "B H blocks"]:
    """Counts the first keys whose bias is under `floor`, for every query from `place` on.

    The most that any key up to j can have only grows with j, so a bisection finds the count.
    """
    most_by_offset, most_by_key = (jax.lax.cummax(_nan_as_infinity(each), axis=2) for each in (by_offset, by_key))

    def at(values: Array, index: Array) -> Array:
        return values if values.shape[2] == 1 else jnp.take_along_axis(values, index, axis=2, mode="clip")

    def settle_a_bit(count: Array, bit: Array) -> tuple[Array, None]:
        j = count + bit - 1
        is_far = (j < place) & (at(most_by_offset, key_length + j - place) + at(most_by_key, j) < floor)
        return jnp.where(is_far, count + bit, count), None

    bits = 1 << jnp.arange(key_length.bit_length(), dtype=jnp.int32)[::-1]
    return jax.lax.scan(settle_a_bit, jnp.zeros_like(floor, jnp.int32), bits)[0]


def _nan_as_infinity(x: Array) -> Array:
    """On a CPU, XLA's maximum can pass over a NaN."""
    return jnp.where(jnp.isnan(x), jnp.inf, x)
