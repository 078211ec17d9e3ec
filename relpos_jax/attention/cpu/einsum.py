"""Matrix products that read their operands in any layout.

XLA's are as fast where an operand's summed axis comes last. Elsewhere, as in the gradient of a weight, it first writes
out a transpose, which can take as long as the product.
"""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from relpos_jax.attention.cpu import build


def einsum(subscripts: str, a: Array, b: Array) -> Array:
    """Multiplies in float32. Each array is a matrix in its last axis and one more. Up to two others are in all."""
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
    return jax.ffi.ffi_call(build.target("einsum"), result, vmap_method="sequential")(
        a,
        b,
        sizes=np.array([sizes[letter] for letter in grid + row + summed + column], np.int64),
        a_steps=steps(of_a, row + summed),
        b_steps=steps(of_b, summed + column),
        c_steps=steps(of_c, row + column),
        devices=np.int64(max(jax.sharding.get_abstract_mesh().size, 1)),  # They share the cores.
    )


def _letters(subscripts: str) -> list[str]:
    return re.split(",|->", subscripts)


def _backward(subscripts: str, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    (a, b), (of_a, of_b, of_c) = saved, _letters(subscripts)
    return einsum(f"{of_c},{of_b}->{of_a}", g, b), einsum(f"{of_a},{of_c}->{of_b}", a, g)


_einsum.defvjp(lambda subscripts, a, b: (_einsum(subscripts, a, b), (a, b)), _backward)
