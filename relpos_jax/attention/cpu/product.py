"""Computes the matrix products that are faster in C++ than in XLA. docs/backends.md says by how much.

XLA's are as fast where an operand's summed axis comes last. Elsewhere, as in the gradient of a weight, it first writes
out a transpose, which can take as long as the product. One token's product with the weights is most of a decoder's
work, and is bound by memory. XLA reads the weights on one core, or else loses more in handing the product to several.
"""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from relpos_jax.attention.cpu import build
from relpos_jax.attention.sharding import CONTEXT_AXIS

# The number of shares follows the shape alone, so that rounding does not follow the cores.
_LEAST_WEIGHTS_IN_A_SHARE = 1 << 15
_MOST_SHARES = 4


def multiply(x: Float[Array, "1 1 in"], w: Float[Array, "in out"]) -> Float[Array, "1 1 out"]:
    """Returns x @ w in float32, with w rounded to the dtype of x. Four must divide `in`. It has no gradient."""
    x, w = x.astype(jnp.float32), w.astype(x.dtype).astype(jnp.float32)
    shares = min(max(w.size // _LEAST_WEIGHTS_IN_A_SHARE, 1), _MOST_SHARES)
    by_share = jax.typeof(x).update(shape=(1, shares, w.shape[1]))
    sums = build.call("multiply", by_share, x, w)
    return functools.reduce(jnp.add, jnp.split(sums, shares, axis=1))  # XLA fuses this with what follows, unlike a sum.


@jax.jit
def weight_gradient(x: Float[Array, "B T in"], g: Float[Array, "B T out"]) -> Float[Array, "in out"]:
    """Returns x^T g in float32. If there is a mesh, only "data" splits the rows, and "context" the tokens."""

    def of_rows(x: Array, g: Array) -> Array:
        return einsum("ni,no->io", jax.lax.collapse(x, 0, 2), jax.lax.collapse(g, 0, 2))

    if (mesh := jax.sharding.get_abstract_mesh()).size <= 1:
        return of_rows(x, g)
    axes = tuple(name for name in ("data", CONTEXT_AXIS) if name in mesh.axis_names)
    on_each_device = jax.shard_map(in_specs=PartitionSpec(*axes), out_specs=PartitionSpec())
    return on_each_device(lambda x, g: jax.lax.psum(of_rows(x, g), axes))(x, g)


def einsum(subscripts: str, a: Array, b: Array) -> Array:
    """Multiplies in float32. Each array is a matrix in its last axis and one more. All share up to two others."""
    multiply = _einsum if a.size and b.size else jnp.einsum
    return multiply(subscripts, a.astype(jnp.float32), b.astype(jnp.float32))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _einsum(subscripts: str, a: Array, b: Array) -> Array:
    of_a, of_b, of_c = _letters(subscripts)
    if of_c[-1] in of_a:
        return _einsum(f"{of_b},{of_a}->{of_c}", b, a)
    sizes = {"_": 1} | dict(zip(of_a + of_b, a.shape + b.shape, strict=True))
    grid = "".join(letter for letter in of_c if letter in of_a and letter in of_b).rjust(2, "_")
    (row,), (summed,), column = {*of_a} - {*of_b}, {*of_a} - {*of_c}, of_c[-1]

    def steps(letters: str, matrix: str) -> np.ndarray:
        by_letter = {each: math.prod(sizes[later] for later in letters[i + 1 :]) for i, each in enumerate(letters)}
        return np.array([by_letter.get(each, 0) for each in grid + matrix], np.int64)

    result = jax.typeof(a).update(shape=tuple(sizes[letter] for letter in of_c))
    extent = np.array([sizes[letter] for letter in grid + row + summed + column], np.int64)
    layouts = {"a": steps(of_a, row + summed), "b": steps(of_b, summed + column), "c": steps(of_c, row + column)}
    return build.call("einsum", result, a, b, sizes=extent, **layouts)


def _letters(subscripts: str) -> list[str]:
    return re.split(",|->", subscripts)


def _backward(subscripts: str, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    (a, b), (of_a, of_b, of_c) = saved, _letters(subscripts)
    return einsum(f"{of_c},{of_b}->{of_a}", g, b), einsum(f"{of_a},{of_c}->{of_b}", a, g)


_einsum.defvjp(lambda subscripts, a, b: (_einsum(subscripts, a, b), (a, b)), _backward)
