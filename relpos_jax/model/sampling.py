"""Draws the next token from a model's logits."""

import dataclasses
from typing import Annotated, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from relpos_jax.options import Count, NonNegative, Positive, at_most, convert


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampling:
    """The options of `generate` that choose a token. As in transformers, the penalty acts first and `top_p` last.

    One that would do nothing is None. A program takes the other numbers as arguments, so it serves any values.
    """

    temperature: float | None
    top_k: int | None = dataclasses.field(metadata={"static": True})
    top_p: float | None
    repetition_penalty: float | None

    @classmethod
    def of(
        cls, temperature: float = 0.0, top_k: int | None = None, top_p: float = 1.0, repetition_penalty: float = 1.0
    ) -> Self:
        temperature, top_k = convert(temperature, NonNegative, "temperature"), convert(top_k, Count | None, "top_k")
        top_p = convert(top_p, Annotated[NonNegative, at_most(1)], "top_p")
        penalty = convert(repetition_penalty, Positive, "repetition_penalty")
        if temperature == 0:
            top_k, top_p = None, 1
        return cls(temperature or None, top_k, None if top_p == 1 else top_p, None if penalty == 1 else penalty)

    def draw(
        self, logits: Float[Array, "B V"], keys: Array | None, step: Array, is_in_the_text: Bool[Array, "B V"]
    ) -> Int[Array, "B"]:
        """Returns each row's token at this step. Each row has its own key, unless nothing is left to chance."""
        if (penalty := self.repetition_penalty) is not None:
            logits = jnp.where(is_in_the_text, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
        if self.temperature is None:
            return logits.argmax(-1).astype(jnp.int32)
        logits, ids = logits / self.temperature, None
        if self.top_k and self.top_k < logits.shape[-1]:
            logits, ids = jax.lax.top_k(logits, self.top_k)
        if self.top_p is not None:
            logits = jnp.where(_in_the_nucleus(jax.nn.softmax(logits), self.top_p), logits, -jnp.inf)
        assert keys is not None
        keys = jax.vmap(jax.random.fold_in, (0, None))(keys, step)
        drawn = jax.vmap(jax.random.categorical)(keys, logits).astype(jnp.int32)
        return drawn if ids is None else ids[jnp.arange(len(ids)), drawn]


def _in_the_nucleus(shares: Float[Array, "B V"], top_p: float) -> Bool[Array, "B V"]:
    """Marks the fewest likeliest tokens whose shares add up to `top_p`, and any that tie with the last of them.

    Sorting a vocabulary can take longer than the model does. So a bisection finds the least share that is kept,
    through its bits, which for a positive float rise with its value.
    """
    bits = jax.lax.bitcast_convert_type(shares.astype(jnp.float32), jnp.int32)

    def settle_a_bit(least: Int[Array, "B 1"], bit: Array) -> tuple[Array, None]:
        kept = jnp.where(bits >= least + bit, shares, 0).sum(-1, keepdims=True)
        return jnp.where((kept >= top_p) & (kept > 0), least + bit, least), None

    return bits >= jax.lax.scan(settle_a_bit, jnp.zeros_like(bits[:, :1]), 1 << jnp.arange(29, -1, -1, jnp.int32))[0]
