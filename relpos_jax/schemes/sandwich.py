"""Chi, Fan, Rudnicky and Ramadge (2023), Dissecting Transformer Length Extrapolation via Receptive Field Analysis."""

import numpy as np

from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.options import Even
from relpos_jax.schemes.base import Scheme, register_scheme
from relpos_jax.schemes.context import Context
from relpos_jax.schemes.sinusoids import frequencies, sin_cos


@register_scheme("sandwich")
class Sandwich(Scheme):
    """The product of the two positions' sinusoids, as a bias. It has no parameters.

    s_ij = scale * q_i . k_j + H / (8 (h + 1)) * sum_m cos((i - j) f_m)
    f_m  = 10000^(-2m / sinusoid_dim),    m = 0 .. sinusoid_dim / 2 - 1
    """

    sinusoid_dim: Even = 128

    def terms(self, context: Context) -> OffsetTerms:
        first, heads = context.first_offset, context.num_heads
        _, cos = sin_cos(range(first, first + len(context.offsets)), frequencies(self.sinusoid_dim))
        gains = (heads / (8 * np.arange(1, heads + 1))).astype(np.float32)
        return OffsetTerms(bias=cos.sum(-1) * gains[:, None], first_offset=first)
