"""The formula as Triton kernels. `tiled.fused` explains the tiles, the walks and the arrays.

The grid is (line, head, example). Triton reads these functions' source, so a `tl.tensor` here is a block of
numbers or a pointer to an array, and a test of `plan` is settled when the kernel is compiled.
Zeros come from `tl.full`, because in Triton 3.6 `tl.zeros` cannot take a shape from `plan`.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from relpos_jax.attention.parts import EMPTY

Tensor: TypeAlias = tl.tensor
_EMPTY = tl.constexpr(EMPTY)


@triton.jit
def forward(
    spans: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, key_table: Tensor, value_table: Tensor,
    key_bias: Tensor, query_bias: Tensor, rest: Tensor,
    first: Tensor, last: Tensor, key_mask: Tensor, seeds: Tensor,
    out: Tensor, peaks: Tensor, totals: Tensor, plan: tl.constexpr,
) -> None:  # fmt: skip
    n: tl.constexpr = plan.tile
    i = tl.program_id(0)
    queries = tl.load(_block(q, _head() * plan.rows + i, plan))
    peak = tl.full([n], _EMPTY, tl.float32)
    total = tl.full([n], 0.0, tl.float32)
    mixed = tl.full([n, plan.head_dim], 0.0, tl.float32)
    start, stop = _span(spans)
    for j in range(start, stop):
        column, band = _head() * plan.columns + j, _band(i, j, plan)
        s = _scores(queries, tl.load(_block(k, column, plan)), bias, key_table, band, plan)
        s = _with_key_bias(s, key_bias, query_bias, rest, _head() * plan.rows + i, column, plan)
        s = tl.where(_visible(first, last, key_mask, i, j, plan), s, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(s, 1))
        p, decay = tl.exp(s - new_peak[:, None]), tl.exp(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(p, 1)
        kept = _dropped(p, seeds, i, j, plan)
        mixed = _mix(
            mixed * decay[:, None], kept, tl.load(_block(v, column, plan)), value_table, band, plan.has_values, plan
        )
    tl.store(_block(out, _line(), plan), mixed / tl.where(total == 0, 1.0, total)[:, None])
    tl.store(_strip(peaks, _line(), plan), peak)
    tl.store(_strip(totals, _line(), plan), total)


@triton.jit
def backward(
    spans: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, key_table: Tensor, value_table: Tensor,
    key_bias: Tensor, query_bias: Tensor, rest: Tensor,
    first: Tensor, last: Tensor, key_mask: Tensor, seeds: Tensor,
    g: Tensor, peaks: Tensor, shares: Tensor, delta: Tensor,
    result_0: Tensor, result_1: Tensor, result_2: Tensor, plan: tl.constexpr,
) -> None:  # fmt: skip
    """The results are (d_q, d_query_bias) along rows, (d_k, d_v, d_key_bias) along columns, and
    (d_bias, d_keys, d_values) along diagonals."""
    zeros = tl.full([plan.tile, plan.head_dim], 0.0, tl.float32)
    d_q, d_k, d_v = zeros, zeros, zeros
    d_keys_low, d_keys_high, d_values_low, d_values_high = zeros, zeros, zeros, zeros
    d_bias = tl.full([plan.tile, plan.tile], 0.0, tl.float32)
    line_totals = tl.full([plan.tile], 0.0, tl.float32)
    start, stop = _span(spans)
    for step in range(start, stop):
        i, j = _locate(tl.program_id(0), step, plan)
        row, column, band = _head() * plan.rows + i, _head() * plan.columns + j, _band(i, j, plan)
        q_tile, k_tile = tl.load(_block(q, row, plan)), tl.load(_block(k, column, plan))
        g_tile = tl.load(_block(g, row, plan))
        s = _scores(q_tile, k_tile, bias, key_table, band, plan)
        s = _with_key_bias(s, key_bias, query_bias, rest, row, column, plan)
        s = tl.where(_visible(first, last, key_mask, i, j, plan), s, float("-inf"))
        p = tl.exp(s - tl.load(_strip(peaks, row, plan))[:, None]) * tl.load(_strip(shares, row, plan))[:, None]
        kept = _dropped(p, seeds, i, j, plan)
        d_p = _match(g_tile, tl.load(_block(v, column, plan)), value_table, band, plan.has_values, plan)
        d_s = kept * d_p - p * tl.load(_strip(delta, row, plan))[:, None]
        if plan.along == "rows":
            d_q = _mix(d_q, d_s, k_tile, key_table, band, plan.has_keys, plan)
            if plan.has_key_bias:
                line_totals += tl.sum(d_s, 1)
        elif plan.along == "columns":
            d_k, d_v = _credit(d_k, d_s, q_tile, plan), _credit(d_v, kept, g_tile, plan)
            if plan.has_key_bias:
                line_totals += tl.sum(d_s, 0)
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
        tl.store(_block(result_0, _line(), plan), d_q * plan.scale)
        if plan.has_key_bias:
            tl.store(_strip(result_1, _line(), plan), -line_totals)
    elif plan.along == "columns":
        tl.store(_block(result_0, _line(), plan), d_k * plan.scale)
        tl.store(_block(result_1, _line(), plan), d_v)
        if plan.has_key_bias:
            tl.store(_strip(result_2, _line(), plan), line_totals)
    else:
        if plan.has_bias:
            bias_low, bias_high = _unskew(d_bias, plan)
            tl.store(_strip(result_0, 2 * _line(), plan), tl.sum(bias_low, 0))
            tl.store(_strip(result_0, 2 * _line() + 1, plan), tl.sum(bias_high, 0))
        if plan.has_keys:
            tl.store(_block(result_1, 2 * _line(), plan), d_keys_low * plan.scale)
            tl.store(_block(result_1, 2 * _line() + 1, plan), d_keys_high * plan.scale)
        if plan.has_values:
            tl.store(_block(result_2, 2 * _line(), plan), d_values_low)
            tl.store(_block(result_2, 2 * _line() + 1, plan), d_values_high)


# The formula's parts.


@triton.jit
def _scores(q: Tensor, k: Tensor, bias: Tensor, key_table: Tensor, band: Tensor, plan: tl.constexpr) -> Tensor:
    s = _match(q, k, key_table, band, plan.has_keys, plan) * plan.scale
    if plan.has_bias:
        r, c = _indices(plan)
        s += tl.load(bias + (band + 1) * plan.tile + (c - r))
    return s


@triton.jit
def _with_key_bias(
    s: Tensor, key: Tensor, query: Tensor, rest: Tensor, row: Tensor, column: Tensor, plan: tl.constexpr
) -> Tensor:
    if plan.has_key_bias:
        between = tl.load(_strip(key, column, plan))[None, :] - tl.load(_strip(query, row, plan))[:, None]
        s += between + tl.load(_strip(rest, column, plan))[None, :]
    return s


@triton.jit
def _match(x: Tensor, y: Tensor, table: Tensor, band: Tensor, present: tl.constexpr, plan: tl.constexpr) -> Tensor:
    """x_i . (y_j + table[offset])"""
    pairs = _dot(x, tl.trans(y), None, plan)
    if present:
        low = _dot(x, tl.trans(tl.load(_block(table, band, plan))), None, plan)
        high = _dot(x, tl.trans(tl.load(_block(table, band + 1, plan))), None, plan)
        # Row r needs the band's columns from n - r on. They are all different modulo n, so they fit in one tile.
        r, c = _indices(plan)
        pairs += tl.gather(tl.where(r + c < plan.tile, high, low), (c - r) & (plan.tile - 1), 1)
    return pairs


@triton.jit
def _mix(
    total: Tensor, w: Tensor, y: Tensor, table: Tensor, band: Tensor, present: tl.constexpr, plan: tl.constexpr
) -> Tensor:
    """total_i + sum_j w_ij (y_j + table[offset])"""
    total = _dot(w.to(y.dtype), y, total, plan)
    if present:
        low, high = _unskew(w.to(y.dtype), plan)
        total = _dot(low, tl.load(_block(table, band, plan)), total, plan)
        total = _dot(high, tl.load(_block(table, band + 1, plan)), total, plan)
    return total


@triton.jit
def _credit(total: Tensor, w: Tensor, x: Tensor, plan: tl.constexpr) -> Tensor:
    """total_j + sum_i w_ij x_i"""
    return _dot(tl.trans(w.to(x.dtype)), x, total, plan)


@triton.jit
def _unskew(w: Tensor, plan: tl.constexpr) -> tuple[Tensor, Tensor]:
    """A tile by offset: the two halves of its band."""
    r, c = _indices(plan)
    rolled = tl.gather(w, (c + r) & (plan.tile - 1), 1)
    zeros = tl.zeros_like(rolled)
    return tl.where(r + c < plan.tile, zeros, rolled), tl.where(r + c < plan.tile, rolled, zeros)


@triton.jit
def _dot(a: Tensor, b: Tensor, total: Tensor, plan: tl.constexpr) -> Tensor:
    return tl.dot(a, b, total, input_precision="tf32" if plan.may_round else "ieee")


@triton.jit
def _visible(first: Tensor, last: Tensor, key_mask: Tensor, i: Tensor, j: Tensor, plan: tl.constexpr) -> Tensor:
    example, key = tl.program_id(2), j * plan.tile + tl.arange(0, plan.tile)[None, :]
    visible = tl.load(_strip(first, example * plan.rows + i, plan))[:, None] <= key
    visible &= key <= tl.load(_strip(last, example * plan.rows + i, plan))[:, None]
    return visible & (tl.load(_strip(key_mask, example * plan.columns + j, plan))[None, :] != 0)


@triton.jit
def _dropped(p: Tensor, seeds: Tensor, i: Tensor, j: Tensor, plan: tl.constexpr) -> Tensor:
    """p times `dropout.multiplier`."""
    if plan.dropout_rate > 0:
        key = (j * plan.tile + tl.arange(0, plan.tile)[None, :]).to(tl.uint32)
        x = tl.load(_strip(seeds, _head() * plan.rows + i, plan))[:, None] + key * 0x9E3779B9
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
def _block(array: Tensor, index: Tensor, plan: tl.constexpr) -> Tensor:
    within = tl.arange(0, plan.tile)[:, None] * plan.head_dim + tl.arange(0, plan.head_dim)[None, :]
    return array + index * (plan.tile * plan.head_dim) + within


@triton.jit
def _strip(array: Tensor, index: Tensor, plan: tl.constexpr) -> Tensor:
    return array + index * plan.tile + tl.arange(0, plan.tile)


@triton.jit
def _indices(plan: tl.constexpr) -> tuple[Tensor, Tensor]:
    return tl.arange(0, plan.tile)[:, None], tl.arange(0, plan.tile)[None, :]
