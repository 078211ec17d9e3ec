"""Computes the formula in Triton. `tiled.fused` explains the tiles, the walks and the arrays.

The grid is (line, head, example). Triton reads these functions' source, so a `tl.tensor` here is a block of
numbers or a pointer to an array, and a test of `plan` is settled when the kernel is compiled.
Along columns a tile of scores has a row for each key, so that it stays in registers between its products.
Zeros come from `tl.full`, because in Triton 3.6 `tl.zeros` cannot take a shape from `plan`.
"""

import math
from typing import TypeAlias

import triton
import triton.language as tl

from relpos_jax.attention.parts import EMPTY

Tensor: TypeAlias = tl.tensor
_EMPTY = tl.constexpr(EMPTY)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def forward(
    spans: Tensor, unmasked_spans: Tensor,
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, key_table: Tensor, value_table: Tensor,
    key_bias: Tensor, query_bias: Tensor, rest: Tensor,
    first: Tensor, last: Tensor, key_mask: Tensor, seeds: Tensor,
    out: Tensor, peaks: Tensor, totals: Tensor, plan: tl.constexpr,
) -> None:  # fmt: skip
    n: tl.constexpr = plan.tile
    i = tl.program_id(0)
    queries = tl.load(_block(q, _head() * plan.rows + i, plan.head_dim, plan))
    peak = tl.full([n], _EMPTY, tl.float32)
    total = tl.full([n], 0.0, tl.float32)
    mixed = tl.full([n, plan.value_dim], 0.0, tl.float32)
    start, stop = _span(spans)
    unmasked_start, unmasked_stop = _span(unmasked_spans)
    for j in range(start, stop):
        column, band = _head() * plan.columns + j, _band(i, j, plan)
        s = _scores(queries, tl.load(_block(k, column, plan.head_dim, plan)), bias, key_table, band, plan)
        s = _with_key_bias(s, key_bias, query_bias, rest, _head() * plan.rows + i, column, plan)
        if (j < unmasked_start) | (j >= unmasked_stop):
            s = _masked(s, first, last, key_mask, i, j, plan)
        new_peak = tl.maximum(peak, tl.max(s, 1))
        p, decay = _exp(s - new_peak[:, None]), _exp(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(p, 1)
        kept = _dropped(p, seeds, i, j, plan)
        mixed *= decay[:, None]
        v_tile = tl.load(_block(v, column, plan.value_dim, plan))
        mixed = _mix(mixed, kept, v_tile, value_table, band, plan.has_values, plan)
    tl.store(_block(out, _line(), plan.value_dim, plan), mixed / tl.where(total == 0, 1.0, total)[:, None])
    tl.store(_strip(peaks, _line(), plan), peak)
    tl.store(_strip(totals, _line(), plan), total)


@triton.jit
def backward(
    spans: Tensor, unmasked_spans: Tensor,
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, key_table: Tensor, value_table: Tensor,
    key_bias: Tensor, query_bias: Tensor, rest: Tensor,
    first: Tensor, last: Tensor, key_mask: Tensor, seeds: Tensor,
    g: Tensor, peaks: Tensor, shares: Tensor, delta: Tensor,
    result_0: Tensor, result_1: Tensor, result_2: Tensor, plan: tl.constexpr,
) -> None:  # fmt: skip
    """The results are (d_q, d_query_bias) along rows, (d_k, d_v, d_key_bias) along columns, and
    (d_bias, d_keys, d_values) along diagonals."""
    zeros = tl.full([plan.tile, plan.head_dim], 0.0, tl.float32)
    d_q, d_k, d_keys_low, d_keys_high = zeros, zeros, zeros, zeros
    d_v = tl.full([plan.tile, plan.value_dim], 0.0, tl.float32)
    d_values_low, d_values_high = d_v, d_v
    d_bias = tl.full([plan.tile, plan.tile], 0.0, tl.float32)
    line_totals = tl.full([plan.tile], 0.0, tl.float32)
    start, stop = _span(spans)
    unmasked_start, unmasked_stop = _span(unmasked_spans)
    for step in range(start, stop):
        i, j = _locate(tl.program_id(0), step, plan)
        row, column, band = _head() * plan.rows + i, _head() * plan.columns + j, _band(i, j, plan)
        q_tile = tl.load(_block(q, row, plan.head_dim, plan))
        k_tile = tl.load(_block(k, column, plan.head_dim, plan))
        g_tile = tl.load(_block(g, row, plan.value_dim, plan))
        s = _scores(q_tile, k_tile, bias, key_table, band, plan)
        s = _with_key_bias(s, key_bias, query_bias, rest, row, column, plan)
        if (step < unmasked_start) | (step >= unmasked_stop):
            s = _masked(s, first, last, key_mask, i, j, plan)
        p = _exp(s - _by_query(peaks, row, plan)) * _by_query(shares, row, plan)
        kept = _dropped(p, seeds, i, j, plan)
        v_tile = tl.load(_block(v, column, plan.value_dim, plan))
        d_p = _match(g_tile, v_tile, value_table, band, plan.has_values, plan)
        d_s = kept * d_p - p * _by_query(delta, row, plan)
        if plan.along == "rows":
            d_q = _mix(d_q, d_s, k_tile, key_table, band, plan.has_keys, plan)
            if plan.has_key_bias:
                line_totals += tl.sum(d_s, 1)
        elif plan.along == "columns":
            d_k = _dot(d_s.to(q_tile.dtype), q_tile, d_k, plan)
            d_v = _dot(kept.to(g_tile.dtype), g_tile, d_v, plan)
            if plan.has_key_bias:
                line_totals += tl.sum(d_s, 1)
        else:
            if plan.has_bias:
                d_bias += d_s  # A diagonal's tiles share their offsets, so one unskew after the loop serves all.
            if plan.has_keys:
                low, high = _unskew(d_s.to(q_tile.dtype), plan)
                d_keys_low = _credit(d_keys_low, low, q_tile, plan)
                d_keys_high = _credit(d_keys_high, high, q_tile, plan)
            if plan.has_values:
                low, high = _unskew(kept.to(g_tile.dtype), plan)
                d_values_low = _credit(d_values_low, low, g_tile, plan)
                d_values_high = _credit(d_values_high, high, g_tile, plan)

    if plan.along == "rows":
        tl.store(_block(result_0, _line(), plan.head_dim, plan), d_q * plan.scale)
        if plan.has_key_bias:
            tl.store(_strip(result_1, _line(), plan), -line_totals)
    elif plan.along == "columns":
        tl.store(_block(result_0, _line(), plan.head_dim, plan), d_k * plan.scale)
        tl.store(_block(result_1, _line(), plan.value_dim, plan), d_v)
        if plan.has_key_bias:
            tl.store(_strip(result_2, _line(), plan), line_totals)
    else:
        if plan.has_bias:
            bias_low, bias_high = _unskew(d_bias, plan)
            tl.store(_strip(result_0, 2 * _line(), plan), tl.sum(bias_low, 0))
            tl.store(_strip(result_0, 2 * _line() + 1, plan), tl.sum(bias_high, 0))
        if plan.has_keys:
            tl.store(_block(result_1, 2 * _line(), plan.head_dim, plan), d_keys_low * plan.scale)
            tl.store(_block(result_1, 2 * _line() + 1, plan.head_dim, plan), d_keys_high * plan.scale)
        if plan.has_values:
            tl.store(_block(result_2, 2 * _line(), plan.value_dim, plan), d_values_low)
            tl.store(_block(result_2, 2 * _line() + 1, plan.value_dim, plan), d_values_high)


# The formula's parts.


@triton.jit
def _scores(q: Tensor, k: Tensor, bias: Tensor, key_table: Tensor, band: Tensor, plan: tl.constexpr) -> Tensor:
    s = _match(q, k, key_table, band, plan.has_keys, plan) * plan.scale
    if plan.has_bias:
        query, key = _query_and_key(plan)
        s += _take(tl.load(bias + band * plan.tile + tl.arange(0, 2 * plan.tile)), plan.tile + key - query, plan)
    return s


@triton.jit
def _with_key_bias(
    s: Tensor, key: Tensor, query: Tensor, rest: Tensor, row: Tensor, column: Tensor, plan: tl.constexpr
) -> Tensor:
    if plan.has_key_bias:
        between = _by_key(key, column, plan) - _by_query(query, row, plan)
        s += between + _by_key(rest, column, plan)
    return s


@triton.jit
def _match(x: Tensor, y: Tensor, table: Tensor, band: Tensor, present: tl.constexpr, plan: tl.constexpr) -> Tensor:
    """Returns x_i . (y_j + table[offset])."""
    pairs = _dot(y, tl.trans(x), None, plan) if plan.along == "columns" else _dot(x, tl.trans(y), None, plan)
    if present:
        low = _dot(x, tl.trans(tl.load(_block(table, band, x.shape[1], plan))), None, plan)
        high = _dot(x, tl.trans(tl.load(_block(table, band + 1, x.shape[1], plan))), None, plan)
        # Row r needs the band's columns from n - r on. They are all different modulo n, so they fit in one tile.
        r, c = _indices(plan)
        query, key = _query_and_key(plan)
        pairs += _entries(tl.where(r + c < plan.tile, high, low), query, (key - query) & (plan.tile - 1), plan)
    return pairs


@triton.jit
def _mix(
    total: Tensor, w: Tensor, y: Tensor, table: Tensor, band: Tensor, present: tl.constexpr, plan: tl.constexpr
) -> Tensor:
    """Returns total_i + sum_j w_ij (y_j + table[offset])."""
    total = _dot(w.to(y.dtype), y, total, plan)
    if present:
        low, high = _unskew(w.to(y.dtype), plan)
        total = _dot(low, tl.load(_block(table, band, y.shape[1], plan)), total, plan)
        total = _dot(high, tl.load(_block(table, band + 1, y.shape[1], plan)), total, plan)
    return total


@triton.jit
def _credit(total: Tensor, w: Tensor, x: Tensor, plan: tl.constexpr) -> Tensor:
    """Returns total_j + sum_i w_ij x_i."""
    return _dot(tl.trans(w.to(x.dtype)), x, total, plan)


@triton.jit
def _unskew(w: Tensor, plan: tl.constexpr) -> tuple[Tensor, Tensor]:
    """Arranges a tile by offset, as the two halves of its band."""
    r, c = _indices(plan)
    rolled = _entries(w, r, (c + r) & (plan.tile - 1), plan)
    zeros = tl.zeros_like(rolled)
    return tl.where(r + c < plan.tile, zeros, rolled), tl.where(r + c < plan.tile, rolled, zeros)


@triton.jit
def _dot(a: Tensor, b: Tensor, total: Tensor, plan: tl.constexpr) -> Tensor:
    """tf32x3 makes a float32 product from three on the tensor cores. docs/backends.md has its error."""
    return tl.dot(a, b, total, input_precision="tf32" if plan.may_round else "tf32x3")


@triton.jit
def _exp(x: Tensor) -> Tensor:
    """Returns `tl.exp(x)`, without the three instructions which that spends on results below 1e-38."""
    return tl.exp2(x * _LOG2_E)


@triton.jit
def _masked(
    s: Tensor, first: Tensor, last: Tensor, key_mask: Tensor, i: Tensor, j: Tensor, plan: tl.constexpr
) -> Tensor:
    row, column = tl.program_id(2) * plan.rows + i, tl.program_id(2) * plan.columns + j
    key = j * plan.tile + _query_and_key(plan)[1]
    visible = (_by_query(first, row, plan) <= key) & (key <= _by_query(last, row, plan))
    return tl.where(visible & (_by_key(key_mask, column, plan) != 0), s, float("-inf"))


@triton.jit
def _dropped(p: Tensor, seeds: Tensor, i: Tensor, j: Tensor, plan: tl.constexpr) -> Tensor:
    """Returns p times `dropout.multiplier`."""
    if plan.dropout_rate > 0:
        key = (j * plan.tile + _query_and_key(plan)[1]).to(tl.uint32)
        x = _by_query(seeds, _head() * plan.rows + i, plan) + key * 0x9E3779B9
        x = (x ^ (x >> 16)) * 0x85EBCA6B
        x = (x ^ (x >> 13)) * 0xC2B2AE35
        threshold = tl.full([], int(plan.dropout_rate * 4294967296), tl.uint32)
        p = tl.where((x ^ (x >> 16)) >= threshold, p * (1 / (1 - plan.dropout_rate)), 0.0)
    return p


# Where things are. Each array is read as a flat list of blocks.


@triton.jit
def _head() -> Tensor:
    return (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)


@triton.jit
def _line() -> Tensor:
    return _head() * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def _span(spans: Tensor) -> tuple[Tensor, Tensor]:
    own = spans + 2 * (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0))
    return tl.load(own), tl.load(own + 1)


