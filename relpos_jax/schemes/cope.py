"""Golovneva, Wang, Weston and Sukhbaatar (2024), Contextual Position Encoding: Learning to Count What's Important."""

from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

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
        n = jnp.minimum(jax.lax.cumsum(gates, axis=3, reverse=True), self.num_positions - 1)

        by_row = dot("bthd,pd->bhtp", strip.q, key_table.astype(strip.q.dtype))
        if self.scale_table:
            by_row *= context.scale
        rise = jnp.diff(by_row, append=by_row[..., -1:])
        row = n.astype(jnp.int32)
        at_row, rise = (jnp.take_along_axis(x, row, axis=3, mode="clip") for x in (by_row, rise))
        return strip.scores + at_row + (n - row) * rise
