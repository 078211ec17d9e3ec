"""The language-modelling loss."""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.arrays import Logits, Tokens


def token_losses(logits: Logits, targets: Tokens) -> Float[Array, "B T"]:
    """Each target's cross-entropy, in nats. It picks by a mask, because a gather's gradient is a slow scatter."""
    chex.assert_shape(targets, logits.shape[:-1])
    picked = jnp.where(jnp.arange(logits.shape[-1]) == targets[..., None], logits, 0).sum(-1)
    return jax.nn.logsumexp(logits, axis=-1) - picked
