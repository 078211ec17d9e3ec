"""The TPU and GPU kernels share this layout, this choice of tiles to visit, and the gradient's three walks.

Scores are cut into square tiles of side n. Tile (i, j) lies on diagonal j - i, and needs a band of 2n table
rows, of which the entry in row r and column c uses n + c - r. Neighbouring diagonals share half a band.

One program of a kernel walks along one line of tiles, and alone writes that line's results. So nothing is
added atomically, and gradients are deterministic:

    along a row of tiles      the output; the gradients of q and of the queries' side of a key bias
    along a column            the gradients of k, v and the key bias
    along a diagonal          the gradients of the tables

A walk goes from the first tile on its line that any query sees and needs, to the last. A diagonal can have masked
tiles between those, where it passes from one document to the next.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from relpos_jax.arrays import at_least_float32, ceil_div, chosen_precision, pad_length
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.parts import Part, or_one
from relpos_jax.attention.reach import Reach, find_reach

Direction = Literal["rows", "columns", "diagonals"]


@dataclasses.dataclass(frozen=True)
class Plan:
    """A kernel is compiled for one plan. `rows`, `columns` and `diagonals` count tiles."""

    tile: int
    heads: int
    head_dim: int
    value_dim: int
    rows: int
    columns: int
    diagonals: int
    first_diagonal: int
    scale: float
    dropout_rate: float
    dropout_step: int
    has_bias: bool
    has_keys: bool
    has_values: bool
    has_key_bias: bool
    spans_by_head: bool
    may_round: bool
    along: Direction = "rows"

    @property
    def skews(self) -> bool:
        return self.has_keys or self.has_values

    @property
    def lines(self) -> int:
        return {"rows": self.rows, "columns": self.columns, "diagonals": self.diagonals}[self.along]

    @property
    def steps(self) -> int:
        return self.columns if self.along == "rows" else self.rows

    def locate(self, line: Array, step: Array) -> tuple[Array, Array]:
        """Returns the tile (i, j) at a step along a line."""
        if self.along == "rows":
            return line, step
        if self.along == "columns":
            return step, line
        return step, step + line + self.first_diagonal


class Inputs(NamedTuple):
    """These arrays have gradients, and fill whole tiles. The tables start with the band of the first diagonal."""

    q: Float[Array, "B T H D"]
    k: Float[Array, "B S H D"]
    v: Float[Array, "B S H D"]
    bias: Float[Array, "H 1 N"] | None
    key_table: Float[Array, "H N D"] | None
    value_table: Float[Array, "H N D"] | None
    key_bias: Float[Array, "B H 1 S"] | None
    query_bias: Float[Array, "B H T 1"] | None
    key_bias_rest: Float[Array, "B H 1 S"] | None


class TiledMask(NamedTuple):
    first: Int[Array, "B T 1"]
    last: Int[Array, "B T 1"]
    key_mask: Int[Array, "B 1 S"]
    seeds: UInt32[Array, "B H T 1"] | None


class Upstream(NamedTuple):
    """Holds the output's gradient, a row's peak and 1 / its total, and what the softmax's gradient subtracts."""

    g: Float[Array, "B T H D"]
    peak: Float[Array, "B H T 1"]
    share: Float[Array, "B H T 1"]
    delta: Float[Array, "B H T 1"]


# For each example, head and line, the first step of a run of tiles, and the step after its last.
Spans = Int[Array, "B*#H*lines*2"]

# Each result of a kernel is like `q`, `k` or `v`, or is [B, H, lines, ...] in float32. None stands for one not wanted.
ResultShapes = list[jax.ShapeDtypeStruct | None]

# The lowest and the highest column of tiles that each row of tiles needs.
_Columns = tuple[Int[Array, "B #H rows"], Int[Array, "B #H rows"]]

# Runs the forward kernel or, given an Upstream, the backward one.
Launch = Callable[[Plan, Spans, Inputs, TiledMask, Upstream | None, ResultShapes], Sequence[Array | None]]


def sweep(launch: Launch, tile: int, width: Callable[[int], int], operands: Operands) -> Part:
    """Attends to the keys that the mask admits. A head of size d is padded with zeros to `width(d)`."""
    reach = find_reach(operands)
    plan = _make_plan(operands, tile, width, reach.differs_by_head)
    columns = _columns_needed(reach, plan)
    out, peak, total = _attend(launch, plan, _lay_out_inputs(operands, plan), _lay_out_masks(operands, plan), columns)
    out = at_least_float32(out[:, : operands.query_length, :, : operands.value_dim])
    peak, total = (x.swapaxes(1, 2)[:, : operands.query_length, :, 0] for x in (peak, total))
    return Part(out, jax.lax.stop_gradient(peak), total)


