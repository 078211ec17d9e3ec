"""The absolute baseline of Vaswani et al. (2017), Attention Is All You Need."""

import jax.numpy as jnp

from relpos_jax.arrays import Activations
from relpos_jax.schemes.base import Scheme, register_scheme
from relpos_jax.schemes.context import Context
from relpos_jax.schemes.sinusoids import frequencies, sin_cos


@register_scheme("sinusoidal")
class Sinusoidal(Scheme):
    """Adds sin(t f_m) to feature 2m of the embedding at position t, and cos(t f_m) to feature 2m + 1.

    Positions restart in each segment.

    Attributes:
        per_document: They also restart in each document, so that each of a row's packed problems starts at 0.
    """

    per_document: bool = False

    def embed(self, x: Activations, context: Context) -> Activations:
        _, length, width = x.shape
        waves = jnp.stack(sin_cos(range(length), frequencies(width)), axis=-1).reshape(length, -1)[:, :width]
        return x + (waves[context.keys_seen - 1] if self.per_document else waves)
