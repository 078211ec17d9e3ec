"""Gives the reference's skews in the form that is fastest on each platform.

XLA's CPU compiler vectorises gathers and copies, but not a pad or a reshaped broadcast, which a TPU prefers.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from relpos_jax.attention import reference


def spread(band: Float[Array, "H t+s"], rows: int) -> Float[Array, "H t s"]:
    """Skews a band that is the same for every query."""
    heads, width = band.shape

    def by_gather(band: Array) -> Array:
        starts = width * jnp.arange(heads)[:, None] + rows - jnp.arange(rows)
        windows = lax.GatherDimensionNumbers(offset_dims=(2,), collapsed_slice_dims=(), start_index_map=(0,))
        return lax.gather(band.ravel(), starts[..., None], windows, (width - rows,), mode="promise_in_bounds")

    return lax.platform_dependent(band, cpu=by_gather, default=lambda x: reference.skew(x[:, None].repeat(rows, 1)))


def unskew(tile: Float[Array, "... t s"]) -> Float[Array, "... t t+s"]:
    rows, columns = tile.shape[-2:]

    def by_copy(tile: Array) -> Array:
        # The tile goes into a frame of zeros, which is read back in rows that are one longer. The row at
        # which it goes is always 1, but depends on the data so that the copy is not turned into a pad.
        *batch, width = *tile.shape[:-2], rows + columns
        one = jnp.maximum(1, jnp.isnan(tile.ravel()[0]).astype(jnp.int32))
        frame = jnp.zeros((*batch, rows + 2, width - 1), tile.dtype)
        flat = lax.dynamic_update_slice_in_dim(frame, tile, one, -2).reshape(*batch, -1)
        return flat[..., columns - 1 : columns - 1 + rows * width].reshape(*batch, rows, width)

    return lax.platform_dependent(tile, cpu=by_copy, default=reference.unskew)
