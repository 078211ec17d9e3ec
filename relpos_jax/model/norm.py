"""Computes LayerNorm and RMSNorm. Their gradient is written out, as autodiff's passes over memory twice as often."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.arrays import at_least_float32, dot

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
        y = _normalize(x, self.param("scale", nn.initializers.ones, x.shape[-1:]), self.epsilon, self.centered)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return y.astype(self.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _normalize(x: Rows, scale: Weights, epsilon: float, centered: bool) -> Rows:
    """Returns z * scale, where z = (x - mean) / deviation."""
    return _forward(x, scale, epsilon, centered)[0]


def _forward(x: Rows, scale: Weights, epsilon: float, centered: bool) -> tuple[Rows, tuple[Array, ...]]:
    wide = at_least_float32(x)
    mean = wide.mean(-1, keepdims=True) if centered else jnp.zeros((), wide.dtype)
    inverse_deviation = jax.lax.rsqrt(jnp.square(wide - mean).mean(-1, keepdims=True) + epsilon)
    return (wide - mean) * inverse_deviation * scale, (x, scale, mean, inverse_deviation)


def _backward(epsilon: float, centered: bool, saved: tuple[Array, ...], g: Rows) -> tuple[Rows, Weights]:
    """With d_z = g * scale, d_x = (d_z - mean(d_z) - z mean(d_z z)) / deviation."""
    x, scale, mean, inverse_deviation = saved
    z = (x - mean) * inverse_deviation

    def scaled_mean(rows: Rows) -> Array:
        return dot("...e,e->...", rows, scale)[..., None] / len(scale)

    d_x = (g * scale - (scaled_mean(g) if centered else 0) - z * scaled_mean(g * z)) * inverse_deviation
    d_scale = (g * z).sum(tuple(range(g.ndim - 1)))
    return d_x.astype(x.dtype), d_scale.astype(scale.dtype)


_normalize.defvjp(_forward, _backward)
