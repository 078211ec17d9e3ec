"""The model's last product, and the language-modelling loss, which never holds all the logits."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from relpos_jax.arrays import Activations, Logits, Tokens, ceil_div, pad_length
from relpos_jax.attention.sharding import platform
from relpos_jax.model.linear import match_rows

# On each device, at a time: 32 MiB. An accelerator needs larger products, since each reads all the weights.
MOST_LOGITS = 1 << 23
_TIMES_AS_MANY = {"tpu": 4, "gpu": 16}


class TokenLosses(NamedTuple):
    """Each target's cross-entropy in nats, and whether it was the model's first choice."""

    nats: Float[Array, "B T"]
    correct: Bool[Array, "B T"]


class Readout(NamedTuple):
    """The last activations, and the weights that turn them into logits. With no weights, they are the logits."""

    x: Activations
    unembedding: Float[Array, "V E"] | None
    bias: Float[Array, "V"] | None

    def logits(self) -> Logits:
        logits = self.x if self.unembedding is None else match_rows(self.x, self.unembedding)
        return logits if self.bias is None else logits + self.bias

    def losses(self, targets: Tokens) -> TokenLosses:
        """Scores a few tokens at a time. The backward pass makes their logits again."""
        if self.unembedding is None:
            return _losses(self.x, targets)
        batch, length = targets.shape
        most = MOST_LOGITS * _TIMES_AS_MANY.get(platform(), 1) * max(jax.sharding.get_abstract_mesh().size, 1)
        count = min(ceil_div(targets.size * len(self.unembedding), most), length)
        if count == 1:
            return _losses(self.logits(), targets)
        size = ceil_div(length, count)

        def cut(x: Array) -> Array:
            return pad_length(x, count * size).reshape(batch, count, size, *x.shape[2:]).swapaxes(0, 1)

        @jax.checkpoint
        def losses_of_some(some: tuple[Activations, Tokens]) -> TokenLosses:
            x, targets = some
            return _losses(self._replace(x=x).logits(), targets)

        found = jax.lax.map(losses_of_some, (cut(self.x), cut(jnp.asarray(targets))))
        return TokenLosses._make(x.swapaxes(0, 1).reshape(batch, -1)[:, :length] for x in found)


def _losses(logits: Logits, targets: Tokens) -> TokenLosses:
    return TokenLosses(cross_entropy(logits, targets), _first_choice(logits) == targets)


def _first_choice(logits: Logits) -> Tokens:
    """Finds the `argmax`, which XLA does not vectorize on a CPU. There it took a tenth of scoring with SmolLM2."""
    size = logits.shape[-1]
    return jnp.where(logits == logits.max(-1, keepdims=True), jnp.arange(size), size).min(-1)


def cross_entropy(logits: Logits, targets: Tokens) -> Float[Array, "B T"]:
    """Returns each target's cross-entropy, in nats. It is NaN for a target outside the vocabulary.

    It picks by a mask, because a gather's gradient is a slow scatter.
    """
    chex.assert_shape(targets, logits.shape[:-1])
    size = logits.shape[-1]
    picked = jnp.where(jnp.arange(size) == targets[..., None], logits, 0).sum(-1)
    return jnp.where((targets >= 0) & (targets < size), jax.nn.logsumexp(logits, axis=-1) - picked, jnp.nan)
