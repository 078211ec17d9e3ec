"""Tells XLA how the model's arrays lie where the mesh has an axis named "context". With none, nothing here acts.

An array of tokens is split by length. An operation that crosses tokens would have XLA gather it whole, so for such
an operation it is split by its features instead.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array

from relpos_jax.attention.sharding import CONTEXT_AXIS


def context_size() -> int:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[CONTEXT_AXIS] if CONTEXT_AXIS in mesh.auto_axes else 1


def by_token(x: Array) -> Array:
    """Splits an array of [B, T, ...] by its tokens."""
    return _split(x, 1)


def across_tokens(function: Callable[..., Array], *arrays: Array) -> Array:
    """Calls a function of arrays of [B, T, ..., E] that moves their tokens, and leaves their last axis alone."""
    return by_token(_by_feature(function(*(_by_feature(by_token(x)) for x in arrays))))


def in_a_row(earlier: Array, later: Array) -> Array:
    """Joins two arrays of [B, T, ...] along T."""

    def join(*both: Array) -> Array:
        return jnp.concatenate(both, axis=1)

    return across_tokens(join, earlier, later) if earlier.size else join(earlier, later)


def _by_feature(x: Array) -> Array:
    return _split(x, x.ndim - 1)


def _split(x: Array, axis: int) -> Array:
    if context_size() == 1 or not x.size:
        return x
    spec = (CONTEXT_AXIS if i == axis else PartitionSpec.UNCONSTRAINED for i in range(x.ndim))
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*spec))
