"""Chooses the tiles, says which blocks each program of the grid reads, and launches the Pallas kernels."""

import functools
from collections.abc import Callable

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, PyTree

from relpos_jax.arrays import Queries
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.tiled import fused
from relpos_jax.attention.tiled.fused import Inputs, Plan, ResultShapes, Spans, TiledMask, Upstream
from relpos_jax.attention.tiled.split import attend_in_parts
from relpos_jax.attention.tpu import kernels
from relpos_jax.attention.tpu.kernels import Place

Interpret = bool | pltpu.InterpretParams


def attend(operands: Operands, tile: int | None = None, interpret: Interpret = False) -> Queries:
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
    # A band is two blocks of its table, so each table is passed twice.
    tables = {"bias": inputs.bias, "key_table": inputs.key_table, "value_table": inputs.value_table}
    arrays = (inputs._replace(**jax.tree.map(lambda table: (table, table), tables)), masks, upstream)

    longest_walk = plan.rows if plan.along == "diagonals" else min(plan.steps, plan.diagonals)
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(*inputs.q.shape[:2], plan.lines, longest_walk),
        in_specs=list(map(_of_those_present, arrays, _input_blocks(plan))),
        out_specs=[jax.tree.map(_result_block, shapes)],
    )
    kernel = kernels.backward if upstream else kernels.forward
    (results,) = pl.pallas_call(
        functools.partial(kernel, plan),
        [shapes],
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")),
        interpret=interpret,
        name=f"attention_{kernel.__name__}_along_{plan.along}",
    )(spans, *arrays)
    return results


def _input_blocks(plan: Plan) -> list[PyTree[pl.BlockSpec]]:
    """Says which block of each field of `Inputs`, `TiledMask` and `Upstream` a tile needs."""
    n = plan.tile

    def block(shape: tuple[int | None, ...], index: Callable[[Place], tuple[Array | int, ...]]) -> pl.BlockSpec:
        return pl.BlockSpec(shape, lambda *program: index(kernels.place(plan, *program)))

    def by_query(width: int) -> pl.BlockSpec:
        return block((None, None, n, width), lambda at: (at.example, at.head, at.row, 0))

    def by_key(width: int) -> pl.BlockSpec:
        return block((None, None, n, width), lambda at: (at.example, at.head, at.column, 0))

    def band(width: int) -> tuple[pl.BlockSpec, pl.BlockSpec]:
        low = block((None, n, width), lambda at: (at.head, at.diagonal, 0))
        return low, block((None, n, width), lambda at: (at.head, at.diagonal + 1, 0))

    one_per_key = block((None, None, 1, n), lambda at: (at.example, at.head, 0, at.column))
    bound = block((None, n, 1), lambda at: (at.example, at.row, 0))
    key_mask = block((None, 1, n), lambda at: (at.example, 0, at.column))
    bias_band = (
        block((None, 1, n), lambda at: (at.head, 0, at.diagonal)),
        block((None, 1, n), lambda at: (at.head, 0, at.diagonal + 1)),
    )
    wide, narrow = plan.head_dim, plan.value_dim
    tables, key_bias = (bias_band, band(wide), band(narrow)), (one_per_key, by_query(1), one_per_key)
    return [
        (by_query(wide), by_key(wide), by_key(narrow), *tables, *key_bias),
        (bound, bound, key_mask, by_query(1)),
        (by_query(narrow), by_query(1), by_query(1), by_query(1)),
    ]


def _of_those_present(arrays: PyTree[Array], blocks: PyTree[pl.BlockSpec]) -> PyTree[pl.BlockSpec]:
    if arrays is None:
        return None
    return arrays._make(None if x is None else block for x, block in zip(arrays, blocks, strict=True))


def _result_block(result: jax.ShapeDtypeStruct) -> pl.BlockSpec:
    """Returns a line's own part of a result, which stays on chip for the whole walk."""
    return pl.BlockSpec(
        (None, None, None, *result.shape[3:]), lambda example, head, line, *_: (example, head, line, 0, 0)
    )
