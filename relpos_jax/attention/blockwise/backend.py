"""Lays the operands out in groups of heads and strips of queries for `strips`, and its results back."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from relpos_jax.arrays import Queries, ceil_div, pad_length
from relpos_jax.attention import sharding
from relpos_jax.attention.blockwise import whole_rows
from relpos_jax.attention.blockwise.strips import Asking, Geometry, Lookups, Softmax, StripMask, attend_strips
from relpos_jax.attention.blockwise.tiling import Tiling, choose_tiling, whole_rows_at_once
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.parts import Part
from relpos_jax.attention.reach import find_reach
from relpos_jax.attention.tiled.split import attend_in_parts


def attend(operands: Operands, tiling: Tiling | None = None, platform: str | None = None) -> Queries:
    """Computes the formula. By default the tiling is chosen from the shapes, for `platform` or the devices at hand."""
    platform = platform or sharding.platform()
    if operands.needs_whole_rows:
        return whole_rows.attend(operands, tiling.rows if tiling else whole_rows_at_once(platform))
    return attend_part(operands, tiling, platform).out.astype(operands.v.dtype)


def attend_part(operands: Operands, tiling: Tiling | None = None, platform: str | None = None) -> Part:
    sweep = functools.partial(_sweep, tiling=tiling, platform=platform or sharding.platform())
    return attend_in_parts(sweep, operands, min_keys=tiling.columns if tiling else 512)


def _sweep(operands: Operands, tiling: Tiling | None, platform: str) -> Part:
    batch, query_length, heads, _ = operands.q.shape
    key_length, mask = operands.key_length, operands.mask
    tiling = tiling or choose_tiling(operands, platform)
    rows = min(tiling.rows, query_length)
    columns = min(tiling.columns, key_length)
    strip_count = ceil_div(query_length, rows)

    def to_strips(x: Array, fill: int = 0) -> Array:
        """Reshapes [B, T, ...] to [strips, B, rows, ...]."""
        padded = pad_length(x, strip_count * rows, fill)
        return padded.reshape(batch, strip_count, rows, *x.shape[2:]).swapaxes(0, 1)

    def to_groups(x: Array, head_axis: int, to: int) -> Array:
        """Splits the heads into groups. The groups go first, and the heads of a group to axis `to`."""
        x = x.reshape(*x.shape[:head_axis], heads // tiling.heads, tiling.heads, *x.shape[head_axis + 1 :])
        return jnp.moveaxis(x, (head_axis, head_axis + 1), (0, to))

    def restore(x: Float[Array, "groups strips H B rows ..."]) -> Float[Array, "B T H ..."]:
        x = jnp.moveaxis(x, (0, 1, 2), (3, 1, 4))
        return x.reshape(batch, strip_count * rows, heads, *x.shape[5:])[:, :query_length]

    # A tile that holds a visible key has its whole band within this margin of the visible offsets.
    margin = rows + columns
    lowest_offset = max(mask.offsets.start - margin, -key_length - rows)
    covered = range(lowest_offset, min(mask.offsets.stop + margin, query_length))
    band_origin = query_length - key_length - rows - lowest_offset
    # A GPU has no loops of its own: where the data ends one, the host waits to read each turn's result.
    most_tiles = ceil_div(min(rows + len(mask.offsets) - 1, key_length), columns)
    fixed_tiles = None if platform in ("cpu", "tpu") else most_tiles
    geometry = Geometry(
        rows, columns, band_origin, operands.scale, operands.dropout_rate, operands.dropout_step, fixed_tiles
    )

    # A query that sees nothing, padding included, must not widen its strip's walk.
    reach = find_reach(operands)
    blind = reach.first > reach.last
    first = to_strips(jnp.where(blind, key_length, reach.first).mT, fill=key_length)
    last = to_strips(jnp.where(blind, -1, reach.last).mT, fill=-1)
    if reach.differs_by_head:  # The heads of a group walk together.
        first, last = to_groups(first, 3, to=4).min(4), to_groups(last, 3, to=4).max(4)

    def attend_group(
        group: Int[Array, ""], asking: Asking, seeds: UInt32[Array, "n H B t"] | None, lookups: Lookups
    ) -> Softmax:
        starts = jnp.arange(strip_count, dtype=jnp.int32) * rows
        lowest, highest = (each[group] if reach.differs_by_head else each[..., 0] for each in (first, last))
        return attend_strips(geometry, asking, lookups, StripMask(starts, lowest, highest, seeds), mask.key_mask)

    seeds = operands.dropout.seeds if operands.dropout else None
    asking = Asking(operands.q, operands.key_bias.query if operands.key_bias else None)
    asking, seeds = jax.tree.map(lambda x: to_groups(to_strips(x), 3, to=2), (asking, seeds))
    lookups = jax.tree.map(lambda x: to_groups(x, 0, to=1), _lookups(operands, covered))
    found = lax.map(lambda group: attend_group(*group), (jnp.arange(heads // tiling.heads), asking, seeds, lookups))
    return Part(restore(found.out.mT), restore(lax.stop_gradient(found.peak)), restore(found.total))


def _lookups(operands: Operands, offsets: range) -> Lookups:
    """Lays out the keys, values and tables with the heads first and the length last."""
    heads = operands.q.shape[2]

    def lay_out(table: Array) -> Array:
        return jnp.moveaxis(jnp.broadcast_to(table, (heads, *table.shape[1:])), 1, -1)

    tables = operands.terms.over(offsets).map(lay_out)
    k, v = (x.transpose(2, 0, 3, 1) for x in (operands.k, operands.v))
    key_bias = rest = None
    if operands.key_bias is not None:
        key_bias, rest = (x.transpose(2, 0, 1) for x in (operands.key_bias.key, operands.key_bias.rest))
    return Lookups(k, v, key_bias, rest, tables.bias, tables.keys, tables.values, tables.queries)
