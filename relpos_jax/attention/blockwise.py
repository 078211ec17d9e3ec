"""The formula in tiles, in pure JAX, with its own backward pass. Memory is linear in the length.

A strip of queries walks over tiles of keys with a running softmax, from the first key that any of
its queries sees to the last, so masked tiles cost nothing. The backward pass recomputes each tile's
weights from the saved log-sum-exp. A tile of t queries and s keys needs a band of t + s table rows.

Inside this file heads come first, and whatever a tile adds up has its length last, [H, B, D, T],
because XLA's CPU matmul shares work between cores only along a long last axis.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from relpos_jax.arrays import Keys, Queries, dot
from relpos_jax.attention.dropout import Dropout, multiplier
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.reference import skew, unskew
from relpos_jax.attention.split import EMPTY, LogSumExp, attend_in_parts
from relpos_jax.attention.terms import OffsetTerms

Tile = Float[Array, "H B t s"]


class _Plan(NamedTuple):
    """What is static in a sweep."""

    rows: int
    columns: int
    scale: float
    dropout_rate: float
    band_origin: int  # The table row at which the band of the tile at query 0 and key 0 starts.


class _Strip(NamedTuple):
    """What belongs to a strip of queries. A sweep holds these stacked over its strips."""

    start: Int[Array, ""]
    first: Int[Array, "B t"]
    last: Int[Array, "B t"]
    seeds: UInt32[Array, "H B t"] | None


class _Source(NamedTuple):
    """What queries read, whole or for one tile. Its gradient has the same form."""

    k: Float[Array, "H B D S"]
    v: Float[Array, "H B D S"]
    bias: Float[Array, "H N"] | None
    keys: Float[Array, "H D N"] | None
    values: Float[Array, "H D N"] | None


def attend(
    q: Queries,
    k: Keys,
    v: Keys,
    terms: OffsetTerms,
    mask: Mask,
    dropout: Dropout | None,
    scale: float,
    tile: tuple[int, int] | None = None,
) -> Queries:
    """The formula. `tile` is (queries, keys) per tile, and by default is chosen from the shapes."""
    sweep = functools.partial(_sweep, tile=tile)
    return attend_in_parts(sweep, tile[1] if tile else 512, q, k, v, terms, mask, dropout, scale)


def _tile_shape(queries: int, keys: int, terms: OffsetTerms, mask: Mask) -> tuple[int, int]:
    span = len(mask.offsets)
    rows, columns = 512, 512
    if span < 256 and queries > 256:
        rows = 32 if span < 64 else 64
    rows = -(-queries // -(-queries // rows))
    reach = min(keys, rows + span - 1)
    return rows, -(-reach // -(-reach // columns))


def _sweep(
    q: Queries,
    k: Keys,
    v: Keys,
    terms: OffsetTerms,
    mask: Mask,
    dropout: Dropout | None,
    scale: float,
    tile: tuple[int, int] | None,
) -> tuple[Queries, LogSumExp]:
    """Lays the arrays out in strips for `_attend_strips`, and its results back."""
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    rows, columns = tile or _tile_shape(queries, keys, terms, mask)
    rows, columns = min(rows, queries), min(columns, keys)
    count = -(-queries // rows)

    def to_strips(x: Array, fill: int = 0) -> Array:
        padding = [(0, 0), (0, count * rows - queries)] + [(0, 0)] * (x.ndim - 2)
        x = jnp.pad(x, padding, constant_values=fill).reshape(batch, count, rows, *x.shape[2:])
        return x.swapaxes(0, 1) if x.ndim == 3 else jnp.moveaxis(x, (1, 3), (0, 1))

    def from_strips(x: Array) -> Array:
        x = jnp.moveaxis(x, (0, 1), (1, 3))
        return x.reshape(batch, count * rows, *x.shape[3:])[:, :queries]

    blind = mask.first > mask.last
    strips = _Strip(
        jnp.arange(count, dtype=jnp.int32) * rows,
        to_strips(jnp.where(blind, keys, mask.first), keys),
        to_strips(jnp.where(blind, -1, mask.last), -1),
        None if dropout is None else to_strips(dropout.seeds),
    )
    margin = rows + columns  # A tile that holds a visible key has its whole band within this margin.
    covered = range(max(mask.offsets.start - margin, -keys - rows), min(mask.offsets.stop + margin, queries))
    tables = terms.over(covered).map(lambda x: jnp.moveaxis(jnp.broadcast_to(x, (heads, *x.shape[1:])), 1, -1))
    source = _Source(k.transpose(2, 0, 3, 1), v.transpose(2, 0, 3, 1), tables.bias, tables.keys, tables.values)
    origin = queries - keys - rows - covered.start
    plan = _Plan(rows, columns, scale, dropout.rate if dropout else 0.0, origin)
    out, lse = _attend_strips(plan, to_strips(q), source, strips, mask.keys)
    return from_strips(out), from_strips(lse)


def _forward(
    plan: _Plan, q: Float[Array, "n H B t D"], source: _Source, strips: _Strip, key_mask: Bool[Array, "B S"]
) -> tuple[Float[Array, "n H B t D"], Float[Array, "n H B t"]]:
    def attend_strip(q: Array, strip: _Strip) -> tuple[Array, Array]:
        def visit(state: tuple[Array, ...], tile: _Source, s: Tile, keep: Tile | None, _: Any) -> Any:
            peak, total, out = state
            new_peak = jnp.maximum(peak, s.max(-1))
            p, decay = jnp.exp(s - new_peak[..., None]), jnp.exp(peak - new_peak)
            mixed = _mix(p if keep is None else p * keep, tile.v, tile.values)
            return new_peak, total * decay + p.sum(-1), out * decay[:, :, None] + mixed

        out = jnp.zeros_like(q.mT, jnp.promote_types(q.dtype, jnp.float32))
        total = jnp.zeros_like(out[:, :, 0])
        peak, total, out = _walk(plan, q, source, strip, key_mask, visit, (total + EMPTY, total, out))
        total = jnp.where(total == 0, 1, total)
        return (out / total[:, :, None]).mT, peak + jnp.log(total)

    return lax.map(lambda x: attend_strip(*x), (q, strips))


def _backward(plan: _Plan, saved: tuple[Any, ...], cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    (q, source, strips, key_mask), (out, lse), (d_out, d_lse) = *saved, cotangents
    delta = (out * d_out).sum(-1) - d_lse

    def differentiate_strip(d_source: _Source, x: tuple[Any, ...]) -> tuple[_Source, Array]:
        q, strip, lse, delta, g = x
        q_by_feature, g_by_feature = lax.optimization_barrier((q.mT, g.mT))

        def visit(state: tuple[Any, ...], tile: _Source, s: Tile, keep: Tile | None, at: _Source) -> Any:
            d_q, d_source = state
            p, d_p = jnp.exp(s - lse[..., None]), _match(g, tile.v, tile.values)
            d_s = p * ((d_p if keep is None else d_p * keep) - delta[..., None])
            d_k, d_keys = _credit(d_s, q_by_feature, tile.keys)
            d_v, d_values = _credit(p if keep is None else p * keep, g_by_feature, tile.values)
            d_bias = None if tile.bias is None else _unskew(d_s).sum((1, 2))
            d_tile = _Source(d_k, d_v, d_bias, d_keys, d_values)
            return d_q + _mix(d_s, tile.k, tile.keys), jax.tree.map(_add_at, d_source, d_tile, at)

        d_q = jnp.zeros_like(q_by_feature, out.dtype)
        d_q, d_source = _walk(plan, q, source, strip, key_mask, visit, (d_q, d_source))
        return d_source, (plan.scale * d_q.mT).astype(q.dtype)

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, out.dtype), source)
    d, d_q = lax.scan(differentiate_strip, zeros, (q, strips, lse, delta, d_out.astype(q.dtype)))
    d = d._replace(k=plan.scale * d.k, keys=None if d.keys is None else plan.scale * d.keys)
    return d_q, jax.tree.map(lambda d_x, x: d_x.astype(x.dtype), d, source), None, None


def _forward_and_save(plan: _Plan, *inputs: Any) -> tuple[Any, Any]:
    results = _forward(plan, *inputs)
    return results, (inputs, results)


_attend_strips = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_attend_strips.defvjp(_forward_and_save, _backward)


def _walk(
    plan: _Plan, q: Array, source: _Source, strip: _Strip, key_mask: Array, visit: Callable[..., Any], state: Any
) -> Any:
    """Folds `visit(state, tile, masked scores, dropout multiplier, tile's place)` over a strip's tiles."""
    rows, columns, keys = plan.rows, plan.columns, key_mask.shape[1]
    lowest = strip.first.min()

    def step(index: Array | int, state: Any) -> Any:
        wanted = lowest + index * columns
        start = jnp.minimum(wanted, keys - columns)  # The last tile steps back, and masks what it repeats.
        band = plan.band_origin + start - strip.start
        at = _Source(start, start, *(None if table is None else band for table in source[2:]))
        sizes = _Source(columns, columns, *(None if table is None else rows + columns for table in source[2:]))
        tile = jax.tree.map(lambda x, i, size: lax.dynamic_slice_in_dim(x, i, size, -1), source, at, sizes)
        j = start + jnp.arange(columns, dtype=jnp.int32)
        visible = (jnp.maximum(strip.first, wanted)[..., None] <= j) & (j <= strip.last[..., None])
        visible &= lax.dynamic_slice_in_dim(key_mask, start, columns, -1)[:, None]
        s = plan.scale * _match(q, tile.k, tile.keys)
        if tile.bias is not None:
            s += skew(jnp.repeat(tile.bias[:, None, None], rows, axis=2))
        keep = None if strip.seeds is None else multiplier(strip.seeds[..., None], j, plan.dropout_rate)
        return visit(state, tile, jnp.where(visible, s, -jnp.inf), keep, at)

    if columns == keys:
        return step(0, state)
    return lax.fori_loop(0, (strip.last.max() - lowest) // columns + 1, step, state)


def _match(x: Float[Array, "H B t D"], y: Float[Array, "H B D s"], band: Array | None) -> Tile:
    """x_i . (y_j + band[offset]): the scores, and the gradient of the weights."""
    pairs = dot("hbtd,hbds->hbts", x, y)
    return pairs if band is None else pairs + skew(dot("hbtd,hdn->hbtn", x, band))


def _mix(w: Tile, y: Float[Array, "H B D s"], band: Array | None) -> Float[Array, "H B D t"]:
    """sum_j w_ij (y_j + band[offset]): the output, and the gradient of the queries."""
    w = w.astype(y.dtype)
    mixed = dot("hbds,hbts->hbdt", y, w)
    return mixed if band is None else mixed + dot("hdn,hbtn->hbdt", band, _unskew(w))


def _credit(w: Tile, x: Float[Array, "H B D t"], band: Array | None) -> tuple[Array, Array | None]:
    """sum_i w_ij x_i for each key and for each offset: the gradients of y and of its band."""
    w = w.astype(x.dtype)
    return dot("hbdt,hbts->hbds", x, w), None if band is None else dot("hbdt,hbtn->hdn", x, _unskew(w))


def _unskew(w: Tile) -> Float[Array, "H B t t+s"]:
    """`unskew`. XLA's CPU compiler vectorises a gather and not a pad, and a TPU wants the opposite."""

    def by_gather(w: Tile) -> Array:
        rows, columns = w.shape[-2:]
        j = jnp.arange(rows, dtype=jnp.int32)[:, None] + jnp.arange(-rows, columns, dtype=jnp.int32)
        row_starts = columns * jnp.arange(w.size // columns, dtype=jnp.int32).reshape(*w.shape[:-1], 1)
        picked = w.ravel().at[row_starts + j].get(mode="clip", wrap_negative_indices=False)
        return jnp.where((j >= 0) & (j < columns), picked, 0)

    return lax.platform_dependent(w, cpu=by_gather, default=unskew)


def _add_at(total: Array, part: Array, start: Array) -> Array:
    current = lax.dynamic_slice_in_dim(total, start, part.shape[-1], -1)
    return lax.dynamic_update_slice_in_dim(total, current + part, start, -1)
