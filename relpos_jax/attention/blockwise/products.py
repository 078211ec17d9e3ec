"""Computes the products of one tile, which has t queries, s keys, and a band of t + s table rows.

Whatever a tile adds up has its length last, because XLA's CPU matmul shares work between cores only
along a long last axis.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.arrays import dot
from relpos_jax.attention.blockwise.skews import unskew
from relpos_jax.attention.reference import skew

Tile = Float[Array, "H B t s"]
Band = Float[Array, "H D t+s"]


def match(x: Float[Array, "H B t D"], y: Float[Array, "H B D s"], band: Band | None) -> Tile:
    """Returns x_i . (y_j + band[offset]), which gives the scores and the gradient of the weights."""
    pairs = dot("hbtd,hbds->hbts", x, y)
    if band is None:
        return pairs
    return pairs + skew(dot("hbtd,hdn->hbtn", x, band))


def match_keys(band: Band, k: Float[Array, "H B D s"]) -> Tile:
    """Returns band[offset] . k_j. It is the skew with queries and keys exchanged, and so with the offsets reversed."""
    reversed_band = jnp.roll(band[..., ::-1], 1, axis=-1)
    return skew(dot("hbds,hdn->hbsn", k, reversed_band)).mT


class Weights(NamedTuple):
    """Holds a tile's weights by key and, if a table needs it, by offset."""

    by_key: Tile
    by_offset: Float[Array, "H B t t+s"] | None

    @classmethod
    def of(cls, tile: Tile, band: Band | None) -> Self:
        return cls(tile, None if band is None else unskew(tile))

    def mix(self, y: Float[Array, "H B D s"], band: Band | None) -> Float[Array, "H B D t"]:
        """Returns sum_j w_ij (y_j + band[offset]), which gives the output and the gradient of the queries."""
        mixed = dot("hbds,hbts->hbdt", y, self.by_key.astype(y.dtype))
        if band is None or self.by_offset is None:
            return mixed
        band_by_example = jnp.repeat(band[:, None], y.shape[1], axis=1)
        return mixed + dot("hbdn,hbtn->hbdt", band_by_example, self.by_offset.astype(y.dtype))

    def credit(self, x: Float[Array, "H B D t"]) -> tuple[Float[Array, "H B D s"], Band | None]:
        """Returns sum_i w_ij x_i for each key and for each offset, which are the gradients of y and of its band."""
        d_y = dot("hbdt,hbts->hbds", x, self.by_key.astype(x.dtype))
        if self.by_offset is None:
            return d_y, None
        return d_y, dot("hbdt,hbtn->hbdn", x, self.by_offset.astype(x.dtype)).sum(1)

    def by_offset_total(self) -> Float[Array, "H t+s"]:
        """Adds up the weights at each offset, which gives the gradient of the bias."""
        if self.by_offset is None:
            return unskew(self.by_key.sum(1)).sum(1)
        return self.by_offset.sum((1, 2))
