"""Computes the cross-entropy of logits, in as few passes over them as a device allows."""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.arrays import Logits, Tokens
from relpos_jax.attention.sharding import platform

ByToken = Float[Array, "B T"]


@jax.custom_jvp
def cross_entropy(logits: Logits, targets: Tokens) -> ByToken:
    """Returns each target's cross-entropy, in nats. It is NaN for a target outside the vocabulary."""
    return _nats(logits, targets, *_peak_and_total(logits))


@cross_entropy.defjvp
def _with_its_tangent(primals: tuple[Logits, Tokens], tangents: tuple[Logits, Tokens]) -> tuple[ByToken, ByToken]:
    """The target is marked by a mask, because a gather's gradient is a slow scatter."""
    (logits, targets), (tangent, _) = primals, tangents
    peak, total = _peak_and_total(logits)
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    slope = jnp.exp(logits - peak[..., None]) * (1 / total)[..., None] - is_target
    return _nats(logits, targets, peak, total), (slope * tangent).sum(-1)


def _nats(logits: Logits, targets: Tokens, peak: ByToken, total: ByToken) -> ByToken:
    chex.assert_shape(targets, logits.shape[:-1])
    picked = jnp.take_along_axis(logits, targets[..., None], axis=-1, mode="clip")[..., 0]
    return jnp.where((targets >= 0) & (targets < logits.shape[-1]), jnp.log(total) + (peak - picked), jnp.nan)


def _peak_and_total(logits: Logits) -> tuple[ByToken, ByToken]:
    """Returns the largest logit, and the sum of exp(logit - peak)."""
    if platform() == "gpu":
        return peak_and_total_in_one_pass(logits)
    peak = jax.lax.stop_gradient(logits).max(-1)
    return peak, jnp.exp(logits - peak[..., None]).sum(-1)


def peak_and_total_in_one_pass(logits: Logits) -> tuple[ByToken, ByToken]:
    """This takes more arithmetic, but a GPU spends longer on reading the logits."""

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        (a_peak, a_total), (b_peak, b_total) = a, b
        decay = jnp.exp(-abs(a_peak - b_peak))
        total = jnp.where(a_peak > b_peak, a_total + decay * b_total, b_total + decay * a_total)
        return jnp.maximum(a_peak, b_peak), total

    least = jnp.finfo(logits.dtype).min  # It is finite, so that the difference of two peaks is not NaN.
    each = jnp.maximum(logits, least), jnp.ones_like(logits)
    return jax.lax.reduce(each, (least, jnp.zeros((), logits.dtype)), merge, [logits.ndim - 1])
