"""Li et al. (2024), Functional Interpolation for Relative Positions Improves Long Context Transformers."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from relpos_jax.arrays import dot
from relpos_jax.attention.rewrite import Strip
from relpos_jax.options import Count, Positive
from relpos_jax.schemes.base import Scheme, register_scheme
from relpos_jax.schemes.context import Context


@register_scheme("fire")
class FIRE(Scheme):
    """A small network of the distance, as a share of how far back the query could look.

        psi(n) = ln(1 + |rate * n|)
        u      = psi(i - j) / (psi(max(i, |threshold_gain * threshold|)) + 1e-6)
        s_ij   = scale * q_i . k_j + relu(u * hidden_proj + hidden_bias) . output_proj[:, h]

    Unless positions are given, i is the number of keys that the query sees, less one.
    """

    needs_causal_mask = True

    hidden_dim: Count = 32
    threshold: Positive = 512.0

    @nn.compact
    def rewrite_scores(self, strip: Strip, context: Context) -> Array:
        width = self.hidden_dim
        rate = self.param("rate", nn.initializers.constant(0.1), ())
        threshold_gain = self.param("threshold_gain", nn.initializers.ones, ())
        spread = nn.initializers.normal(3**-0.5)  # That of a layer with one input, in PyTorch.
        hidden_proj, hidden_bias = (self.param(name, spread, (width,)) for name in ("hidden_proj", "hidden_bias"))
        output_proj = self.param("output_proj", nn.initializers.lecun_normal(), (width, context.num_heads))

        def psi(n: Array) -> Array:
            return jnp.log1p(abs(rate * n))

        i = context.query_positions if context.has_given_positions else context.keys_seen - 1
        reach = jnp.maximum(i, abs(threshold_gain * self.threshold))
        u = psi(strip.offsets) / (psi(reach)[..., None] + 1e-6)

        # The network is a line between two of its kinks. In that form, no gradient has a value for each hidden unit.
        is_active = (hidden_proj[:, None, None, None] * u + hidden_bias[:, None, None, None] > 0).astype(u.dtype)
        slope, intercept = (dot("hw,wbts->hbts", output_proj.T * x, is_active) for x in (hidden_proj, hidden_bias))
        for_each_head = jnp.stack([u] * context.num_heads)  # The gradient of a broadcast is a slow sum on a CPU.
        return strip.scores + (slope * for_each_head + intercept).swapaxes(0, 1)
