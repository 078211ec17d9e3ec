"""Chi, Fan, Ramadge and Rudnicky (2022), KERPLE: Kernelized Relative Positional Embedding for Length Extrapolation."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.schemes.base import Scheme, register_scheme
from relpos_jax.schemes.context import Context


@register_scheme("kerple")
class KERPLE(Scheme):
    """A learned penalty that grows with the distance d = |i - j|.

        log:    s_ij = scale * q_i . k_j - amplitude[h] * ln(1 + rate[h] * d)
        power:  s_ij = scale * q_i . k_j - amplitude[h] * d ^ exponent[h]

    Each parameter counts as at least 0.01, and `exponent` as at most 2. The layers share them all, unless
    `shared` says otherwise.
    """

    kernel: Literal["log", "power"] = "log"
    shared: tuple[str, ...] = ("*",)

    @nn.compact
    def terms(self, context: Context) -> OffsetTerms:
        def parameter(name: str, drawn_below: float, most: float = jnp.inf) -> Float[Array, "H 1"]:
            x = self.param(name, nn.initializers.uniform(drawn_below), (context.num_heads,))[:, None]
            value = jax.lax.stop_gradient(x)
            return jnp.clip(value, 0.01, most) + (x - value)  # One that has passed a limit can still come back.

        d = jnp.asarray(abs(context.offsets), jnp.float32)
        if self.kernel == "log":
            penalty = parameter("amplitude", 2) * jnp.log1p(parameter("rate", 1) * d)
        else:
            penalty = parameter("amplitude", 1) * d ** parameter("exponent", 2, most=2)
        return OffsetTerms(bias=-penalty, first_offset=context.first_offset)
