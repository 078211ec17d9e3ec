"""No position encoding."""

from relpos_jax.schemes.base import Scheme, register_scheme


@register_scheme("none")
class NoPositions(Scheme):
    """s_ij = scale * q_i . k_j. A causal model can still infer order from the mask."""
