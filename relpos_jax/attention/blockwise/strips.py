"""Runs the forward and backward passes, one strip of queries at a time.

A strip walks over tiles of keys with a running softmax, from the first key that any of its queries sees
to the last, so masked tiles cost nothing. The backward pass recomputes each tile's weights from the
saved peak and total. Here n counts strips, t a strip's queries, and heads come first.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from relpos_jax.attention.blockwise.products import Tile, Weights, match, match_keys
from relpos_jax.attention.blockwise.skews import spread
from relpos_jax.attention.dropout import multiplier
from relpos_jax.attention.parts import EMPTY, or_one

Carry = TypeVar("Carry")
KeyMask = Bool[Array, "B S"]


class Geometry(NamedTuple):
    """Holds what is static in a sweep. The band of the tile at query 0 and key 0 starts at table row `band_origin`.

    With `fixed_tiles`, every walk visits that many, masked or not.
    """

    rows: int
    columns: int
    band_origin: int
    scale: float
    dropout_rate: float
    dropout_step: int
    fixed_tiles: int | None


class StripMask(NamedTuple):
    """Says where a strip of queries lies and what it sees. A sweep holds these stacked over its strips."""

    start: Int[Array, ""]
    first: Int[Array, "B t"]
    last: Int[Array, "B t"]
    seeds: UInt32[Array, "H B t"] | None


class Asking(NamedTuple):
    """Holds a strip's queries, and their side of a `KeyBias`. A sweep holds these stacked too."""

    q: Float[Array, "H B t D"]
    bias: Float[Array, "H B t"] | None


class Lookups(NamedTuple):
    """Holds what the queries read, whole or for one tile. Its gradient has the same form."""

    k: Float[Array, "H B D S"]
    v: Float[Array, "H B D S"]
    key_bias: Float[Array, "H B S"] | None
    key_bias_rest: Float[Array, "H B S"] | None
    bias: Float[Array, "H N"] | None
    key_table: Float[Array, "H D N"] | None
    value_table: Float[Array, "H D N"] | None
    query_table: Float[Array, "H D N"] | None


class _Visit(NamedTuple):
    """Holds one tile of a walk. `starts` says where each part of `lookups` lies in the whole."""

    lookups: Lookups
    starts: Lookups
    scores: Tile
    keep: Tile | None

    def dropped(self, x: Tile) -> Tile:
        return x if self.keep is None else x * self.keep


class Softmax(NamedTuple):
    """Holds the softmax so far. `total` is scaled by exp(-peak), and so is `out` until the last tile."""

    peak: Float[Array, "H B t"]
    total: Float[Array, "H B t"]
    out: Float[Array, "H B D t"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    """Holds what the backward pass needs. A fixed bias, such as ALiBi's, is spared its gradient."""

    inputs: tuple[Asking, Lookups, StripMask, KeyMask]
    results: Softmax
    bias_learns: bool = dataclasses.field(metadata={"static": True})


def _forward(geometry: Geometry, asking: Asking, lookups: Lookups, strips: StripMask, key_mask: KeyMask) -> Softmax:
    def add_tile(so_far: Softmax, tile: _Visit) -> Softmax:
        peak = jnp.maximum(so_far.peak, tile.scores.max(-1))
        p = jnp.exp(tile.scores - peak[..., None])
        decay = jnp.exp(so_far.peak - peak)
        value_band = tile.lookups.value_table
        mixed = Weights.of(tile.dropped(p), value_band).mix(tile.lookups.v, value_band)
        return Softmax(peak, so_far.total * decay + p.sum(-1), so_far.out * decay[:, :, None] + mixed)

    def attend_strip(asking: Asking, strip: StripMask) -> Softmax:
        shape = (*lookups.v.shape[:3], geometry.rows)
        out = jnp.zeros_like(asking.q, jnp.promote_types(asking.q.dtype, jnp.float32), shape)
        total = jnp.zeros_like(out[:, :, 0])
        nothing_yet = Softmax(total + EMPTY, total, out)
        peak, total, out = _walk(geometry, asking, lookups, strip, key_mask, add_tile, nothing_yet)
        return Softmax(peak, total, out / or_one(total)[:, :, None])

    return lax.map(lambda each: attend_strip(*each), (asking, strips))


def _forward_and_save(geometry: Geometry, *primals: PyTree) -> tuple[Softmax, _Saved]:
    _, lookups, _, _ = primals
    bias_learns = lookups.bias is not None and lookups.bias.perturbed
    inputs = custom_vjp_primal_tree_values(primals)
    results = _forward(geometry, *inputs)
    return results, _Saved(inputs, results, bias_learns)


def _backward(geometry: Geometry, saved: _Saved, cotangents: Softmax) -> tuple[Asking, Lookups, None, None]:
    asking, lookups, strips, key_mask = saved.inputs
    peak, total, out = saved.results
    _, d_total, d_out = (jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in cotangents)

    def differentiate_strip(d_lookups: Lookups, of_strip: PyTree) -> tuple[Lookups, Asking]:
        asking, strip, out, peak, total, d_out, d_total = of_strip
        q = asking.q
        delta = (out * d_out).sum(2) - total * d_total
        share = 1 / or_one(total)
        g_by_feature = d_out.astype(q.dtype)
        q_by_feature, g = lax.optimization_barrier((q.mT, g_by_feature.mT))

        def add_tile(gradients: tuple[Asking, Lookups], tile: _Visit) -> tuple[Asking, Lookups]:
            (d_q, d_query_bias), d_lookups = gradients
            k, v, _, rest, bias, key_band, value_band, query_band = tile.lookups
            p = jnp.exp(tile.scores - peak[..., None]) * share[..., None]
            d_p = tile.dropped(match(g, v, value_band))
            d_scores = Weights.of(p * (d_p - delta[..., None]), key_band)
            d_k, d_key_band = d_scores.credit(q_by_feature)
            d_v, d_value_band = Weights.of(tile.dropped(p), value_band).credit(g_by_feature)
            d_bias = d_scores.by_offset_total() if saved.bias_learns else jax.tree.map(jnp.zeros_like, bias)
            d_key_bias = None
            if d_query_bias is not None:
                d_key_bias, d_query_bias = d_scores.by_key.sum(2), d_query_bias - d_scores.by_key.sum(3)
            d_query_band = None
            if query_band is not None:
                _, pull_back = jax.vjp(match_keys, query_band.astype(d_k.dtype), k.astype(d_k.dtype))
                d_query_band, more_d_k = pull_back(d_scores.by_key)
                d_k += more_d_k
            d_rest = jax.tree.map(jnp.zeros_like, rest)
            d_tile = Lookups(d_k, d_v, d_key_bias, d_rest, d_bias, d_key_band, d_value_band, d_query_band)
            d_lookups = jax.tree.map(_add_at, d_lookups, d_tile, tile.starts)
            return Asking(d_q + d_scores.mix(k, key_band), d_query_bias), d_lookups

        d_asking = jax.tree.map(lambda x: jnp.zeros_like(x, out.dtype), asking._replace(q=q_by_feature))
        d_asking, d_lookups = _walk(geometry, asking, lookups, strip, key_mask, add_tile, (d_asking, d_lookups))
        return d_lookups, d_asking._replace(q=(geometry.scale * d_asking.q.mT).astype(q.dtype))

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, out.dtype), lookups)
    d_lookups, d_asking = lax.scan(differentiate_strip, zeros, (asking, strips, out, peak, total, d_out, d_total))
    scaled = {name: getattr(d_lookups, name) for name in ("k", "key_table", "query_table")}
    d_lookups = d_lookups._replace(**jax.tree.map(lambda d: geometry.scale * d, scaled))
    return d_asking, jax.tree.map(lambda d, x: d.astype(x.dtype), d_lookups, lookups), None, None


