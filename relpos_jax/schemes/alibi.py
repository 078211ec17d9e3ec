"""Press, Smith and Lewis (2022), Train Short, Test Long: Attention with Linear Biases."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError
from relpos_jax.options import NonNegative
from relpos_jax.schemes.base import Scheme, register_scheme
from relpos_jax.schemes.context import Context


@register_scheme("alibi")
class ALiBi(Scheme):
    """A penalty that grows linearly with distance, in both directions, and is not scaled.

        s_ij = scale * q_i . k_j - slopes[h] * |i - j|

    Attributes:
        slopes: One for each head. The default is `paper_slopes`.
        learned: Whether to train the slopes from those values. The parameter is `log_slopes`, so
            they stay positive.
    """

    slopes: tuple[NonNegative, ...] | None = None
    learned: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.learned and 0 in (self.slopes or ()):
            raise RelposError("Learned slopes must start above 0.")

    @nn.compact
    def terms(self, context: Context) -> OffsetTerms:
        slopes = jnp.array(paper_slopes(context.num_heads) if self.slopes is None else self.slopes, jnp.float32)
        if len(slopes) != context.num_heads:
            raise RelposError(f"slopes has {len(slopes)} entries, but there are {context.num_heads} heads.")
        if self.learned:
            slopes = jnp.exp(self.param("log_slopes", lambda _: jnp.log(slopes)))
        return OffsetTerms(bias=-slopes[:, None] * abs(context.offsets), first_offset=context.first_offset)


def paper_slopes(num_heads: int) -> Float[np.ndarray, "H"]:
    """The first P heads, P a power of two, get 2^(-8h/P). The rest get every other slope of 2P heads.

    This is the rule of the authors' code, BLOOM and MPT.
    """
    p = 1 << (num_heads.bit_length() - 1)
    steps = np.concatenate([np.arange(1, p + 1), np.arange(num_heads - p) + 0.5])
    return 2.0 ** (-8 * steps / p)
