"""Computes the formula in Pallas. `tiled.fused` explains the tiles and the walks.

The grid is (example, head, line, count of tiles visited). A kernel's arguments are references to blocks.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, PyTree

from relpos_jax.arrays import chosen_precision
from relpos_jax.attention.dropout import multiplier
from relpos_jax.attention.parts import EMPTY, or_one
from relpos_jax.attention.tiled.fused import Inputs, Plan, Spans, TiledMask, Upstream

Tile = Float[Array, "n n"]
Refs: TypeAlias = PyTree[jax.Ref]


class Place(NamedTuple):
    """Says which tile a program of the grid names, and whether it has work to do there."""

    example: Array
    head: Array
    row: Array
    column: Array
    diagonal: Array
    has_work: Array


def place(plan: Plan, example: Array, head: Array, line: Array, count: Array, spans: Spans) -> Place:
    """A program with no tile left names its last one again: only a block named twice running is not fetched."""
    span = 2 * ((example * plan.heads + head if plan.spans_by_head else example) * plan.lines + line)
    start, stop = spans[span], spans[span + 1]
    row, column = plan.locate(line, jnp.minimum(start + count, stop - 1))
    row = jnp.clip(row, 0, plan.rows - 1)
    column = jnp.clip(column, 0, plan.columns - 1)
    diagonal = jnp.clip(column - row - plan.first_diagonal, 0, plan.diagonals - 1)
    return Place(example, head, row, column, diagonal, has_work=start + count < stop)


def forward(plan: Plan, spans: Spans, inputs: Refs, masks: TiledMask, _: None, results: Refs) -> None:
    out, peak, total = results

    @pl.when(pl.program_id(3) == 0)
    def _start() -> None:
        out[...] = jnp.zeros_like(out)
        total[...] = jnp.zeros_like(total)
        peak[...] = jnp.full_like(peak, EMPTY)

    def visit(x: Inputs, scores: Tile, keep: Tile | float) -> None:
        new_peak = jnp.maximum(peak[...], scores.max(1, keepdims=True))
        p = jnp.exp(scores - new_peak)
        decay = jnp.exp(peak[...] - new_peak)
        out[...] = out[...] * decay + _mix(p * keep, x.v, x.value_table)
        total[...] = total[...] * decay + p.sum(1, keepdims=True)
        peak[...] = new_peak

    _visit_unless_masked(plan, spans, inputs, masks, visit)

    @pl.when(pl.program_id(3) == pl.num_programs(3) - 1)
    def _finish() -> None:
        out[...] = out[...] / or_one(total[...])


def backward(plan: Plan, spans: Spans, inputs: Refs, masks: TiledMask, upstream: Upstream, results: Refs) -> None:
    @pl.when(pl.program_id(3) == 0)
    def _start() -> None:
        for result in jax.tree.leaves(results):
            result[...] = jnp.zeros_like(result)

    def visit(x: Inputs, scores: Tile, keep: Tile | float) -> None:
        g, peak, share, delta = (ref[...] for ref in upstream)
        p = jnp.exp(scores - peak) * share
        d_scores = p * (_match(g, x.v, x.value_table) * keep - delta)
        if plan.along == "rows":
            d_q, d_query_bias = results
            d_q[...] += plan.scale * _mix(d_scores, x.k, x.key_table)
            if plan.has_key_bias:
                d_query_bias[...] -= d_scores.sum(1, keepdims=True)
        elif plan.along == "columns":
            d_k, d_v, d_key_bias = results
            d_k[...] += plan.scale * _dot(d_scores.astype(g.dtype), x.q, (0, 0))
            d_v[...] += _dot((p * keep).astype(g.dtype), g, (0, 0))
            if plan.has_key_bias:
                d_key_bias[...] += d_scores.sum(0, keepdims=True)
        else:
            d_bias, d_key_band, d_value_band = results
            by_offset = _unskew(d_scores.astype(g.dtype))
            if plan.has_bias:
                d_bias[...] += by_offset.astype(jnp.float32).sum(0, keepdims=True)
            if plan.has_keys:
                d_key_band[...] += plan.scale * _dot(by_offset, x.q, (0, 0))
            if plan.has_values:
                d_value_band[...] += _dot(_unskew((p * keep).astype(g.dtype)), g, (0, 0))

    _visit_unless_masked(plan, spans, inputs, masks, visit)


def _visit_unless_masked(
    plan: Plan, spans: Spans, inputs: Refs, masks: TiledMask, visit: Callable[[Inputs, Tile, Tile | float], None]
) -> None:
    """Calls `visit(this tile's inputs, its masked scores, its dropout multiplier)`."""
    example, head, line, count = (pl.program_id(axis) for axis in range(4))
    at = place(plan, example, head, line, count, spans)

    @pl.when(at.has_work)
    def _visit() -> None:
        x = inputs._replace(
            q=inputs.q[...],
            k=inputs.k[...],
            v=inputs.v[...],
            bias=_read_band(inputs.bias, axis=1),
            key_table=_read_band(inputs.key_table, axis=0),
            value_table=_read_band(inputs.value_table, axis=0),
        )
        scores = plan.scale * _match(x.q, x.k, x.key_table)
        if x.bias is not None:
            scores += _skew(jnp.broadcast_to(x.bias, (plan.tile, 2 * plan.tile)))
        if plan.has_key_bias:
            scores += (inputs.key_bias[...] - inputs.query_bias[...]) + inputs.key_bias_rest[...]
        j = at.column * plan.tile + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        visible = (masks.first[...] <= j) & (j <= masks.last[...]) & (masks.key_mask[...] != 0)
        keep = 1.0 if masks.seeds is None else multiplier(masks.seeds[...], j, plan.dropout_rate, plan.dropout_step)
        visit(x, jnp.where(visible, scores, -jnp.inf), keep)


def _read_band(halves: Refs, axis: int) -> Array | None:
    if halves is None:
        return None
    return jnp.concatenate([half[...] for half in halves], axis)


def _match(x: Array, y: Array, band: Array | None) -> Tile:
    """Returns x_i . (y_j + band[offset])."""
    pairs = _dot(x, y, (1, 1))
    if band is not None:
        pairs += _skew(_dot(x, band, (1, 1)))
    return pairs


def _mix(w: Tile, y: Array, band: Array | None) -> Array:
    """Returns sum_j w_ij (y_j + band[offset])."""
    w = w.astype(y.dtype)
    mixed = _dot(w, y)
    if band is not None:
        mixed += _dot(_unskew(w), band)
    return mixed


def _skew(x: Float[Array, "n 2n"]) -> Tile:
    return pltpu.roll(x, 0, 1, stride=1, stride_axis=0)[:, len(x) :]


def _unskew(x: Tile) -> Float[Array, "n 2n"]:
    """A TPU rolls only so that each row goes further right than the one above, and reverses rows only by a
    product. So the rows are reversed, rolled, and reversed again."""
    row, column = (lax.broadcasted_iota(jnp.int32, x.shape, axis) for axis in (0, 1))
    reverse = jnp.where(row + column == len(x) - 1, 1.0, 0.0).astype(x.dtype)
    wide = jnp.concatenate([_dot(reverse, x), jnp.zeros(x.shape, jnp.float32)], axis=1)
    return _dot(reverse, pltpu.roll(wide, 1, 1, stride=1, stride_axis=0).astype(x.dtype)).astype(x.dtype)


def _dot(a: Array, b: Array, axes: tuple[int, int] = (1, 0)) -> Array:
    contraction = ((axes[:1], axes[1:]), ((), ()))
    # Mosaic has only these two precisions, and refuses the higher for bfloat16.
    in_one_pass = a.dtype == jnp.bfloat16 or chosen_precision() in ("default", "bfloat16")
    precision = lax.Precision.DEFAULT if in_one_pass else lax.Precision.HIGHEST
    return lax.dot_general(a, b, contraction, precision, preferred_element_type=jnp.float32)