attend_strips = jax.custom_vjp(_forward, nondiff_argnums=(0,))
attend_strips.defvjp(_forward_and_save, _backward, symbolic_zeros=True)


def _walk(
    geometry: Geometry,
    asking: Asking,
    lookups: Lookups,
    strip: StripMask,
    key_mask: KeyMask,
    add_tile: Callable[[Carry, _Visit], Carry],
    carry: Carry,
) -> Carry:
    """Folds `add_tile` over the tiles that a strip sees."""
    rows, columns = geometry.rows, geometry.columns
    key_length = key_mask.shape[1]
    lowest = strip.first.min()

    def step(index: Array | int, carry: Carry) -> Carry:
        wanted = lowest + index * columns
        start = jnp.minimum(wanted, key_length - columns)  # The last tile steps back, and masks what it repeats.
        band_start = geometry.band_origin + start - strip.start
        tables = (lookups.bias, lookups.key_table, lookups.value_table, lookups.query_table)
        bands = jax.tree.map(lambda table: _slice(table, band_start, rows + columns), tables)
        by_key = (lookups.k, lookups.v, lookups.key_bias, lookups.key_bias_rest)
        tile = Lookups(*jax.tree.map(lambda x: _slice(x, start, columns), by_key), *bands)
        starts = Lookups(*jax.tree.map(lambda _: start, by_key), *jax.tree.map(lambda _: band_start, tables))

        j = start + jnp.arange(columns, dtype=jnp.int32)
        visible = (jnp.maximum(strip.first, wanted)[..., None] <= j) & (j <= strip.last[..., None])
        visible &= _slice(key_mask, start, columns)[:, None]
        scores = geometry.scale * match(asking.q, tile.k, tile.key_table)
        if tile.query_table is not None:
            scores += geometry.scale * match_keys(tile.query_table, tile.k)
        if tile.bias is not None:
            scores += spread(tile.bias, rows)[:, None]
        if tile.key_bias is not None and tile.key_bias_rest is not None and asking.bias is not None:
            scores += (tile.key_bias[:, :, None] - asking.bias[..., None]) + tile.key_bias_rest[:, :, None]

        keep = None
        if strip.seeds is not None:
            keep = multiplier(strip.seeds[..., None], j, geometry.dropout_rate, geometry.dropout_step)
        return add_tile(carry, _Visit(tile, starts, jnp.where(visible, scores, -jnp.inf), keep))

    if columns == key_length:
        return step(0, carry)
    tile_count = geometry.fixed_tiles or (strip.last.max() - lowest) // columns + 1
    return lax.fori_loop(0, tile_count, step, carry)


def _slice(x: Array, start: Array, size: int) -> Array:
    return lax.dynamic_slice_in_dim(x, start, size, -1, allow_negative_indices=False)


def _add_at(total: Array, part: Array, start: Array) -> Array:
    added = _slice(total, start, part.shape[-1]) + part
    return lax.dynamic_update_slice_in_dim(total, added, start, -1, allow_negative_indices=False)
