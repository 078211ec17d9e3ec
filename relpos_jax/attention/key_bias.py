"""A `KeyBias` gives each key a bias, which may depend on the data."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.arrays import at_least_float32

ByToken = Float[Array, "B S H"]


class KeyBias(NamedTuple):
    """Adds (key[j] - query[i]) + rest[j] to the score of query i and key j, in float32.

    Make one with `of` or `between`. Only `key` changes a weight. The other two keep rounding out of a long sum:
    `query` cancels what is large in it, in the gradient too, and `rest` is what float32 lost. It has no gradient.
    """

    key: ByToken
    query: Float[Array, "B T H"]
    rest: ByToken

    @classmethod
    def of(cls, bias: ByToken) -> Self:
        """Adds bias[j] to every score of key j."""
        return cls(bias, jnp.zeros_like(bias), jnp.zeros_like(bias))

    @classmethod
    def between(cls, steps: ByToken) -> Self:
        """Adds the sum of steps[l] over l = j + 1 .. i, as exactly at any length as if each sum were made alone."""
        steps = at_least_float32(steps)

        def sum_of_later(x: ByToken) -> ByToken:
            return jnp.pad(jax.lax.cumsum(x[:, 1:], axis=1, reverse=True), ((0, 0), (0, 1), (0, 0)))

        # Two neighbouring sums differ exactly by what was really added, which shows what each step lost.
        sums = sum_of_later(steps)
        lost = steps - (jnp.roll(sums, 1, axis=1) - sums)
        return cls(sums, sums, jax.lax.stop_gradient(sum_of_later(lost)))

    def for_the_last(self, query_length: int) -> Self:
        """Keeps the queries' side for the last tokens alone. Until then, every token counts as a query."""
        return self._replace(query=self.query[:, -query_length:])

    def dense(self) -> Float[Array, "B H T S"]:
        key, query, rest = (x.swapaxes(1, 2) for x in self)
        return (key[:, :, None] - query[..., None]) + jax.lax.stop_gradient(rest)[:, :, None]
