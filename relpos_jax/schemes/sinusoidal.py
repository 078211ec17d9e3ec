"""The absolute baseline of Vaswani et al. (2017), Attention Is All You Need."""

import flax.linen as nn
import jax.numpy as jnp

from relpos_jax.arrays import Activations
from relpos_jax.options import Count, Positive
from relpos_jax.schemes.absolute import positions
from relpos_jax.schemes.base import Scheme, register_scheme
from relpos_jax.schemes.context import Context
from relpos_jax.schemes.sinusoids import frequencies, sin_cos, sin_cos_at


@register_scheme("sinusoidal")
class Sinusoidal(Scheme):
    """Adds sin(t f_m) to feature 2m of the embedding at position t, and cos(t f_m) to feature 2m + 1.

    Positions restart in each segment.

    Attributes:
        per_document: They also restart in each document, so that each of a row's packed problems starts at 0.
        amplitude: Multiplies the sinusoids. At 1 they drown embeddings that are not scaled up.
        random_offsets_within: In training, positions start at a random one, such that they all stay below this.
            So short texts train far positions, as in Kiyono et al. (2021). Evaluation starts at 0.
    """

    per_document: bool = False
    amplitude: Positive = 1.0
    random_offsets_within: Count | None = None

    @classmethod
    def training_defaults(cls, embedding_size: float) -> dict[str, object]:
        return {"per_document": True, "amplitude": embedding_size}

    @nn.nowrap
    def restarts_in_each_document(self) -> bool:
        return self.per_document

    @nn.nowrap
    def trained_positions(self, length: int) -> int:
        return self.random_offsets_within or length

    def embed(self, x: Activations, context: Context) -> Activations:
        _, length, width = x.shape
        places, f = positions(context, length, self.per_document, self.random_offsets_within), frequencies(width)
        if context.has_given_positions:
            sin, cos = sin_cos_at(places[..., None], f)
        else:
            sin, cos = (each[places] for each in sin_cos(range(max(length, self.random_offsets_within or 0)), f))
        return x + self.amplitude * jnp.stack([sin, cos], axis=-1).reshape(*places.shape, -1)[..., :width]
