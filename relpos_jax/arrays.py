"""The axis legend, array aliases and shape checks.

B  batch            T  queries (the last T of the S positions)    S  keys
H  heads            D  head size                                  E  model width
L  layers           M  memory slots                               V  vocabulary
F  features of a token
N  rows of a table indexed by offset = key position - query position
"""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from relpos_jax.errors import RelposError

Queries = Float[Array, "B T H D"]
Keys = Float[Array, "B S H D"]
Activations = Float[Array, "B T E"]
Tokens = Int[Array | np.ndarray, "B T"]
TokenMask = Bool[Array, "B T"]
Logits = Float[Array, "B T V"]
Params = dict[str, Any]  # A tree of arrays, by name.
Variables = Mapping[str, Params]

_Whole = TypeVar("_Whole", int, Array)

_KINDS = {"floating-point": jnp.floating, "integer": jnp.integer, "boolean": jnp.bool_}


def check_array(name: str, array: object, kind: str, **axes: int | None) -> None:
    """Refuses an array of the wrong `kind` of dtype, or without these axes. None admits any size."""
    wanted = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
    if not (hasattr(array, "shape") and hasattr(array, "dtype")):
        raise RelposError(f"{name} must be an array of shape [{wanted}], not {type(array).__name__}.")
    if len(array.shape) != len(axes) or any(
        size not in (None, actual) for size, actual in zip(axes.values(), array.shape, strict=True)
    ):
        raise RelposError(f"{name} must have shape [{wanted}], not {list(array.shape)}.")
    if not jnp.issubdtype(array.dtype, _KINDS[kind]):
        raise RelposError(f"{name} must be {kind}, not {array.dtype}.")


def is_readable(x: object) -> bool:
    """Returns whether the values of `x` can be read here and now."""
    return not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)


def ceil_div(a: _Whole, b: int) -> _Whole:
    return -(-a // b)


def round_length(length: int) -> int:
    """Rounds up to one of 32, 48, 64, 96, 128 and so on, so that few lengths are compiled."""
    power = max(1 << (length - 1).bit_length(), 32)
    return power * 3 // 4 if length <= power * 3 // 4 and power > 32 else power


def pad_length(x: Array, length: int, fill: int = 0) -> Array:
    """Puts `fill` after `x`, up to `length` along axis 1."""
    padding = [(0, 0)] * x.ndim
    padding[1] = (0, length - x.shape[1])
    return jnp.pad(x, padding, constant_values=fill)


def at_least_float32(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def dot(subscripts: str, a: Array, b: Array, *, rounded: bool = False) -> Array:
    """Computes an einsum with float32 sums. Float32 is float32 on every device, unless the user has chosen less.

    Args:
        rounded: Whether the result is rounded to the dtype of `a`. An accelerator does that before it writes it.
    """
    wide = jnp.promote_types(a.dtype, jnp.float32)
    precision = jax.lax.Precision.HIGHEST if a.dtype == wide and chosen_precision() is None else None
    product = functools.partial(jnp.einsum, subscripts, precision=precision, preferred_element_type=wide)
    if a.dtype == wide:
        return product(a, b)
    result = a.dtype if rounded else wide

    def on_a_cpu(a: Array, b: Array) -> Array:
        """XLA's CPU runtime lacks some layouts of a 16-bit product with a 32-bit result."""
        return product(a.astype(wide), b.astype(wide)).astype(result)

    return jax.lax.platform_dependent(
        a, b, cpu=on_a_cpu, default=functools.partial(product, preferred_element_type=result)
    )


def chosen_precision() -> str | None:
    """Returns what the user has set as JAX's default for matrix products."""
    return jax.config.values["jax_default_matmul_precision"]
