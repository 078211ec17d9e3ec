"""Gives the Triton kernels their tiles and arguments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from relpos_jax.arrays import Queries
from relpos_jax.attention.kernels import block_width
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.parts import Part
from relpos_jax.attention.tiled import fused
from relpos_jax.attention.tiled.fused import Inputs, Plan, ResultShapes, Spans, TiledMask, Upstream
from relpos_jax.attention.tiled.split import attend_in_parts
from relpos_jax.errors import needs_extra

with needs_extra("gpu", "The gpu backend"):
    from relpos_jax.attention.gpu import kernels, launch

_SMALL_SHARED_BYTES = 128 << 10  # As on an L4, an A10 or an RTX card.

# Where a kernel cannot help spilling, ptxas may otherwise give up, and keep only 32.
_MOST_REGISTERS = 255


def attend(operands: Operands, **options: Any) -> Queries:
    return attend_part(operands, **options).out.astype(operands.v.dtype)


def attend_part(
    operands: Operands,
    tile: int | None = None,
    call: launch.TritonCall = launch.call,
    capability: int | None = None,
) -> Part:
    """Computes the formula. Another `call` can interpret the kernels, and a `capability` names a card not at hand."""
    head_dim = block_width(operands.head_dim)
    capability = capability or launch.local_capability()
    if tile is None:  # The largest that fit the card's shared memory, as `make compile-gpu` checks.
        is_float32 = operands.q.dtype == jnp.float32
        is_wide = head_dim > 128 or (head_dim == 128 and is_float32 and not _is_roomy(capability))
        tile = (32 if is_float32 else 64) // (2 if is_wide else 1)
    sweep = functools.partial(fused.sweep, functools.partial(_launch, call, capability), tile, block_width)
    return attend_in_parts(sweep, operands, min_keys=tile)


def _is_roomy(capability: int) -> bool:
    return launch.shared_bytes(capability) > _SMALL_SHARED_BYTES


def _launch(
    call: launch.TritonCall,
    capability: int,
    plan: Plan,
    spans: Spans,
    inputs: Inputs,
    masks: TiledMask,
    upstream: Upstream | None,
    shapes: ResultShapes,
) -> list[Array | None]:
    given = spans, fused.unmasked_spans(plan, masks), *inputs, *masks, *(upstream or ())
    # A kernel has fixed arguments and three results. Whatever is absent gets a stand-in, which it never touches.
    arrays = [spans if x is None else x for x in given]
    slots = shapes + [None] * (3 - len(shapes))
    out_shape = [shape or jax.ShapeDtypeStruct((1,), jnp.float32) for shape in slots]

    results = call(
        *arrays,
        out_shape=out_shape,
        kernel=kernels.backward if upstream else kernels.forward,
        grid=(plan.lines, plan.heads, len(inputs.q)),
        num_warps=_warps(plan),
        num_stages=_stages(plan, capability),
        maxnreg=_MOST_REGISTERS if plan.skews else None,
        plan=plan,
        capability=capability,
    )
    return [None if shape is None else result for shape, result in zip(shapes, results, strict=False)]


# These two were tuned on an H100, at head sizes 64, 128 and 256.


def _warps(plan: Plan) -> int:
    """A warp takes 16 rows. More warps than that repeat work, and pay only where the sums would spill."""
    if plan.skews and plan.head_dim >= 128 and (plan.along == "diagonals" or plan.tile < 64):
        return 8
    return 2 if plan.tile <= 32 and plan.head_dim <= 64 and not plan.skews else 4


def _stages(plan: Plan, capability: int) -> int:
    """Two stages fetch the next tile's inputs during this one's products, and take twice the shared memory."""
    if not _is_roomy(capability) or (capability < 90 and plan.along == "columns"):  # There two would spill on an A100.
        return 1
    if plan.skews:
        would_spill = plan.along == "diagonals" and plan.tile >= 64 and plan.has_values
        return 2 if plan.head_dim <= 64 and not would_spill else 1
    return 2 if plan.head_dim <= 128 else 1