def _make_plan(operands: Operands, tile: int, width: Callable[[int], int], spans_by_head: bool = False) -> Plan:
    rows = ceil_div(operands.query_length, tile)
    columns = ceil_div(operands.key_length, tile)

    # Query t stands at key position t + past, so the key at offset d is in column t + past + d.
    past = operands.key_length - operands.query_length
    offsets = operands.mask.offsets
    first_diagonal = max((past + offsets[0]) // tile, 1 - rows)
    last_diagonal = min(ceil_div(past + offsets[-1], tile), columns - 1)

    return Plan(
        tile=tile,
        heads=operands.q.shape[2],
        head_dim=width(operands.head_dim),
        value_dim=width(operands.value_dim),
        rows=rows,
        columns=columns,
        diagonals=last_diagonal - first_diagonal + 1,
        first_diagonal=first_diagonal,
        scale=float(operands.scale),
        dropout_rate=operands.dropout_rate,
        dropout_step=operands.dropout_step,
        has_bias=operands.terms.bias is not None,
        has_keys=operands.terms.keys is not None,
        has_values=operands.terms.values is not None,
        has_key_bias=operands.key_bias is not None,
        spans_by_head=spans_by_head,
        may_round=may_round(),
    )


def may_round() -> bool:
    """Returns whether the user lets a product round float32 to the 10 bits of TensorFloat-32."""
    return chosen_precision() in ("default", "bfloat16", "high", "tensorfloat32")


def _lay_out_inputs(operands: Operands, plan: Plan) -> Inputs:
    def widen(x: Array) -> Array:
        width = plan.head_dim if x.shape[-1] == operands.head_dim else plan.value_dim
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])

    def lay_out_table(table: Array) -> Array:
        table = jnp.broadcast_to(table, (plan.heads, *table.shape[1:]))
        is_bias = table.ndim == 2
        return table[:, None] if is_bias else widen(table)

    # The first diagonal's band starts one tile before that diagonal, and each diagonal adds half a band.
    past = operands.key_length - operands.query_length
    first_offset = (plan.first_diagonal - 1) * plan.tile - past
    offsets = range(first_offset, first_offset + (plan.diagonals + 1) * plan.tile)
    tables = operands.terms.over(offsets).map(lay_out_table)

    q, k, v = (widen(_whole_tiles(x, plan)) for x in (operands.q, operands.k, operands.v))
    key = query = rest = None
    if operands.key_bias is not None:
        key, query, rest = (_whole_tiles(x, plan).swapaxes(1, 2)[:, :, None] for x in operands.key_bias)
        query = query.mT
    return Inputs(q, k, v, tables.bias, tables.keys, tables.values, key, query, rest)


def _lay_out_masks(operands: Operands, plan: Plan) -> TiledMask:
    seeds = None
    if operands.dropout is not None:
        seeds = _whole_tiles(operands.dropout.seeds, plan).swapaxes(1, 2)[..., None]
    return TiledMask(
        first=_whole_tiles(operands.mask.first, plan)[..., None],
        last=_whole_tiles(operands.mask.last, plan, fill=-1)[..., None],
        key_mask=_whole_tiles(operands.mask.key_mask.astype(jnp.int32), plan)[:, None],
        seeds=seeds,
    )


def _whole_tiles(x: Array, plan: Plan, fill: int = 0) -> Array:
    return pad_length(x, ceil_div(x.shape[1], plan.tile) * plan.tile, fill)


