"""Chooses the tiles, and launches the Triton kernels."""

import functools
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from relpos_jax.arrays import Queries
from relpos_jax.attention.gpu import cudnn
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.tiled import fused
from relpos_jax.attention.tiled.fused import Inputs, Masks, Plan, ResultShapes, Spans, Upstream
from relpos_jax.attention.tiled.split import attend_in_parts
from relpos_jax.errors import RelposError

_MISSING = "The gpu backend needs relpos_jax's extra 'gpu' and a CUDA build of JAX"

try:
    from relpos_jax.attention.gpu import kernels
except ImportError as error:
    raise RelposError(f"{_MISSING}: {error}") from None

TritonCall = Callable[..., list[Array]]


def triton_call(*arrays: Array, out_shape: list[jax.ShapeDtypeStruct], **options: object) -> list[Array]:
    try:
        import jax_triton
    except ImportError as error:
        raise RelposError(f"{_MISSING}: {error}") from None
    renamed = "out_type" in inspect.signature(jax_triton.triton_call).parameters  # In jax-triton 0.4.
    return jax_triton.triton_call(*arrays, **{"out_type" if renamed else "out_shape": out_shape}, **options)


def attend(operands: Operands, tile: int | None = None, call: TritonCall = triton_call) -> Queries:
    """The formula. `call` may stand in for `triton_call`, to interpret the kernels or only to compile them."""
    dtype = operands.q.dtype
    if dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise RelposError(f"The gpu backend takes float32, bfloat16 or float16, not {dtype}.")
    if operands.head_dim > 128:
        raise RelposError(f"The gpu backend takes a head size of at most 128, not {operands.head_dim}.")
    if cudnn.fits(operands):
        return cudnn.attend(operands)
    if tile is None:
        tile = 32 if dtype == jnp.float32 else 64  # Larger ones overflow an H100's shared memory, or its registers.
    power_of_two = 1 << (operands.head_dim - 1).bit_length()
    sweep = functools.partial(fused.sweep, functools.partial(_launch, call), tile, max(16, power_of_two))
    return attend_in_parts(sweep, operands, min_keys=tile)


def _launch(
    call: TritonCall,
    plan: Plan,
    spans: Spans,
    inputs: Inputs,
    masks: Masks,
    upstream: Upstream | None,
    shapes: ResultShapes,
) -> list[Array | None]:
    # A kernel has fixed arguments and three results. Whatever is absent gets a stand-in, which it never touches.
    arrays = [spans if x is None else x for x in (spans, *inputs, *masks, *(upstream or ()))]
    slots = shapes + [None] * (3 - len(shapes))
    out_shape = [shape or jax.ShapeDtypeStruct((1,), jnp.float32) for shape in slots]

    batch, heads = inputs.q.shape[:2]
    skews = plan.has_keys or plan.has_values
    results = call(
        *arrays,
        out_shape=out_shape,
        kernel=kernels.backward if upstream else kernels.forward,
        grid=(plan.lines, heads, batch),
        num_warps=8 if skews or plan.head_dim > 64 else 4,
        num_stages=1 if skews and plan.head_dim > 64 else 2,
        plan=plan,
    )
    return [None if shape is None else result for shape, result in zip(shapes, results, strict=False)]