@triton.jit
def _locate(line: Tensor, step: Tensor, plan: tl.constexpr) -> tuple[Tensor, Tensor]:
    if plan.along == "rows":
        i, j = line, step
    elif plan.along == "columns":
        i, j = step, line
    else:
        i, j = step, line + step + plan.first_diagonal
    return i, j


@triton.jit
def _band(i: Tensor, j: Tensor, plan: tl.constexpr) -> Tensor:
    return tl.program_id(1).to(tl.int64) * (plan.diagonals + 1) + (j - i - plan.first_diagonal)


@triton.jit
def _block(array: Tensor, index: Tensor, width: tl.constexpr, plan: tl.constexpr) -> Tensor:
    within = tl.arange(0, plan.tile)[:, None] * width + tl.arange(0, width)[None, :]
    return array + index * (plan.tile * width) + within


@triton.jit
def _strip(array: Tensor, index: Tensor, plan: tl.constexpr) -> Tensor:
    return array + index * plan.tile + tl.arange(0, plan.tile)


# Within a tile.


@triton.jit
def _indices(plan: tl.constexpr) -> tuple[Tensor, Tensor]:
    """Returns each entry's row and column."""
    return tl.arange(0, plan.tile)[:, None], tl.arange(0, plan.tile)[None, :]


