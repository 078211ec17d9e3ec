"""Computes LayerNorm and RMSNorm. Their gradient is written out, as autodiff's passes over memory twice as often."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from relpos_jax.arrays import at_least_float32, dot
from relpos_jax.attention.sharding import platform

Rows = Float[Array, "... E"]
Weights = Float[Array, " E"]


class LayerNorm(nn.Module):
    """This is `nn.LayerNorm` or, if it is not `centered`, `nn.RMSNorm`. It computes in float32 or wider."""

    epsilon: float
    dtype: str
    centered: bool
    use_bias: bool

    @nn.compact
    def __call__(self, x: Rows) -> Rows:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:]) if self.use_bias else None
        return _normalize(self.epsilon, self.centered, self.dtype, x, scale, bias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _normalize(epsilon: float, centered: bool, dtype: str, x: Rows, scale: Weights, bias: Weights | None) -> Rows:
    """Returns z * scale + bias, where z = (x - mean) / deviation."""
    return _forward(epsilon, centered, dtype, x, scale, bias)[0]


def _forward(
    epsilon: float, centered: bool, dtype: str, x: Rows, scale: Weights, bias: Weights | None
) -> tuple[Rows, PyTree]:
    wide = at_least_float32(x)
    mean = wide.mean(-1, keepdims=True) if centered else jnp.zeros((), wide.dtype)
    inverse_deviation = jax.lax.rsqrt(jnp.square(wide - mean).mean(-1, keepdims=True) + epsilon)
    y = (wide - mean) * inverse_deviation * scale
    return (y if bias is None else y + bias).astype(dtype), (x, scale, bias, mean, inverse_deviation)


def _backward(
    epsilon: float, centered: bool, dtype: str, saved: PyTree, g: Rows
) -> tuple[Rows, Weights, Weights | None]:
    """With d_z = g * scale, d_x = (d_z - mean(d_z) - z mean(d_z z)) / deviation."""
    x, scale, bias, mean, inverse_deviation = saved
    x, g = _as_stored((x, g))
    z, g = (x - mean) * inverse_deviation, at_least_float32(g)

    def scaled_mean(rows: Rows) -> Array:
        if platform() == "cpu":  # There XLA is faster at a product than at a sum.
            return dot("...e,e->...", rows, scale)[..., None] / len(scale)
        return (rows * scale).mean(-1, keepdims=True)

    d_x = (g * scale - (scaled_mean(g) if centered else 0) - z * scaled_mean(g * z)) * inverse_deviation
    tokens = tuple(range(g.ndim - 1))
    d_bias = None if bias is None else g.sum(tokens).astype(bias.dtype)
    return _as_stored(d_x.astype(x.dtype)), (g * z).sum(tokens).astype(scale.dtype), d_bias


_normalize.defvjp(_forward, _backward)


def _as_stored(arrays: PyTree) -> PyTree:
    """On a GPU, XLA would otherwise write out float32 copies of what the sums share."""
    return jax.lax.optimization_barrier(arrays) if platform() == "gpu" else arrays
