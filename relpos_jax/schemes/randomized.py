"""Ruoss et al. (2023), Randomized Positional Encodings Boost Length Generalization of Transformers."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from relpos_jax.arrays import Keys, Queries
from relpos_jax.errors import RelposError
from relpos_jax.options import Count
from relpos_jax.schemes.base import register_scheme
from relpos_jax.schemes.context import Context
from relpos_jax.schemes.rope import RoPE, pair_frequencies, rotate
from relpos_jax.schemes.sinusoids import sin_cos_at


@register_scheme("randomized")
class RandomizedPositions(RoPE):
    """RoPE at a random rising choice of positions, so that short training meets long distances.

        p    = sorted(S of the numbers below max_length, drawn without replacement)
        s_ij = scale * rotate(q_i, p_i) . rotate(k_j, p_j)

    All rows and layers share one draw. Training draws anew in each call, and evaluation always makes the same draw.
    """

    allows_memory = False

    max_length: Count = 2048

    @nn.nowrap
    def longest_segment(self, trained: int) -> int:
        return self.max_length

    def transform(self, q: Queries, k: Keys, context: Context) -> tuple[Queries, Keys]:
        keys = context.key_length
        if context.causal and keys > context.query_length:
            raise RelposError("'randomized' draws positions for each call, so it cannot have memory.")
        if keys > self.max_length:
            raise RelposError(f"'randomized' has max_length = {self.max_length} positions, short of {keys} tokens.")
        p = jnp.sort(jax.random.choice(context.random_key, self.max_length, (keys,), replace=False))
        f, gain = pair_frequencies(self, context)
        sin, cos = (gain * x for x in sin_cos_at(p[:, None], f))
        return rotate(q, sin, cos, self.interleaved), rotate(k, sin, cos, self.interleaved)
