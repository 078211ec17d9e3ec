"""One token's product with a layer's weights, which is most of a decoder's work.

It is bound by memory. XLA reads the weights on one core, or else loses more in handing a small product to several.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.attention.cpu import build

# The number of shares follows the shape alone, so that rounding does not follow the cores.
_LEAST_WEIGHTS_IN_A_SHARE = 1 << 15
_MOST_SHARES = 4


def takes(x: Float[Array, "1 1 in"]) -> bool:
    return x.shape[2] % 4 == 0 and x.dtype != jnp.float64


def multiply(x: Float[Array, "1 1 in"], w: Float[Array, "in out"]) -> Float[Array, "1 1 out"]:
    """x @ w in float32, with w rounded to the dtype of x. It has no gradient."""
    x, w = x.astype(jnp.float32), w.astype(x.dtype).astype(jnp.float32)
    shares = min(max(w.size // _LEAST_WEIGHTS_IN_A_SHARE, 1), _MOST_SHARES)
    by_share = jax.typeof(x).update(shape=(1, shares, w.shape[1]))
    sums = jax.ffi.ffi_call(build.target("multiply"), by_share, vmap_method="sequential")(x, w)
    return functools.reduce(jnp.add, jnp.split(sums, shares, axis=1))  # XLA fuses this with what follows, unlike a sum.
