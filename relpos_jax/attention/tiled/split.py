"""Attention in three parts: keys before a table's first offset, within the table, and after its last.

Past a table's end each term is one constant row, which moves out of the softmax. Those parts are
plain attention, and only the keys near the diagonal pay for a skew. Every tiled backend supplies
one function, a `Sweep`, and gets the rest, gradients included, from here.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.arrays import Queries, dot
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.terms import OffsetTerms

LogSumExp = Float[Array, "B T H"]

# The log-sum-exp of no keys. It is finite so that differences of two of them are not NaN.
EMPTY = -1e30

# Attention over the keys that the mask admits, and each query's float32 log-sum-exp of its scores.
# Both results carry gradients. A query that sees no key gives zeros and `EMPTY`.
Sweep = Callable[[Operands], tuple[Queries, LogSumExp]]


def attend_in_parts(sweep: Sweep, operands: Operands, min_keys: int) -> Queries:
    """The formula, by one to three calls of `sweep`.

    Args:
        min_keys: How many offsets must lie past an end of the table to be worth a sweep of their own.
    """
    table, visible = operands.terms.offsets, operands.mask.offsets
    before = range(visible.start, table.start)
    after = range(table.stop, visible.stop)
    far = [part for part in (before, after) if table and len(part) >= min_keys]
    if not far:
        out, _ = sweep(operands)
        return out.astype(operands.v.dtype)

    near_start = table.start if before in far else visible.start
    near_stop = table.stop if after in far else visible.stop
    out, lse = sweep(operands.with_keys_within(range(near_start, near_stop)))
    for offsets in far:
        far_out, far_lse = _past_an_end(sweep, operands, offsets)
        far_share = jax.nn.sigmoid(far_lse - lse)
        out += far_share[..., None] * (far_out - out)
        lse = jnp.logaddexp(lse, far_lse)
    return out.astype(operands.v.dtype)


def _past_an_end(sweep: Sweep, operands: Operands, offsets: range) -> tuple[Queries, LogSumExp]:
    """A sweep over `offsets`, which all use one row of the tables."""
    row = operands.terms.over(offsets[:1]).map(lambda table: table[:, 0])
    plain = dataclasses.replace(operands, terms=OffsetTerms())
    if row.values is not None:
        plain = dataclasses.replace(plain, v=operands.v + row.values)
    out, lse = sweep(plain.with_keys_within(offsets))
    if row.keys is not None:
        lse += operands.scale * dot("bthd,hd->bth", operands.q, row.keys)
    if row.bias is not None:
        lse += row.bias
    return out, lse
