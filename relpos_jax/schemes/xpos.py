"""Sun et al. (2023), A Length-Extrapolatable Transformer."""

import math
from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from relpos_jax.arrays import Keys, Queries
from relpos_jax.errors import RelposError
from relpos_jax.options import Rule
from relpos_jax.schemes.base import register_scheme
from relpos_jax.schemes.context import Context
from relpos_jax.schemes.rope import RoPE, pair_frequencies, pair_positions, rotate, rotations


@register_scheme("xpos")
class XPos(RoPE):
    """RoPE in which each pair's share of the score decays with the distance, the fastest pair's most.

        z_m  = (2m / rotary_dim + 0.4) / 1.4
        s_ij = scale * sum_m z_m^((i - j) / decay_length) * pair_m(rotate(q_i, i)) . pair_m(rotate(k_j, j))

    q_i is multiplied by z^((i - o) / decay_length), and k_j divided by z^((j - o) / decay_length). The origin o
    cancels. It is the middle query, so that a far key only underflows, and just the queries must be few enough.
    """

    needs_causal_mask = True

    interleaved: bool = True
    decay_length: Annotated[float, Rule("at least 1", lambda x: x >= 1)] = 512.0

    @nn.nowrap
    def most_queries(self, dtype: DTypeLike) -> int:
        """No factor passes 2^40, or 2^5 in float16, which leaves room for the numbers that it multiplies."""
        most_bits = min(jnp.finfo(dtype).maxexp, 128) * 5 / 16
        return int(2 * most_bits * self.decay_length / math.log2(1.4 / 0.4))

    def transform(self, q: Queries, k: Keys, context: Context) -> tuple[Queries, Keys]:
        queries = context.query_length
        if queries > (most := self.most_queries(q.dtype)):
            raise RelposError(f"XPos overflows past {most:,} queries. A scheme that calls it needs its most_queries.")
        f, gain = pair_frequencies(self, context)
        sin, cos = (gain * x for x in rotations(self, context, f))
        z = (np.arange(f.shape[-1]) / f.shape[-1] + 0.4) / 1.4
        positions = pair_positions(self, context)
        log_decay = (positions - positions[:, -1 - queries // 2, None]) * (np.log(z) / self.decay_length)
        of_q, of_k = jnp.exp(log_decay[:, -queries:]), jnp.exp(-log_decay)
        q = rotate(q, of_q * sin[..., -queries:, :], of_q * cos[..., -queries:, :], self.interleaved)
        return q, rotate(k, of_k * sin, of_k * cos, self.interleaved)
