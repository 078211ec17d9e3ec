"""The two matrix products of a model's dense layers that are faster in C++ than in XLA.

One token's product with the weights is most of a decoder's work, and is bound by memory. XLA reads the weights on one
core, or else loses more in handing a small product to several. For the gradient of the weights, XLA first writes out
a transpose.
"""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from relpos_jax.attention.cpu import build
from relpos_jax.attention.cpu.einsum import einsum

# The number of shares follows the shape alone, so that rounding does not follow the cores.
_LEAST_WEIGHTS_IN_A_SHARE = 1 << 15
_MOST_SHARES = 4


def multiply(x: Float[Array, "1 1 in"], w: Float[Array, "in out"]) -> Float[Array, "1 1 out"]:
    """Returns x @ w in float32, with w rounded to the dtype of x. Four must divide `in`. It has no gradient."""
    x, w = x.astype(jnp.float32), w.astype(x.dtype).astype(jnp.float32)
    shares = min(max(w.size // _LEAST_WEIGHTS_IN_A_SHARE, 1), _MOST_SHARES)
    by_share = jax.typeof(x).update(shape=(1, shares, w.shape[1]))
    sums = jax.ffi.ffi_call(build.target("multiply"), by_share, vmap_method="sequential")(x, w)
    return functools.reduce(jnp.add, jnp.split(sums, shares, axis=1))  # XLA fuses this with what follows, unlike a sum.


@jax.jit
def weight_gradient(x: Float[Array, "B T in"], g: Float[Array, "B T out"]) -> Float[Array, "in out"]:
    """Returns x^T g in float32. If there is a mesh, its axis "data" splits the rows, and it has no other."""

    def of_rows(x: Array, g: Array) -> Array:
        return einsum("ni,no->io", jax.lax.collapse(x, 0, 2), jax.lax.collapse(g, 0, 2))

    if jax.sharding.get_abstract_mesh().size <= 1:
        return of_rows(x, g)
    on_each_device = jax.shard_map(in_specs=PartitionSpec("data"), out_specs=PartitionSpec())
    return on_each_device(lambda x, g: jax.lax.psum(of_rows(x, g), "data"))(x, g)
