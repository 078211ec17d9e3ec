"""Su et al. (2021), RoFormer: Enhanced Transformer with Rotary Position Embedding."""

import dataclasses
import math
from typing import Annotated, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from relpos_jax.arrays import Keys, Queries
from relpos_jax.bearings import always_named
from relpos_jax.errors import RelposError
from relpos_jax.options import Checked, Count, Even, Positive, Rule
from relpos_jax.schemes.base import Context, Scheme, register_scheme
from relpos_jax.schemes.sinusoids import frequencies, sin_cos


@dataclasses.dataclass(frozen=True)
class Scaling(Checked):
    """Stretches RoPE over `factor` times the length. A mapping with these keys stands for it.

    `linear` (Chen et al. 2023) divides every frequency by `factor`. `yarn` (Peng et al. 2023) divides
    those that turn fewer than `beta_slow` times over the original length, keeps those that turn more
    than `beta_fast` times, blends the rest, and multiplies q and k by `attention_factor`, which is
    0.1 ln(factor) + 1 by default. The blend's ends are rounded outwards, as in Hugging Face's Llama.
    """

    type: Literal["linear", "yarn"]
    factor: Positive
    original_max_position_embeddings: Count | None = None
    beta_fast: Positive = always_named(32.0)
    beta_slow: Positive = always_named(1.0)
    attention_factor: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.type == "yarn" and self.original_max_position_embeddings is None:
            raise RelposError("YaRN needs original_max_position_embeddings, the length that was trained on.")
        if self.beta_fast < self.beta_slow:
            raise RelposError(f"beta_fast ({self.beta_fast}) must be at least beta_slow ({self.beta_slow}).")
        for field in dataclasses.fields(self)[2:]:
            if self.type == "linear" and getattr(self, field.name) != field.default:
                raise RelposError(f"{field.name} belongs to YaRN, and linear scaling would ignore it.")

    def stretch(self, f: np.ndarray, base: float) -> tuple[np.ndarray, float]:
        """The scaled frequencies, and the gain on q and k."""
        if (length := self.original_max_position_embeddings) is None:
            return f / self.factor, 1.0

        def pair_that_turns(times: float) -> float:
            return len(f) * math.log(length / (2 * math.pi * times)) / math.log(base)

        low = max(math.floor(pair_that_turns(self.beta_fast)), 0)
        high = min(math.ceil(pair_that_turns(self.beta_slow)), 2 * len(f) - 1)
        ramp = np.clip((np.arange(len(f)) - low) / ((high - low) or 1e-3), 0, 1)
        gain = self.attention_factor or 0.1 * math.log(max(self.factor, 1)) + 1
        return f * (1 - ramp) + f / self.factor * ramp, gain


@register_scheme("rope")
class RoPE(Scheme):
    """Rotates pairs of features by position x frequency, so that q_i . k_j depends on j - i alone.

        (a, b) -> (a cos(pos f_m) - b sin(pos f_m),  a sin(pos f_m) + b cos(pos f_m))
        f_m = base^(-2m / rotary_dim)

    Positions count from the oldest key in the call, so a long stream loses no precision.

    Attributes:
        rotary_dim: How many leading features are rotated. The default is all of them.
        interleaved: Whether pair m is features (2m, 2m + 1), as in GPT-J, and not
            (m, m + rotary_dim / 2), as in Llama and GPT-NeoX.
    """

    base: Annotated[float, Rule("above 1", lambda x: x > 1)] = 10000.0
    rotary_dim: Even | None = None
    interleaved: bool = False
    scaling: Scaling | None = None

    def transform(self, q: Queries, k: Keys, context: Context) -> tuple[Queries, Keys]:
        dim = self.rotary_dim or context.head_dim
        if dim % 2 or dim > context.head_dim:
            raise RelposError(f"rotary_dim must be even and at most the head size, {context.head_dim}, not {dim}.")
        f, gain = frequencies(dim, self.base), 1.0
        if self.scaling is not None:
            f, gain = self.scaling.stretch(f, self.base)
        table = [gain * x[:, None] for x in sin_cos(range(context.key_length), f)]

        def rotate(x: Array) -> Array:
            sin, cos = (each[-x.shape[1] :] for each in table)
            pair_axis, pairs = (-1, (-1, 2)) if self.interleaved else (-2, (2, -1))
            a, b = jnp.unstack(x[..., :dim].reshape(*x.shape[:-1], *pairs), axis=pair_axis)
            rotated = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=pair_axis)
            return jnp.concatenate([rotated.reshape(*x.shape[:-1], dim), x[..., dim:]], axis=-1)

        return rotate(q), rotate(k)
