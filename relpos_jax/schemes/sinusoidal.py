"""The absolute baseline of Vaswani et al. (2017), Attention Is All You Need."""

import flax.linen as nn
import jax.numpy as jnp

from relpos_jax.arrays import Activations
from relpos_jax.options import Positive
from relpos_jax.schemes.base import Scheme, register_scheme
from relpos_jax.schemes.context import Context
from relpos_jax.schemes.sinusoids import frequencies, sin_cos


@register_scheme("sinusoidal")
class Sinusoidal(Scheme):
    """Adds sin(t f_m) to feature 2m of the embedding at position t, and cos(t f_m) to feature 2m + 1.

    Positions restart in each segment.

    Attributes:
        per_document: They also restart in each document, so that each of a row's packed problems starts at 0.
        amplitude: Multiplies the sinusoids. At 1 they drown embeddings that are not scaled up.
    """

    per_document: bool = False
    amplitude: Positive = 1.0

    @classmethod
    def training_defaults(cls, embedding_size: float) -> dict[str, object]:
        return {"per_document": True, "amplitude": embedding_size}

    @nn.nowrap
    def restarts_in_each_document(self) -> bool:
        return self.per_document

    def embed(self, x: Activations, context: Context) -> Activations:
        _, length, width = x.shape
        waves = jnp.stack(sin_cos(range(length), frequencies(width)), axis=-1).reshape(length, -1)[:, :width]
        return x + self.amplitude * (waves[context.keys_seen - 1] if self.per_document else waves)
