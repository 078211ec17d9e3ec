"""The absolute baseline of GPT and BERT: a learned vector for each position."""

from typing import Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from relpos_jax.arrays import Activations
from relpos_jax.errors import RelposError
from relpos_jax.options import Count
from relpos_jax.schemes.absolute import positions
from relpos_jax.schemes.base import Scheme, register_scheme
from relpos_jax.schemes.context import Context


@register_scheme("learned")
class Learned(Scheme):
    """Adds `position_table[t]` to the embedding at position t. Positions restart in each segment.

    Attributes:
        max_length: The rows of the table, and so the longest segment.
        per_document: Positions also restart in each document, so that each of a row's packed problems starts at 0.
        random_offsets_within: In training, positions start at a random one, such that they all stay below this.
            So short texts train far positions, as in Kiyono et al. (2021). Evaluation starts at 0.
    """

    max_length: Count = 512
    per_document: bool = False
    random_offsets_within: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.random_offsets_within or 0) > self.max_length:
            raise RelposError(f"random_offsets_within must be at most max_length, {self.max_length}.")

    @classmethod
    def training_defaults(cls, embedding_size: float) -> dict[str, object]:
        return {"per_document": True}  # Evaluation starts each document at position 0, so training must too.

    @nn.nowrap
    def restarts_in_each_document(self) -> bool:
        return self.per_document

    @nn.nowrap
    def trained_positions(self, length: int) -> int:
        return self.random_offsets_within or length

    @nn.nowrap
    def resized(self, name: str, trained: Self, old: Array, drawn: Array) -> Array:
        return drawn.at[: len(old)].set(old[: len(drawn)])

    @nn.nowrap
    def longest_segment(self, trained: int) -> int:
        return min(trained, self.max_length)  # Later rows are still as they were drawn.

    @nn.compact
    def embed(self, x: Activations, context: Context) -> Activations:
        _, length, width = x.shape
        if length > self.max_length:
            raise RelposError(f"Learned positions end at max_length = {self.max_length}, short of {length} tokens.")
        as_large_as_sinusoids = nn.initializers.normal(0.5**0.5 * context.embedding_size)
        table = self.param("position_table", as_large_as_sinusoids, (self.max_length, width))
        return x + jnp.asarray(table)[positions(context, length, self.per_document, self.random_offsets_within)]
