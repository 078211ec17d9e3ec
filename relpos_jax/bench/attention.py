"""Checks one backend against the reference, and times it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from relpos_jax.attention.backends import BackendName, OwnBackend
from relpos_jax.attention.conformance import relative_error
from relpos_jax.bench.timing import median_ms, temporary_mib
from relpos_jax.model.attention import RelativeAttention
from relpos_jax.runtime import is_out_of_memory
from relpos_jax.schemes.base import make_scheme
from relpos_jax.tables import Row


def with_gradients(layer: RelativeAttention, **masks: np.ndarray) -> Callable[..., PyTree]:
    """(cotangent, variables, q, k, v) -> (output, every gradient)"""

    apply: Callable[..., PyTree] = layer.apply

    def attend(variables: PyTree, q: Array, k: Array, v: Array) -> Array:
        return apply(variables, q, k, v, **masks, inputs=_as_inputs(v))

    def run(cotangent: Array, *inputs: PyTree) -> PyTree:
        out, pull_back = jax.vjp(attend, *inputs)
        return out, pull_back(cotangent)

    return run


def make_inputs(kind: str, shape: tuple[int, ...], key_length: int, dtype: str) -> tuple[PyTree, ...]:
    """The arguments of `with_gradients`, with random parameters, because some start at zero."""
    rng, key_shape = np.random.default_rng(0), (shape[0], key_length, *shape[2:])
    g, q, k, v = (rng.standard_normal(s, np.float32).astype(dtype) for s in (shape, shape, key_shape, key_shape))
    layer = RelativeAttention(make_scheme(kind), backend="reference")
    shapes = jax.eval_shape(layer.init, jax.random.key(0), q, k, v, inputs=_as_inputs(v))
    variables = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / (*x.shape, 1)[0] ** 0.5, shapes)
    return jax.device_put((g, variables, q, k, v))


def _as_inputs(v: Array | np.ndarray) -> Array | np.ndarray:
    """The values stand for the layer's input, where a scheme reads that."""
    return v.reshape(*v.shape[:2], -1)


def error(kind: str, backend: BackendName | OwnBackend, head_dim: int, dtype: str, masked: bool) -> float:
    """The largest relative error in the output or any gradient."""
    return relative_error(*(_results(kind, each, head_dim, dtype, masked) for each in (backend, None)))


@functools.lru_cache(maxsize=8)
def _results(kind: str, backend: BackendName | OwnBackend | None, head_dim: int, dtype: str, masked: bool) -> PyTree:
    """With no backend, the reference's in float32."""
    query_length, key_length, window, masks = 256, 256, None, {}
    if masked:  # Memory, a window, documents and padding, and no length that is a multiple of a tile.
        query_length, key_length, window = 530, 700, 600
        j = np.arange(2 * key_length).reshape(2, key_length)
        masks = {"key_mask": j % 7 > 0, "document_ids": j // 1000}
    inputs = make_inputs(kind, (2, query_length, 2, head_dim), key_length, dtype)
    if backend is None:
        backend, inputs = "reference", jax.tree.map(lambda x: x.astype(jnp.float32), inputs)
    run = with_gradients(RelativeAttention(make_scheme(kind), window=window, backend=backend), **masks)
    with jax.default_matmul_precision(None):  # A user's lower one would read as a fault.
        return jax.device_get(jax.jit(run)(*inputs))


def time_backend(
    kind: str, backend: BackendName | OwnBackend, shape: tuple[int, ...], key_length: int, dtype: str, repeats: int
) -> Row:
    """What does not fit in the device's memory is timed on a `share` of the lanes and heads, and scaled up."""
    run = jax.jit(with_gradients(RelativeAttention(make_scheme(kind), backend=backend)))
    room = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**33) / 2**20
    batch, queries, heads, head_dim = shape
    while True:
        inputs = make_inputs(kind, (batch, queries, heads, head_dim), key_length, dtype)
        try:
            compiled = run.lower(*inputs).compile()
            if (size := temporary_mib(compiled)) > 0.9 * room:
                raise MemoryError(f"It needs {size:,.0f} MiB.")
            share, ms = batch * heads / (shape[0] * shape[2]), median_ms(functools.partial(compiled, *inputs), repeats)
            return {"ms": ms / share, "temporary_mib": size / share, "share": share}
        except (MemoryError, jax.errors.JaxRuntimeError) as failure:
            if batch * heads == 1 or not is_out_of_memory(failure):
                raise
            batch, heads = (1, heads) if batch > 1 else (1, max(heads // 4, 1))