@triton.jit
def _query_and_key(plan: tl.constexpr) -> tuple[Tensor, Tensor]:
    """Returns the query and the key of each score, counted within the tile."""
    r, c = _indices(plan)
    return (c, r) if plan.along == "columns" else (r, c)


@triton.jit
def _by_query(array: Tensor, index: Tensor, plan: tl.constexpr) -> Tensor:
    """Loads a number for each query, in a shape that broadcasts against the scores."""
    return tl.expand_dims(tl.load(_strip(array, index, plan)), 0 if plan.along == "columns" else 1)


@triton.jit
def _by_key(array: Tensor, index: Tensor, plan: tl.constexpr) -> Tensor:
    return tl.expand_dims(tl.load(_strip(array, index, plan)), 1 if plan.along == "columns" else 0)


@triton.jit
def _take(vector: Tensor, indices: Tensor, plan: tl.constexpr) -> Tensor:
    """Returns vector[indices] for a tile of indices. Triton does that through shared memory, which is fastest."""
    return tl.gather(vector, indices.reshape(plan.tile * plan.tile), 0).reshape(plan.tile, plan.tile)


@triton.jit
def _entries(tile: Tensor, rows: Tensor, columns: Tensor, plan: tl.constexpr) -> Tensor:
    """Returns tile[rows, columns]. Flattening eight columns at a time spreads a warp's reads over the banks."""
    n: tl.constexpr = plan.tile
    flat = tile.reshape(n, n // 8, 8).permute(1, 0, 2).reshape(n * n)
    return _take(flat, ((columns >> 3) * n + rows) * 8 + (columns & 7), plan)
