"""KERPLE's logarithmic bias (Chi et al. 2022), written outside the package.

It has other parameters than the built-in `kerple`, and replaces that wherever it is imported. Runs that were trained
with this file need it to open.
"""

import flax.linen as nn
import jax.numpy as jnp

import relpos_jax as rp


@rp.register_scheme("kerple")
class Kerple(rp.Scheme):
    """s_ij = scale * q_i . k_j - a[h] * log(1 + b[h] * |i - j|), with a and b positive."""

    @nn.compact
    def terms(self, context: rp.Context) -> rp.OffsetTerms:
        a = jnp.exp(self.param("log_a", nn.initializers.zeros, (context.num_heads, 1)))
        b = jnp.exp(self.param("log_b", nn.initializers.normal(1.0), (context.num_heads, 1)))
        bias = -a * jnp.log1p(b * abs(context.offsets))
        return rp.OffsetTerms(bias=bias, first_offset=context.first_offset)
