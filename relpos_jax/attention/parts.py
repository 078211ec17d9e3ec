"""Joins attention over separate sets of keys into one softmax."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from relpos_jax.arrays import Queries

# The peak of no keys. It is finite so that differences of two peaks are not NaN.
EMPTY = float(np.finfo(np.float32).min)


class Part(NamedTuple):
    """A part is attention over some of the keys. The sum of exp(score) over them is `total` x exp(`peak`).

    The two stay apart, because in one log-sum-exp a peak of -1e9 would swallow the total. `peak` is
    only a scale, and carries no gradient. A query that sees no key has zeros, `EMPTY` and 0.
    """

    out: Queries
    peak: Float[Array, "B T H"]
    total: Float[Array, "B T H"]


def merge(*parts: Part | None) -> Part:
    """Joins the parts into one softmax over all their keys."""
    return functools.reduce(_merge_two, filter(None, parts))


def _merge_two(a: Part, b: Part) -> Part:
    peak = jnp.maximum(a.peak, b.peak)
    a_total = a.total * jnp.exp(a.peak - peak)
    b_total = b.total * jnp.exp(b.peak - peak)
    total = a_total + b_total
    b_share = b_total / or_one(total)
    return Part(a.out + b_share[..., None] * (b.out - a.out), peak, total)


def softmax(s: Float[Array, "*rows S"]) -> tuple[Float[Array, "*rows S"], Float[Array, "*rows"], Float[Array, "*rows"]]:
    """Returns the weights, the peak and the total. A row that is all -inf gives zeros, and zero gradients."""
    peak = jax.lax.stop_gradient(s).max(-1, keepdims=True, initial=jnp.finfo(s.dtype).min)
    weights = jnp.exp(s - peak)
    total = weights.sum(-1, keepdims=True)
    return weights * (1 / or_one(total)), peak[..., 0], total[..., 0]


def or_one(total: Array) -> Array:
    """Returns a total that is safe to divide by."""
    return jnp.where(total == 0, 1, total)
