"""Attention in three parts: keys before a table's first offset, within the table, and after its last.

Past a table's end each term is one constant row, which moves out of the softmax. Those parts are
plain attention, and only the keys near the diagonal pay for a skew. Every tiled backend supplies
one function, a `Sweep`, and gets the rest, gradients included, from here.
"""

from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.arrays import Keys, Queries, dot
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.terms import OffsetTerms

LogSumExp = Float[Array, "B T H"]

# The log-sum-exp of no keys. It is finite so that differences of two of them are not NaN.
EMPTY = -1e30


class Sweep(Protocol):
    """Attention over the keys that `mask` admits, and each query's float32 log-sum-exp of its scores.

    Both results carry gradients. A query that sees no key gives zeros and `EMPTY`.
    """

    def __call__(
        self, q: Queries, k: Keys, v: Keys, terms: OffsetTerms, mask: Mask, dropout: Dropout | None, scale: float
    ) -> tuple[Queries, LogSumExp]: ...


def attend_in_parts(
    sweep: Sweep,
    min_keys: int,
    q: Queries,
    k: Keys,
    v: Keys,
    terms: OffsetTerms,
    mask: Mask,
    dropout: Dropout | None,
    scale: float,
) -> Queries:
    """The formula, by one to three calls of `sweep`.

    Args:
        min_keys: How many offsets must lie past an end of the table to be worth a sweep of their own.
    """
    table, visible = terms.offsets, mask.offsets
    before, after = range(visible.start, table.start), range(table.stop, visible.stop)
    far = [part for part in (before, after) if table and len(part) >= min_keys]
    if not far:
        return sweep(q, k, v, terms, mask, dropout, scale)[0].astype(v.dtype)

    near = range((table if before in far else visible).start, (table if after in far else visible).stop)
    out, lse = sweep(q, k, v, terms, mask.within(near), dropout, scale)
    for offsets in far:
        end = terms.over(offsets[:1]).map(lambda table: table[:, 0])
        shifted = v if end.values is None else v + end.values
        far_out, far_lse = sweep(q, k, shifted, OffsetTerms(), mask.within(offsets), dropout, scale)
        if end.keys is not None:
            far_lse += scale * dot("bthd,hd->bth", q, end.keys)
        if end.bias is not None:
            far_lse += end.bias
        out, lse = out + jax.nn.sigmoid(far_lse - lse)[..., None] * (far_out - out), jnp.logaddexp(lse, far_lse)
    return out.astype(v.dtype)
