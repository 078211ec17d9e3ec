"""Hands the operands to the kernel, in the order of calls.cc, and defines its gradient."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from relpos_jax.arrays import Queries
from relpos_jax.attention import reference
from relpos_jax.attention.blockwise import whole_rows
from relpos_jax.attention.blockwise.tiling import whole_rows_at_once
from relpos_jax.attention.cpu import build
from relpos_jax.attention.cpu.product import einsum
from relpos_jax.attention.operands import Operands, PackedKeys, Slot, unpack
from relpos_jax.attention.parts import Part, merge
from relpos_jax.attention.reach import find_reach

Table = Float[Array, "1 H N D"]

# Threads share a backward pass by head or, where all devices have fewer than this, by shares of a head's queries. Each
# needs memory for its own gradients. Their number does not follow the cores, so neither does the rounding.
_LEAST_TASKS = 8
_LEAST_QUERIES_IN_A_SHARE = 384


class _Static(NamedTuple):
    first_offset: np.int64
    scale: np.float64
    dropout_rate: np.float64
    dropout_step: np.uint32


class _Inputs(NamedTuple):
    """These arrays have a gradient, and are in float32. An absent table has no rows.

    Of a `KeyBias`, `key_bias` has two rows, the key's side and the rest, and `query_bias` one.
    `query_table` is scaled already. `scores`, if they are given, stand in for the products of `q` and `k`.
    """

    q: Queries
    k: PackedKeys
    v: PackedKeys
    bias: Table
    key_table: Table
    value_table: Table
    query_table: Table
    key_bias: Float[Array, "B H 2 S"]
    query_bias: Float[Array, "B H 1 T"]
    scores: Float[Array, "B H T S"]


class _Pairs(NamedTuple):
    """These arrays say which pairs count. `oldest` and `seeds` are empty if there is no ring or no dropout."""

    first: Int[Array, "B #H T"]
    last: Int[Array, "B #H T"]
    oldest: Slot
    key_mask: Bool[Array, "B S"]
    seeds: UInt32[Array, "B T H"]


def attend(operands: Operands) -> Queries:
    """Computes the formula in float32."""
    if operands.needs_whole_rows:
        return whole_rows.attend(operands.plain(), whole_rows_at_once("cpu"), _attend_to_rewritten_scores)
    return attend_part(operands).out.astype(operands.v.dtype)


def attend_part(operands: Operands) -> Part:
    return merge(*map(_sweep, operands.passes()), operands.elsewhere)


def _attend_to_rewritten_scores(strip: Operands) -> Queries:
    """JAX makes the scores, and the kernel does the rest."""
    if strip.positions is not None and strip.terms.values is not None:  # The kernel finds a table's rows by index.
        return reference.attend(strip)
    terms = dataclasses.replace(strip.terms_by_index, bias=None, keys=None, queries=None)
    rest = dataclasses.replace(strip, k=strip.v[..., :0], terms=terms, key_bias=None)
    scores = reference.final_scores(strip, functools.partial(einsum, "bthd,bshd->bhts"))
    return merge(_sweep(rest, scores), strip.elsewhere).out.astype(strip.v.dtype)


def _sweep(operands: Operands, scores: Float[Array, "B H T S"] | None = None) -> Part:
    q, terms, mask = operands.q, operands.terms, operands.mask

    def as_table(x: Array | None) -> Table:
        if x is None:
            return jnp.zeros_like(q, shape=(1, 1, 0, 1))
        return x.reshape(1, *x.shape[:2], -1)

    key_bias = query_bias = as_table(None)
    if operands.key_bias is not None:
        key, query, rest = (x.swapaxes(1, 2) for x in operands.key_bias)
        key_bias, query_bias = jnp.stack([key, rest], axis=2), query[:, :, None]

    scaled_queries = None if terms.queries is None else operands.scale * terms.queries.astype(jnp.float32)
    tables = map(as_table, (terms.bias, terms.keys, terms.values, scaled_queries))
    arrays = (q, operands.k, operands.v, *tables, key_bias, query_bias, as_table(None) if scores is None else scores)
    inputs = _Inputs._make(x.astype(jnp.float32) for x in arrays)
    absent = jnp.zeros_like(q, jnp.int32, shape=0)
    seeds = operands.dropout.seeds if operands.dropout else absent
    oldest = absent if operands.oldest is None else operands.oldest % operands.k.shape[2]  # It picks what is read.
    first, last, oldest = (x.astype(jnp.int32) for x in (*find_reach(operands), oldest))
    pairs = _Pairs(first, last, oldest, mask.key_mask, seeds)
    dropout = np.float64(operands.dropout_rate), np.uint32(operands.dropout_step)
    static = _Static(np.int64(terms.first_offset), np.float64(operands.scale), *dropout)
    out, peak, total = _attend(static, inputs, pairs)
    return Part(out, jax.lax.stop_gradient(peak), total)


_Saved = tuple[_Inputs, _Pairs]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(static: _Static, inputs: _Inputs, pairs: _Pairs) -> Part:
    like_q = jax.typeof(inputs.q)
    types = [like_q.update(shape=(*like_q.shape[:3], width)) for width in (inputs.v.shape[3], 2)]
    out, sums = build.call("attend", types, *inputs, *pairs, **static._asdict())
    return Part(out, peak=sums[..., 0], total=sums[..., 1])


def _attend_and_save(static: _Static, inputs: _Inputs, pairs: _Pairs) -> tuple[Part, _Saved]:
    """No result is saved, so `jax.checkpoint` has no reason to attend again."""
    return _attend(static, inputs, pairs), (inputs, pairs)


def _backward(static: _Static, saved: _Saved, cotangents: Part) -> tuple[_Inputs, None]:
    """Each task gets a gradient of its own for the keys, the values and each table, so no two threads add to one."""
    inputs, pairs = saved
    d_out, d_total = cotangents.out, cotangents.total[..., None]
    q, k, v, *tables = inputs
    (batch, query_length, heads, _), key_length = q.shape, pairs.key_mask.shape[1]
    tasks = batch * heads * max(jax.sharding.get_abstract_mesh().size, 1)
    shares = max(min(_LEAST_TASKS // tasks, query_length // _LEAST_QUERIES_IN_A_SHARE), 1)

    of_keys = [(batch, key_length, heads * shares, x.shape[3]) for x in (k, v)]
    shapes = [q.shape, *of_keys, *((batch, heads * shares, *table.shape[2:]) for table in tables)]
    types = [jax.typeof(d_out).update(shape=shape) for shape in shapes]
    d_q, d_k, d_v, *d_tables = build.call("attend", types, *inputs, *pairs, d_out, d_total, **static._asdict())

    oldest = pairs.oldest if pairs.oldest.size else None

    def pack(d_keys: Array, keys: PackedKeys) -> PackedKeys:
        (packed,) = jax.linear_transpose(lambda x: unpack(x, oldest, key_length, heads * shares), keys)(d_keys)
        return packed

    def add_up(d_table: Array, table: Table) -> Table:
        by_head = d_table.reshape(batch, heads, shares, *table.shape[2:]).sum(2)
        shared_by = tuple(axis for axis in (0, 1) if table.shape[axis] == 1)
        return by_head.sum(shared_by, keepdims=True)

    return _Inputs(d_q, pack(d_k, k), pack(d_v, v), *map(add_up, d_tables, tables)), None


_attend.defvjp(_attend_and_save, _backward)
