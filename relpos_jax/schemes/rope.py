"""Su et al. (2021), RoFormer: Enhanced Transformer with Rotary Position Embedding."""

from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from relpos_jax.arrays import Keys, Queries
from relpos_jax.errors import RelposError
from relpos_jax.options import NOT_EMPTY, Even, Natural, Rule
from relpos_jax.schemes.base import Scheme, register_scheme
from relpos_jax.schemes.context import Context
from relpos_jax.schemes.scaling import Scaling
from relpos_jax.schemes.sinusoids import Frequencies, frequencies, sin_cos, sin_cos_at

Angles = Float[Array, "*#B S F"]


@register_scheme("rope")
class RoPE(Scheme):
    """Rotates pairs of features by position x frequency, so that q_i . k_j depends on j - i alone.

        (a, b) -> (a cos(pos f_m) - b sin(pos f_m),  a sin(pos f_m) + b cos(pos f_m))
        f_m = base^(-2m / rotary_dim)

    Angles are exact at any position, so a long stream loses nothing.

    Attributes:
        rotary_dim: How many leading features are rotated. The default is all of them.
        interleaved: Whether pair m is features (2m, 2m + 1), as in GPT-J, and not
            (m, m + rotary_dim / 2), as in Llama and GPT-NeoX.
        scaling: One that depends on the length follows `context.most_keys`.
        sections: M-RoPE (Wang et al. 2024) gives a token a position on each of several axes, such as time, height and
            width. These are the numbers of pairs that turn by each.
    """

    _is_rotary = True

    base: Annotated[float, Rule("above 1", lambda x: x > 1)] = 10000.0
    rotary_dim: Even | None = None
    interleaved: bool = False
    scaling: Scaling | None = None
    sections: Annotated[tuple[Natural, ...], NOT_EMPTY] | None = None

    @nn.nowrap
    def rope_scaling(self) -> Scaling | None:
        return self.scaling

    def transform(self, q: Queries, k: Keys, context: Context) -> tuple[Queries, Keys]:
        f, gain = pair_frequencies(self, context)
        sin, cos = (gain * x for x in rotations(self, context, f))
        return rotate(q, sin, cos, self.interleaved), rotate(k, sin, cos, self.interleaved)


def pair_frequencies(rope: RoPE, context: Context) -> tuple[Frequencies, float]:
    """Returns each pair's frequency, and the gain that a scaling puts on q and k."""
    dim = rope.rotary_dim or context.head_dim
    if dim % 2 or dim > context.head_dim:
        raise RelposError(f"rotary_dim must be even and at most the head size, {context.head_dim}, not {dim}.")
    if rope.sections and sum(rope.sections) != dim // 2:
        raise RelposError(f"sections must add up to the {dim // 2} rotated pairs, not to {sum(rope.sections)}.")
    f = frequencies(dim, rope.base)
    if rope.scaling is None:
        return f, 1.0
    return rope.scaling.stretch(f, rope.base, context.most_keys if rope.scaling.follows_the_length else 0)


def pair_positions(rope: RoPE, context: Context) -> Int[Array, "#B S #F"]:
    """Returns the position by which each pair of each key turns. Only differences matter, so an index will do."""
    if not context.has_given_positions:
        return jnp.arange(context.key_length)[None, :, None]
    positions = context.positions
    if positions.ndim == 2:
        return positions[..., None]
    if len(rope.sections or ()) != positions.shape[2]:
        raise RelposError(f"positions has {positions.shape[2]} axes, so the scheme needs as many sections.")
    return positions[..., np.repeat(np.arange(positions.shape[2]), rope.sections or ())]


def rotations(rope: RoPE, context: Context, f: Frequencies, less: int = 0) -> tuple[Angles, Angles]:
    """Returns sin and cos of (position - `less`) x f for each key."""
    if context.has_given_positions:
        return sin_cos_at(pair_positions(rope, context) - less, f)
    if isinstance(f, jax.Array):  # These angles are float32, so they count from each document's start.
        return sin_cos_at(context.positions[..., None] - less, f)
    return sin_cos(range(-less, context.key_length - less), f)


def rotate(x: Keys, sin: Angles, cos: Angles, interleaved: bool) -> Keys:
    """Rotates the first F pairs of features, by the last rows of the tables."""
    sin, cos = (each[..., -x.shape[1] :, None, :] for each in (sin, cos))
    dim = 2 * sin.shape[-1]
    pair_axis, pairs = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    a, b = jnp.unstack(x[..., :dim].reshape(*x.shape[:-1], *pairs), axis=pair_axis)
    rotated = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=pair_axis)
    return jnp.concatenate([rotated.reshape(*x.shape[:-1], dim), x[..., dim:]], axis=-1)
