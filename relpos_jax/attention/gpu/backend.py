"""Gives the Triton kernels their tiles and arguments."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from relpos_jax.arrays import Queries
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.tiled import fused
from relpos_jax.attention.tiled.fused import Inputs, Masks, Plan, ResultShapes, Spans, Upstream
from relpos_jax.attention.tiled.split import attend_in_parts
from relpos_jax.errors import needs_extra

with needs_extra("gpu", "The gpu backend"):
    from relpos_jax.attention.gpu import kernels, launch

_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
_LARGEST_HEAD = 128
LIMITS = f"float32, bfloat16 or float16, and a head size of at most {_LARGEST_HEAD}"


def takes(operands: Operands) -> bool:
    return operands.q.dtype in _DTYPES and operands.head_dim <= _LARGEST_HEAD


def attend(operands: Operands, tile: int | None = None, call: launch.TritonCall = launch.through_jaxlib) -> Queries:
    """The formula. Another `call` can interpret the kernels, or only compile them."""
    if tile is None:
        # Larger ones overflow an H100's shared memory, or its registers.
        tile = 32 if operands.q.dtype == jnp.float32 else 64
    power_of_two = 1 << (operands.head_dim - 1).bit_length()
    sweep = functools.partial(fused.sweep, functools.partial(_launch, call), tile, max(16, power_of_two))
    return attend_in_parts(sweep, operands, min_keys=tile)


def attend_through_jax_triton(operands: Operands) -> Queries:
    return attend(operands, call=launch.through_jax_triton)


def _launch(
    call: launch.TritonCall,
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
