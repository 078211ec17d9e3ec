"""The formula on NVIDIA GPUs: chooses the tiles, and launches the kernels of `gpu_kernels`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from relpos_jax.arrays import Keys, Queries
from relpos_jax.attention import fused, vendors
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.fused import Inputs, Masks, Plan, Upstream
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.split import attend_in_parts
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError

_MISSING = "The gpu backend needs relpos_jax's extra 'gpu' and a CUDA build of JAX"

try:
    from relpos_jax.attention import gpu_kernels
except ImportError as error:
    raise RelposError(f"{_MISSING}: {error}") from None


def triton_call(*arrays: Array, out_shape: list[Any], **options: Any) -> list[Array]:
    try:
        import jax_triton
    except ImportError as error:
        raise RelposError(f"{_MISSING}: {error}") from None
    renamed = "out_type" in inspect.signature(jax_triton.triton_call).parameters  # In jax-triton 0.4.
    return jax_triton.triton_call(*arrays, **{"out_type" if renamed else "out_shape": out_shape}, **options)


def attend(
    q: Queries,
    k: Keys,
    v: Keys,
    terms: OffsetTerms,
    mask: Mask,
    dropout: Dropout | None,
    scale: float,
    tile: int | None = None,
    call: Callable[..., list[Array]] = triton_call,
) -> Queries:
    """The formula. `call` may stand in for `triton_call`, to interpret the kernels or only to compile them."""
    if q.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise RelposError(f"The gpu backend takes float32, bfloat16 or float16, not {q.dtype}.")
    if q.shape[3] > 128:
        raise RelposError(f"The gpu backend takes a head size of at most 128, not {q.shape[3]}.")
    if vendors.cudnn_fits(q, k, terms, mask, dropout):
        return vendors.cudnn(q, k, v, mask, scale)
    # Larger tiles overflow an H100's shared memory, or its registers.
    tile = tile or (32 if q.dtype == jnp.float32 else 64)
    head_dim = max(16, 1 << (q.shape[3] - 1).bit_length())
    sweep = functools.partial(fused.sweep, functools.partial(_launch, call), tile, head_dim)
    return attend_in_parts(sweep, tile, q, k, v, terms, mask, dropout, scale)


def _launch(
    call: Any, plan: Plan, spans: Array, inputs: Inputs, masks: Masks, upstream: Upstream | None, shapes: list[Any]
) -> list[Any]:
    # A kernel's signature is fixed, so whatever is absent gets a stand-in, which the kernel never touches.
    arrays = [spans if x is None else x for x in (spans, *inputs, *masks, *(upstream or ()))]
    slots = [*shapes, None, None][: 3 if upstream else 2]
    skews = plan.has_keys or plan.has_values
    results = call(
        *arrays,
        out_shape=[shape or jax.ShapeDtypeStruct((1,), jnp.float32) for shape in slots],
        kernel=gpu_kernels.backward if upstream else gpu_kernels.forward,
        grid=(plan.lines, *inputs.q.shape[1::-1]),
        num_warps=8 if skews or plan.head_dim > 64 else 4,
        num_stages=1 if skews and plan.head_dim > 64 else 2,
        plan=plan,
    )
    return [None if shape is None else result for shape, result in zip(shapes, results, strict=False)]
