"""Su (2023), Rectified Rotary Position Embeddings."""

import math
from typing import Annotated

import jax.numpy as jnp

from relpos_jax.arrays import Keys, Queries
from relpos_jax.attention.operands import FarPairs
from relpos_jax.options import Count, Positive, Rule
from relpos_jax.schemes.base import register_scheme
from relpos_jax.schemes.context import Context
from relpos_jax.schemes.rope import RoPE, pair_frequencies, rotate, rotations


@register_scheme("rerope")
class ReRoPE(RoPE):
    """RoPE whose distance d = i - j stops growing at w = `max_distance`, or grows more slowly.

        n    = d if d < w else w + (d - w) / leak_factor
        g    = max(1, ln(keys seen) / ln(log_length))
        s_ij = scale * g * rotate(q_i, n) . k_j

    With no `leak_factor` n stops at w, and with no `log_length` g is 1. It can replace a trained RoPE.
    """

    needs_causal_mask = True
    stands_in_for = "rope"

    max_distance: Count = 512
    leak_factor: Positive | None = None
    log_length: Annotated[int, Rule("at least 2", lambda x: x >= 2)] | None = None

    def transform(self, q: Queries, k: Keys, context: Context) -> tuple[Queries, Keys]:
        q, k = super().transform(q, k, context)
        if self.log_length is not None:
            g = jnp.log(jnp.maximum(context.keys_seen, self.log_length)) / math.log(self.log_length)
            q *= g[:, :, None, None]
        return q, k

    def transform_far(self, q: Queries, k: Keys, context: Context) -> FarPairs:
        """q and k are already d apart, so far pairs are turned back by d - n = (d - w) * (1 - 1 / leak_factor)."""
        w, (f, _) = self.max_distance, pair_frequencies(self, context)
        back = -f * (1 - 1 / (self.leak_factor or math.inf))
        q = rotate(q, *rotations(self, context, back, less=w), self.interleaved)
        k = rotate(k, *rotations(self, context, back), self.interleaved)
        return FarPairs(q, k, distance=w)
