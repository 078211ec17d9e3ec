"""The formula as one call of a C++ kernel, which is in native/. Memory is linear in the length."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from relpos_jax.arrays import Keys, Queries
from relpos_jax.attention import native
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError


def attend(
    q: Queries, k: Keys, v: Keys, terms: OffsetTerms, mask: Mask, dropout: Dropout | None, scale: float
) -> Queries:
    """The formula, computed in float32."""
    if q.dtype == jnp.float64:
        raise RelposError("The backend 'cpu' computes in float32, but q is float64. Use 'blockwise' or 'reference'.")
    bias = None if terms.bias is None else terms.bias[..., None]
    tables = (jnp.zeros_like(q, shape=(1, 1, 0, 1)) if x is None else x[None] for x in (bias, terms.keys, terms.values))
    arrays = tuple(x.astype(jnp.float32) for x in (q, k, v, *tables))
    seeds, rate = (dropout.seeds, dropout.rate) if dropout else (jnp.zeros_like(q, jnp.uint32, 0), 0.0)
    setting = (mask.first.astype(jnp.int32), mask.last.astype(jnp.int32), mask.keys, seeds)
    return _forward((terms.first_offset, scale, rate), arrays, setting).astype(v.dtype)


def _call(static: tuple[int, float, float], results: Any, *arguments: Array) -> Any:
    first_offset, scale, rate = static
    return jax.ffi.ffi_call(native.target(), results, vmap_method="sequential")(
        *arguments,
        first_offset=np.int64(first_offset),
        scale=np.float64(scale),
        dropout_rate=np.float64(rate),
        devices=np.int64(max(jax.sharding.get_abstract_mesh().size, 1)),  # They share the cores.
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _forward(static: Any, arrays: tuple[Array, ...], setting: tuple[Array, ...]) -> Queries:
    return _call(static, jax.typeof(arrays[0]), *arrays, *setting)


def _backward(static: Any, saved: Any, d_out: Queries) -> tuple[Any, None]:
    """Each lane and head gets a gradient of its own for each table, so that no two threads add to one."""
    arrays, setting = saved
    (batch, _, heads, _), tables = arrays[0].shape, arrays[3:]
    shapes = [x.shape for x in arrays[:3]] + [(batch, heads, *x.shape[2:]) for x in tables]
    d = _call(static, [jax.typeof(d_out).update(shape=shape) for shape in shapes], *arrays, *setting, d_out)
    d_tables = (
        d_x.sum(0 if x.shape[1] == heads else (0, 1), keepdims=True) for d_x, x in zip(d[3:], tables, strict=True)
    )
    return (*d[:3], *d_tables), None


_forward.defvjp(lambda static, *inputs: (_forward(static, *inputs), inputs), _backward)
