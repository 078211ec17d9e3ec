"""Su et al. (2021), RoFormer: Enhanced Transformer with Rotary Position Embedding."""

from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from relpos_jax.arrays import Keys, Queries
from relpos_jax.errors import RelposError
from relpos_jax.options import Even, Rule
from relpos_jax.schemes.base import Scheme, register_scheme
from relpos_jax.schemes.context import Context
from relpos_jax.schemes.scaling import Scaling
from relpos_jax.schemes.sinusoids import Frequencies, frequencies, sin_cos, traced_sin_cos


@register_scheme("rope")
class RoPE(Scheme):
    """Rotates pairs of features by position x frequency, so that q_i . k_j depends on j - i alone.

        (a, b) -> (a cos(pos f_m) - b sin(pos f_m),  a sin(pos f_m) + b cos(pos f_m))
        f_m = base^(-2m / rotary_dim)

    Positions count from the oldest key in the call. Angles are exact at any position, so a long stream loses nothing.

    Attributes:
        rotary_dim: How many leading features are rotated. The default is all of them.
        interleaved: Whether pair m is features (2m, 2m + 1), as in GPT-J, and not
            (m, m + rotary_dim / 2), as in Llama and GPT-NeoX.
        scaling: One that depends on the length follows the window or, with none, the number of keys in the call.
    """

    base: Annotated[float, Rule("above 1", lambda x: x > 1)] = 10000.0
    rotary_dim: Even | None = None
    interleaved: bool = False
    scaling: Scaling | None = None

    @nn.nowrap
    def rope_scaling(self) -> Scaling | None:
        return self.scaling

    def transform(self, q: Queries, k: Keys, context: Context) -> tuple[Queries, Keys]:
        f, gain = pair_frequencies(self, context)
        sin, cos = (gain * x for x in sin_cos(range(context.key_length), f))
        return rotate(q, sin, cos, self.interleaved), rotate(k, sin, cos, self.interleaved)

    def _rotate_from(self, x: Keys, position: Int[Array, ""], context: Context) -> Keys:
        """`transform` for tokens that start at a traced position, so that a stream rotates each key once."""
        f, gain = pair_frequencies(self, context)
        sin, cos = (gain * each for each in traced_sin_cos(position + jnp.arange(x.shape[1]), f))
        return rotate(x, sin, cos, self.interleaved)


def pair_frequencies(rope: RoPE, context: Context) -> tuple[Frequencies, float]:
    """And the gain that a scaling puts on q and k."""
    dim = rope.rotary_dim or context.head_dim
    if dim % 2 or dim > context.head_dim:
        raise RelposError(f"rotary_dim must be even and at most the head size, {context.head_dim}, not {dim}.")
    f = frequencies(dim, rope.base)
    if rope.scaling is None:
        return f, 1.0
    return rope.scaling.stretch(f, rope.base, context.most_keys)


def rotate(x: Keys, sin: Float[Array, "N F"], cos: Float[Array, "N F"], interleaved: bool) -> Keys:
    """The first F pairs of features, by the last rows of the tables."""
    sin, cos = (each[-x.shape[1] :, None] for each in (sin, cos))
    dim = 2 * sin.shape[-1]
    pair_axis, pairs = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    a, b = jnp.unstack(x[..., :dim].reshape(*x.shape[:-1], *pairs), axis=pair_axis)
    rotated = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=pair_axis)
    return jnp.concatenate([rotated.reshape(*x.shape[:-1], dim), x[..., dim:]], axis=-1)
