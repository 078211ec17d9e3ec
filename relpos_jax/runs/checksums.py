"""Checksums of arrays, computed where the arrays are, and the same under any sharding."""

from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


class Facts(TypedDict):
    shape: list[int]
    dtype: str
    checksum: int
    finite: bool


def describe(arrays: dict[str, Array]) -> dict[str, Facts]:
    facts = {}
    for name, x in arrays.items():
        # One at a time: with dozens of sharded sums in flight, XLA's CPU runtime can deadlock.
        checksum, finite = jax.device_get(_checksum(x))
        facts[name] = Facts(shape=list(x.shape), dtype=str(x.dtype), checksum=int(checksum), finite=bool(finite))
    return facts


@jax.jit
def _checksum(x: Array) -> tuple[Array, Array]:
    """The sum modulo 2^32 of a bijective mix of each element's bits and index: one changed element always shows."""
    bits = x if x.dtype == bool else jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    index = jnp.zeros(x.shape, jnp.uint32)
    for axis, size in enumerate(x.shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis)
    mixed = (bits.astype(jnp.uint32) + index * np.uint32(0x9E3779B9)) * np.uint32(0x85EBCA6B)
    return (mixed ^ (mixed >> 15)).sum(dtype=jnp.uint32), jnp.isfinite(x).all()
