"""Chooses the tiles, says which blocks each program of the grid reads, and launches the Pallas kernels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.tree_util import KeyPath
from jaxtyping import Array

from relpos_jax.arrays import Queries
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.parts import Part
from relpos_jax.attention.tiled import fused
from relpos_jax.attention.tiled.fused import Inputs, Plan, ResultShapes, Spans, TiledMask, Upstream
from relpos_jax.attention.tiled.split import attend_in_parts
from relpos_jax.attention.tpu import kernels

Interpret = bool | pltpu.InterpretParams

# The field of a `Place` that picks the block along each axis, or None to take it whole. Other arrays lie as `q` does.
_AXES: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys(("k", "v"), ("example", "head", "column", None)),
    **dict.fromkeys(("key_bias", "key_bias_rest"), ("example", "head", None, "column")),
    **dict.fromkeys(("key_table", "value_table"), ("head", "diagonal", None)),
    **dict.fromkeys(("first", "last"), ("example", "row", None)),
    "bias": ("head", None, "diagonal"),
    "key_mask": ("example", None, "column"),
}


def attend(operands: Operands, **options: Any) -> Queries:
    return attend_part(operands, **options).out.astype(operands.v.dtype)


def attend_part(operands: Operands, tile: int | None = None, interpret: Interpret = False) -> Part:
    """Computes the formula. `interpret` is passed to Pallas, and a compiled `tile` is a multiple of 128."""
    if tile is None:
        tile = 256 if operands.query_length >= 512 else 128
    sweep = functools.partial(fused.sweep, functools.partial(_launch, interpret), tile, lambda size: size)
    return attend_in_parts(sweep, operands, min_keys=tile)


def _launch(
    interpret: Interpret,
    plan: Plan,
    spans: Spans,
    inputs: Inputs,
    masks: TiledMask,
    upstream: Upstream | None,
    shapes: ResultShapes,
) -> list[Array | None]:
    # A block's last two axes must fill whole vector registers, so the heads go before the tokens.
    q, k, v = (x.swapaxes(1, 2) for x in (inputs.q, inputs.k, inputs.v))
    inputs = inputs._replace(q=q, k=k, v=v)
    upstream = upstream and upstream._replace(g=upstream.g.swapaxes(1, 2))
    sums = jax.tree.map(functools.partial(_by_line, plan), shapes)

    # A band is two blocks of its table, so each table is passed twice.
    tables = {"bias": inputs.bias, "key_table": inputs.key_table, "value_table": inputs.value_table}
    arrays = (inputs._replace(**jax.tree.map(lambda table: (table, table), tables)), masks, upstream)

    longest_walk = plan.rows if plan.along == "diagonals" else min(plan.steps, plan.diagonals)
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(*inputs.q.shape[:2], plan.lines, longest_walk),
        in_specs=[jax.tree.map_with_path(functools.partial(_input_block, plan), each) for each in arrays],
        out_specs=[jax.tree.map(_result_block, sums)],
    )
    kernel = kernels.backward if upstream else kernels.forward
    (results,) = pl.pallas_call(
        functools.partial(kernel, plan),
        [sums],
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")),
        interpret=interpret,
        name=f"attention_{kernel.__name__}_along_{plan.along}",
    )(spans, *arrays)
    return jax.tree.map(_as_wanted, results, shapes)


def _by_line(plan: Plan, wanted: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """A kernel adds a result up where it lies, so each is in float32, with a block for each line."""
    if wanted.ndim > 4:
        return wanted
    batch, _, heads, width = wanted.shape
    return wanted.update(shape=(batch, heads, plan.lines, plan.tile, width), dtype=jnp.float32)


def _as_wanted(result: Array, wanted: jax.ShapeDtypeStruct) -> Array:
    return result if wanted.ndim > 4 else jax.lax.collapse(result, 2, 4).swapaxes(1, 2).astype(wanted.dtype)


def _input_block(plan: Plan, path: KeyPath, x: Array) -> pl.BlockSpec:
    """Returns the part of an array that a tile needs. `path` names its field, and for a table the half of the band."""
    field, *half = path
    axes = _AXES.get(field.name, ("example", "head", "row", None))
    sizes = {"example": None, "head": None, "row": plan.tile, "column": plan.tile, "diagonal": plan.tile}

    def index(*program: Array) -> tuple[Array | int, ...]:
        at = kernels.place(plan, *program)
        at = at._replace(diagonal=at.diagonal + 1) if half and half[0].idx else at
        return tuple(getattr(at, axis) if axis else 0 for axis in axes)

    return pl.BlockSpec([sizes[axis] if axis else size for axis, size in zip(axes, x.shape, strict=True)], index)


def _result_block(result: jax.ShapeDtypeStruct) -> pl.BlockSpec:
    """Returns a line's own part of a result, which stays on chip for the whole walk."""
    return pl.BlockSpec(
        (None, None, None, *result.shape[3:]), lambda example, head, line, *_: (example, head, line, 0, 0)
    )
