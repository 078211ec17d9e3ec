"""Golovneva, Wang, Weston and Sukhbaatar (2024), Contextual Position Encoding: Learning to Count What's Important."""

from typing import Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.arrays import dot
from relpos_jax.attention.rewrite import Strip
from relpos_jax.options import Count
from relpos_jax.schemes.base import Scheme, register_scheme
from relpos_jax.schemes.context import Context


@register_scheme("cope")
class CoPE(Scheme):
    """The distance counts only the keys that the query finds to matter, and so need not be whole.

        n    = min(sum of sigmoid(scale * q_i . k_l) over the keys l = j .. i that i sees,  num_positions - 1)
        s_ij = scale * q_i . (k_j + key_table[n])

    `key_table` is [num_positions, D], starts at zero, and is interpolated between rows.

    Attributes:
        scale_table: Whether `scale` applies to the table's term, as in the authors' code.
    """

    needs_causal_mask = True

    num_positions: Count = 64
    scale_table: bool = True

    @nn.nowrap
    def resized(self, name: str, trained: Self, old: Array, drawn: Array) -> Array:
        """Each distance starts with the vector that it had."""
        return old[jnp.minimum(jnp.arange(len(drawn)), len(old) - 1)]

    @nn.compact
    def rewrite_scores(self, strip: Strip, context: Context) -> Array:
        key_table = self.param("key_table", nn.initializers.zeros, (self.num_positions, context.head_dim))
        gates = jnp.where(strip.seen[:, None], nn.sigmoid(strip.scores), 0)
        n = jnp.minimum(_sums_to_the_end(gates), self.num_positions - 1)

        by_row = dot("bthd,pd->bhtp", strip.q, key_table.astype(strip.q.dtype))
        if self.scale_table:
            by_row *= context.scale
        return strip.scores + _interpolate(by_row, n)


def _sums_to_the_end(x: Float[Array, "*rows s"], block: int = 32) -> Float[Array, "*rows s"]:
    """Computes a reversed `cumsum` as products with a triangle of ones, which are several times as fast."""
    length = x.shape[-1]
    if length <= block:
        return dot("...l,lj->...j", x, jnp.tri(length, dtype=x.dtype))
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -length % block)])
    within_blocks = _sums_to_the_end(padded.reshape(*x.shape[:-1], -1, block))
    totals = within_blocks[..., 0]
    of_later_blocks = _sums_to_the_end(jnp.zeros_like(totals).at[..., :-1].set(totals[..., 1:]))
    return (within_blocks + of_later_blocks[..., None]).reshape(padded.shape)[..., :length]


def _interpolate(table: Float[Array, "*rows P"], n: Float[Array, "*rows s"]) -> Float[Array, "*rows s"]:
    """Reads each row's table at n. Lookups are most of the cost, so one fetches an entry and the rise to the next."""
    entries = jnp.stack([table, jnp.diff(table, append=table[..., -1:])], axis=-1).reshape(-1, 2)
    whole, first_of_row = n.astype(jnp.int32), jnp.arange(0, table.size, table.shape[-1]).reshape(*n.shape[:-1], 1)
    found = entries.at[first_of_row + whole].get(mode="clip", wrap_negative_indices=False)
    return found[..., 0] + (n - whole) * found[..., 1]
