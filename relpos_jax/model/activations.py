"""The feed-forward network's activations."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
from jaxtyping import Array

from relpos_jax.attention.sharding import platform

_BY_NAME: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "gelu": nn.gelu,
    "exact_gelu": functools.partial(nn.gelu, approximate=False),
    "silu": nn.silu,
}


def activate(name: str, x: Array) -> Array:
    """On an accelerator the backward pass takes the steps again, as that costs less than reading them from memory."""
    return _BY_NAME[name](x) if platform() == "cpu" else keeping_only_the_input(name, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def keeping_only_the_input(name: str, x: Array) -> Array:
    """With none of its steps kept, cuBLAS can compute a GELU as it writes the product before it."""
    return _BY_NAME[name](x)


def _backward(name: str, x: Array, g: Array) -> tuple[Array]:
    # Without the barrier, XLA would notice that the forward pass took the same steps, and keep them after all.
    return jax.vjp(_BY_NAME[name], jax.lax.optimization_barrier(x))[1](g)


keeping_only_the_input.defvjp(lambda name, x: (_BY_NAME[name](x), x), _backward)
