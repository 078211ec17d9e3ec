"""Draws the next token from a model's logits."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from relpos_jax.options import Checked, Count, NonNegative, Positive, at_most


@dataclasses.dataclass(frozen=True)
class Sampling(Checked):
    """The options of `generate` that choose a token. As in transformers, the penalty acts first and `top_p` last."""

    temperature: NonNegative = 0.0
    top_k: Count | None = None
    top_p: Annotated[NonNegative, at_most(1)] = 1.0
    repetition_penalty: Positive = 1.0

    def draw(self, logits: Float[Array, "B V"], key: Array, is_in_the_text: Bool[Array, "B V"]) -> Int[Array, "B"]:
        if (penalty := self.repetition_penalty) != 1:
            logits = jnp.where(is_in_the_text, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
        if self.temperature == 0:
            return logits.argmax(-1).astype(jnp.int32)
        count = min(self.top_k or logits.shape[-1], logits.shape[-1])
        if count == logits.shape[-1] and self.top_p == 1:
            return jax.random.categorical(key, logits / self.temperature).astype(jnp.int32)
        logits, ids = jax.lax.top_k(logits / self.temperature, count)
        if self.top_p < 1:
            shares = jax.nn.softmax(logits)
            is_needed = (shares.cumsum(-1) - shares < self.top_p).at[:, 0].set(True)
            logits = jnp.where(is_needed, logits, -jnp.inf)
        return ids[jnp.arange(len(ids)), jax.random.categorical(key, logits)]