def _columns_needed(reach: Reach, plan: Plan) -> _Columns:
    def by_row(ends: Int[Array, "B #H T"], fill: int) -> Int[Array, "B rows tile #H"]:
        tiles = jnp.where(reach.first <= reach.last, ends // plan.tile, fill).mT
        return _whole_tiles(tiles, plan, fill).reshape(len(ends), plan.rows, plan.tile, -1)

    return by_row(reach.first, plan.columns).min(2).mT, by_row(reach.last, -1).max(2).mT


_Results = tuple[Array, Array, Array]  # The output, the peak and the total.
_Saved = tuple[Inputs, TiledMask, _Columns, _Results]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(launch: Launch, plan: Plan, inputs: Inputs, masks: TiledMask, columns: _Columns) -> _Results:
    like_out = jax.ShapeDtypeStruct((*inputs.q.shape[:3], plan.value_dim), inputs.v.dtype)
    out, *sums = _walk(launch, plan, inputs, masks, columns, None, "rows", [like_out, (plan.tile, 1), (plan.tile, 1)])
    peak, total = (x.reshape(*x.shape[:2], -1, 1) for x in sums)
    return out, peak, total


def _attend_and_save(
    launch: Launch, plan: Plan, inputs: Inputs, masks: TiledMask, columns: _Columns
) -> tuple[_Results, _Saved]:
    results = _attend(launch, plan, inputs, masks, columns)
    return results, (inputs, masks, columns, results)


def _backward(launch: Launch, plan: Plan, saved: _Saved, cotangents: _Results) -> tuple[Inputs, None, None]:
    inputs, masks, columns, (out, peak, total) = saved
    d_out, _, d_total = cotangents
    delta = (at_least_float32(out) * d_out).sum(-1, keepdims=True).swapaxes(1, 2) - total * d_total
    walk = functools.partial(
        _walk, launch, plan, inputs, masks, columns, Upstream(d_out, peak, 1 / or_one(total), delta)
    )

    d_q, d_query_bias = walk("rows", [inputs.q, (plan.tile, 1) if plan.has_key_bias else None])
    d_k, d_v, d_key_bias = walk("columns", [inputs.k, inputs.v, (1, plan.tile) if plan.has_key_bias else None])

    band = 2 * plan.tile
    bands = [
        (1, band) if plan.has_bias else None,
        (band, plan.head_dim) if plan.has_keys else None,
        (band, plan.value_dim) if plan.has_values else None,
    ]
    d_bias = d_keys = d_values = None
    if any(bands):  # If no table learns, as in ALiBi, the compiler drops this walk.
        d_bias, d_keys, d_values = jax.tree.map(_join_bands, walk("diagonals", bands))

    d_rest = jax.tree.map(jnp.zeros_like, inputs.key_bias_rest)
    gradients = Inputs(d_q, d_k, d_v, d_bias, d_keys, d_values, d_key_bias, d_query_bias, d_rest)
    return jax.tree.map(lambda d, x: d.reshape(x.shape).astype(x.dtype), gradients, inputs), None, None


_attend.defvjp(_attend_and_save, _backward)


def _walk(
    launch: Launch,
    plan: Plan,
    inputs: Inputs,
    masks: TiledMask,
    columns: _Columns,
    upstream: Upstream | None,
    along: Direction,
    results: Sequence[Array | jax.ShapeDtypeStruct | tuple[int, int] | None],
) -> PyTree[Array]:
    """Launches one kernel. Each of `results` is an array that it is like, or the shape of a block for each line."""
    plan, q = dataclasses.replace(plan, along=along), jax.typeof(inputs.q)

    def shape_of(result: Array | jax.ShapeDtypeStruct | tuple[int, int]) -> jax.ShapeDtypeStruct:
        if isinstance(result, tuple):
            result = jax.ShapeDtypeStruct((q.shape[0], plan.heads, plan.lines, *result), jnp.float32)
        shape = jax.ShapeDtypeStruct(result.shape, result.dtype)
        if q.manual_axis_type.varying:  # Within a caller's `shard_map`, a result must say that it varies as `q` does.
            return shape.update(sharding=q.sharding.update(spec=jax.P()), manual_axis_type=q.manual_axis_type)
        return shape

    shapes = [None if each is None else shape_of(each) for each in results]
    return list(launch(plan, _spans(plan, columns), inputs, masks, upstream, shapes))


def _spans(plan: Plan, columns: _Columns) -> Spans:
    live, step = _between(plan, *columns), jnp.arange(plan.steps, dtype=jnp.int32)
    start = jnp.where(live, step, plan.steps).min(-1)
    stop = jnp.where(live, step + 1, 0).max(-1)
    return jnp.stack([start, stop], -1).ravel()


def unmasked_spans(plan: Plan, masks: TiledMask) -> Spans:
    """Finds each line's first run of tiles in which every query sees every key, and which so need no mask."""
    lowest = ceil_div(masks.first.reshape(-1, plan.rows, plan.tile).max(-1), plan.tile)
    highest = (masks.last.reshape(-1, plan.rows, plan.tile).min(-1) + 1) // plan.tile - 1
    has_no_padding = masks.key_mask.reshape(-1, plan.columns, plan.tile).all(-1)
    unmasked = _between(plan, lowest, highest) & jnp.take(has_no_padding, _columns(plan), axis=1, mode="clip")

    step = jnp.arange(plan.steps, dtype=jnp.int32)
    start = jnp.where(unmasked, step, plan.steps).min(-1)
    stop = jnp.where(~unmasked & (step > start[..., None]), step, plan.steps).min(-1)
    return jnp.stack([start, stop], -1).ravel()


def _between(
    plan: Plan, lowest: Int[Array, "*B rows"], highest: Int[Array, "*B rows"]
) -> Bool[Array, "*B lines steps"]:
    """Marks the tiles that lie within their row's bounds. A tile's row is its line along rows, and else its step."""
    column, other_axis = _columns(plan), -1 if plan.along == "rows" else -2
    return (jnp.expand_dims(lowest, other_axis) <= column) & (column <= jnp.expand_dims(highest, other_axis))


def _columns(plan: Plan) -> Int[Array, "lines steps"]:
    return plan.locate(*jnp.indices((plan.lines, plan.steps)))[1]


def _join_bands(bands: Float[Array, "B H diagonals ..."]) -> Float[Array, "H diagonals+1 half"]:
    """Adds up the examples, and the halves in which neighbouring bands overlap."""
    summed = jax.lax.optimization_barrier(bands.sum(0))  # Or else XLA sums them again for each use.
    lower, upper = jnp.split(summed.reshape(*bands.shape[1:3], -1), 2, axis=-1)
    return jnp.pad(lower, ((0, 0), (0, 1), (0, 0))) + jnp.pad(upper, ((0, 0), (1, 0), (0, 0)))
