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
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Bool, Float, Int, UInt32

from relpos_jax.arrays import Keys, Queries, dot
from relpos_jax.attention.dropout import Dropout, multiplier
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.skews import skew, spread, unskew
from relpos_jax.attention.split import EMPTY, LogSumExp, attend_in_parts
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.attention.tiling import Tiling, choose_tiling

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
    tiling: Tiling | None = None,
) -> Queries:
    """The formula. By default the tiling is chosen from the shapes."""
    sweep = functools.partial(_sweep, tiling=tiling)
    return attend_in_parts(sweep, tiling.columns if tiling else 512, q, k, v, terms, mask, dropout, scale)


def _sweep(
    q: Queries,
    k: Keys,
    v: Keys,
    terms: OffsetTerms,
    mask: Mask,
    dropout: Dropout | None,
    scale: float,
    tiling: Tiling | None,
) -> tuple[Queries, LogSumExp]:
    """Lays the arrays out in groups of heads and strips of queries for `_attend_strips`, and its results back."""
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    rows, columns, group = tiling or choose_tiling(q, keys, mask)
    rows, columns, count = min(rows, queries), min(columns, keys), -(-queries // rows)

    def to_strips(x: Array, fill: int = 0) -> Array:
        padding = [(0, 0), (0, count * rows - queries)] + [(0, 0)] * (x.ndim - 2)
        return jnp.pad(x, padding, constant_values=fill).reshape(batch, count, rows, *x.shape[2:]).swapaxes(0, 1)

    def to_groups(x: Array, axis: int, to: int) -> Array:
        x = x.reshape(*x.shape[:axis], heads // group, group, *x.shape[axis + 1 :])
        return jnp.moveaxis(x, (axis, axis + 1), (0, to))

    def restore(x: Array) -> Array:
        x = jnp.moveaxis(x, (0, 1, 2), (3, 1, 4))
        return x.reshape(batch, count * rows, heads, *x.shape[5:])[:, :queries]

    margin = rows + columns  # A tile that holds a visible key has its whole band within this margin.
    covered = range(max(mask.offsets.start - margin, -keys - rows), min(mask.offsets.stop + margin, queries))
    plan = _Plan(rows, columns, scale, dropout.rate if dropout else 0.0, queries - keys - rows - covered.start)
    blind = mask.first > mask.last
    first, last = to_strips(jnp.where(blind, keys, mask.first), keys), to_strips(jnp.where(blind, -1, mask.last), -1)

    def attend_group(q: Array, seeds: Array | None, source: _Source) -> tuple[Array, Array]:
        strips = _Strip(jnp.arange(count, dtype=jnp.int32) * rows, first, last, seeds)
        return _attend_strips(plan, q, source, strips, mask.keys)

    by_query = jax.tree.map(lambda x: to_groups(to_strips(x), 3, 2), (q, dropout and dropout.seeds))
    tables = terms.over(covered).map(lambda x: jnp.moveaxis(jnp.broadcast_to(x, (heads, *x.shape[1:])), 1, -1))
    source = _Source(k.transpose(2, 0, 3, 1), v.transpose(2, 0, 3, 1), tables.bias, tables.keys, tables.values)
    out, lse = lax.map(lambda x: attend_group(*x), (*by_query, jax.tree.map(lambda x: to_groups(x, 0, 1), source)))
    return restore(out.mT), restore(lse)


def _forward(
    plan: _Plan, q: Float[Array, "n H B t D"], source: _Source, strips: _Strip, key_mask: Bool[Array, "B S"]
) -> tuple[Float[Array, "n H B D t"], Float[Array, "n H B t"]]:
    def attend_strip(q: Array, strip: _Strip) -> tuple[Array, Array]:
        def visit(state: tuple[Array, ...], tile: _Source, s: Tile, keep: Tile | None, _: Any) -> Any:
            peak, total, out = state
            new_peak = jnp.maximum(peak, s.max(-1))
            p, decay = jnp.exp(s - new_peak[..., None]), jnp.exp(peak - new_peak)
            mixed = _Weights.of(p if keep is None else p * keep, tile.values).mix(tile.v, tile.values)
            return new_peak, total * decay + p.sum(-1), out * decay[:, :, None] + mixed

        out = jnp.zeros_like(q.mT, jnp.promote_types(q.dtype, jnp.float32))
        total = jnp.zeros_like(out[:, :, 0])
        peak, total, out = _walk(plan, q, source, strip, key_mask, visit, (total + EMPTY, total, out))
        total = jnp.where(total == 0, 1, total)
        return out / total[:, :, None], peak + jnp.log(total)

    return lax.map(lambda x: attend_strip(*x), (q, strips))


def _backward(plan: _Plan, saved: tuple[Any, ...], cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    (q, source, strips, key_mask), (out, lse), bias_learns = saved
    d_out, d_lse = (jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in cotangents)

    def differentiate_strip(d_source: _Source, x: tuple[Any, ...]) -> tuple[_Source, Array]:
        q, strip, out, lse, d_out, d_lse = x
        delta = (out * d_out).sum(2) - d_lse
        g_by_feature = d_out.astype(q.dtype)
        q_by_feature, g = lax.optimization_barrier((q.mT, g_by_feature.mT))

        def visit(state: tuple[Any, ...], tile: _Source, s: Tile, keep: Tile | None, at: _Source) -> Any:
            d_q, d_source = state
            p, d_p = jnp.exp(s - lse[..., None]), _match(g, tile.v, tile.values)
            d_s = _Weights.of(p * ((d_p if keep is None else d_p * keep) - delta[..., None]), tile.keys)
            d_k, d_keys = d_s.credit(q_by_feature)
            d_v, d_values = _Weights.of(p if keep is None else p * keep, tile.values).credit(g_by_feature)
            d_bias = d_s.by_offset_total() if bias_learns else jax.tree.map(jnp.zeros_like, tile.bias)
            d_tile = _Source(d_k, d_v, d_bias, d_keys, d_values)
            return d_q + d_s.mix(tile.k, tile.keys), jax.tree.map(_add_at, d_source, d_tile, at)

        d_q = jnp.zeros_like(q_by_feature, out.dtype)
        d_q, d_source = _walk(plan, q, source, strip, key_mask, visit, (d_q, d_source))
        return d_source, (plan.scale * d_q.mT).astype(q.dtype)

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, out.dtype), source)
    d, d_q = lax.scan(differentiate_strip, zeros, (q, strips, out, lse, d_out, d_lse))
    d = d._replace(k=plan.scale * d.k, keys=None if d.keys is None else plan.scale * d.keys)
    return d_q, jax.tree.map(lambda d_x, x: d_x.astype(x.dtype), d, source), None, None


def _forward_and_save(plan: _Plan, *inputs: Any) -> tuple[Any, Any]:
    bias = inputs[1].bias
    inputs = custom_vjp_primal_tree_values(inputs)
    results = _forward(plan, *inputs)
    # A fixed bias, such as ALiBi's, needs no gradient. The flag is an empty tree, so that it stays static.
    return results, (inputs, results, [None] if bias is not None and bias.perturbed else [])


_attend_strips = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_attend_strips.defvjp(_forward_and_save, _backward, symbolic_zeros=True)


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
        bands = jax.tree.map(lambda table: _slice(table, band, rows + columns), source[2:])
        tile = _Source(_slice(source.k, start, columns), _slice(source.v, start, columns), *bands)
        j = start + jnp.arange(columns, dtype=jnp.int32)
        visible = (jnp.maximum(strip.first, wanted)[..., None] <= j) & (j <= strip.last[..., None])
        visible &= _slice(key_mask, start, columns)[:, None]
        s = plan.scale * _match(q, tile.k, tile.keys)
        if tile.bias is not None:
            s += spread(tile.bias, rows)[:, None]
        keep = None if strip.seeds is None else multiplier(strip.seeds[..., None], j, plan.dropout_rate)
        return visit(state, tile, jnp.where(visible, s, -jnp.inf), keep, at)

    if columns == keys:
        return step(0, state)
    return lax.fori_loop(0, (strip.last.max() - lowest) // columns + 1, step, state)


def _match(x: Float[Array, "H B t D"], y: Float[Array, "H B D s"], band: Array | None) -> Tile:
    """x_i . (y_j + band[offset]): the scores, and the gradient of the weights."""
    pairs = dot("hbtd,hbds->hbts", x, y)
    return pairs if band is None else pairs + skew(dot("hbtd,hdn->hbtn", x, band))


class _Weights(NamedTuple):
    """A tile by key and, if a table needs it, by offset."""

    by_key: Tile
    by_offset: Float[Array, "H B t t+s"] | None

    @classmethod
    def of(cls, w: Tile, band: Array | None) -> "_Weights":
        return cls(w, None if band is None else unskew(w))

    def mix(self, y: Float[Array, "H B D s"], band: Array | None) -> Float[Array, "H B D t"]:
        """sum_j w_ij (y_j + band[offset]): the output, and the gradient of the queries."""
        mixed = dot("hbds,hbts->hbdt", y, self.by_key.astype(y.dtype))
        if band is None or self.by_offset is None:
            return mixed
        return mixed + dot(
            "hbdn,hbtn->hbdt", jnp.repeat(band[:, None], y.shape[1], axis=1), self.by_offset.astype(y.dtype)
        )

    def credit(self, x: Float[Array, "H B D t"]) -> tuple[Array, Array | None]:
        """sum_i w_ij x_i for each key and for each offset: the gradients of y and of its band."""
        d_y = dot("hbdt,hbts->hbds", x, self.by_key.astype(x.dtype))
        return d_y, None if self.by_offset is None else dot("hbdt,hbtn->hbdn", x, self.by_offset.astype(x.dtype)).sum(1)

    def by_offset_total(self) -> Float[Array, "H t+s"]:
        """The gradient of the bias."""
        return unskew(self.by_key.sum(1)).sum(1) if self.by_offset is None else self.by_offset.sum((1, 2))


def _slice(x: Array, start: Array, size: int) -> Array:
    return lax.dynamic_slice_in_dim(x, start, size, -1, allow_negative_indices=False)


def _add_at(total: Array, part: Array, start: Array) -> Array:
    added = _slice(total, start, part.shape[-1]) + part
    return lax.dynamic_update_slice_in_dim(total, added, start, -1, allow_negative_indices=False)
