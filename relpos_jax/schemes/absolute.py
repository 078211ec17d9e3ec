"""Where a token stands, for the schemes that add its position to the embedding."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from relpos_jax.errors import RelposError
from relpos_jax.schemes.context import Context


def positions(context: Context, length: int, per_document: bool, offsets_within: int | None) -> Int[Array, "#B T"]:
    """Positions count from the start of the segment or of the document. In training, that may be a random position."""
    if context.has_given_positions:
        return context.positions
    places = context.keys_seen - 1 if per_document else jnp.arange(length)[None]
    if offsets_within is None or not context.is_training:
        return places
    if length > offsets_within:
        raise RelposError(f"random_offsets_within ({offsets_within}) has no room for a segment of {length} tokens.")
    places = jnp.broadcast_to(places, context.keys_seen.shape)
    return places + _random_offsets(places, offsets_within, context.random_key)


def _random_offsets(places: Int[Array, "B T"], limit: int, key: Array) -> Int[Array, "B T"]:
    """Draws an offset for each document, evenly from those that keep all its positions below `limit`."""
    index = jnp.arange(places.shape[1])
    ends_a_document = jnp.roll(places, -1, axis=1) == 0
    first = index - places
    last = jax.lax.cummin(jnp.where(ends_a_document, index, len(index)), axis=1, reverse=True)
    drawn = jax.random.randint(key, places.shape, 0, limit - (last - first))
    return jnp.take_along_axis(drawn, first, axis=1)
