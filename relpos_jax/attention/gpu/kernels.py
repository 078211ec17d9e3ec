"""Computes the formula in Triton. `tiled.fused` explains the tiles, the walks and the arrays.

The grid is (line, head, example). Triton reads these functions' source, so a `tl.tensor` here is a block of
numbers or a pointer to an array, and a test of `plan` is settled when the kernel is compiled.

- Along a row, one tile's upper half band is the next one's lower. So a product with a half is carried over.
- Along columns a tile of scores has a row for each key, so that it stays in registers between its products.
- Transformer-XL's walks use nearly every register, so run `make compile-gpu` after even a small change.
- Zeros come from `tl.full`, because in Triton 3.6 `tl.zeros` cannot take a shape from `plan`.
"""

import math

import triton
import triton.language as tl

from relpos_jax.attention.gpu import blocks
from relpos_jax.attention.gpu.blocks import Tensor
from relpos_jax.attention.parts import EMPTY

_EMPTY = tl.constexpr(EMPTY)
_NO_KEY = tl.constexpr(-(2**30))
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
    peak = tl.full([n], _EMPTY, tl.float32)
    total = tl.full([n], 0.0, tl.float32)
    mixed = tl.full([n, plan.value_dim], 0.0, tl.float32)
    start, stop = blocks.own_walk(spans, plan)
    unmasked_start, unmasked_stop = blocks.own_span(unmasked_spans, False)
    q_tile = tl.load(blocks.queries(q, i, plan.head_dim, plan))
    band = blocks.band_of(i, start, plan)
    low = _scores_by_offset(q_tile, bias, key_table, band, 0, plan)
    owed = tl.full([n, n], 0.0, tl.float32)
    for j in range(start, stop):
        band = blocks.band_of(i, j, plan)
        high = _scores_by_offset(q_tile, bias, key_table, band, 1, plan)
        s = _scores(q_tile, tl.load(blocks.keys(k, j, plan.head_dim, plan)), low, high, bias, band, plan)
        s = _with_key_bias(s, key_bias, query_bias, rest, i, j, plan)
        if _is_outside(j, unmasked_start, unmasked_stop, plan):
            s = _masked(s, first, last, key_mask, i, j, plan)
        new_peak = tl.maximum(peak, tl.max(s, 1))
        p, decay = exp(s - new_peak[:, None]), exp(peak - new_peak)
        peak, total, low = new_peak, total * decay + tl.sum(p, 1), high
        kept = _dropped(p, seeds, i, j, plan)
        mixed = _mix(mixed * decay[:, None], kept, tl.load(blocks.keys(v, j, plan.value_dim, plan)), plan)
        if plan.has_values:
            mixed, owed = _mix_table(mixed, kept, owed * decay[:, None], value_table, band, plan)
    if plan.has_values:
        mixed = _settle(mixed, owed, value_table, band + 1, plan)
    tl.store(blocks.queries(out, i, plan.value_dim, plan), mixed / tl.where(total == 0, 1.0, total)[:, None])
    tl.store(blocks.strip(peaks, blocks.own_line(), plan), peak)
    tl.store(blocks.strip(totals, blocks.own_line(), plan), total)


@triton.jit(repr=lambda compiled: f"backward_along_{compiled.constants['plan'].along}")  # A profile shows this name.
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
    n: tl.constexpr = plan.tile
    line = tl.program_id(0)
    d_q = tl.full([n, plan.head_dim], 0.0, tl.float32)
    d_k, d_keys_low, d_keys_high = d_q, d_q, d_q
    d_v = tl.full([n, plan.value_dim], 0.0, tl.float32)
    d_values_low, d_values_high = d_v, d_v
    d_bias = tl.full([n, n], 0.0, tl.float32)
    owed = d_bias
    line_totals = tl.full([n], 0.0, tl.float32)
    d_bias_low, d_bias_high = line_totals, line_totals

    start, stop = blocks.own_walk(spans, plan)
    unmasked_start, unmasked_stop = blocks.own_span(unmasked_spans, False)
    band = blocks.band_of(line, start, plan)
    if plan.along == "rows":
        q_tile = tl.load(blocks.queries(q, line, plan.head_dim, plan))
        g_tile = tl.load(blocks.queries(g, line, plan.value_dim, plan))
        s_low = _scores_by_offset(q_tile, bias, key_table, band, 0, plan)
    for step in range(start, stop):
        i, j = blocks.locate(line, step, plan)
        row, band = blocks.own_head() * plan.rows + i, blocks.band_of(i, j, plan)
        k_tile = tl.load(blocks.keys(k, j, plan.head_dim, plan))
        if plan.along != "rows":
            q_tile = tl.load(blocks.queries(q, i, plan.head_dim, plan))
            g_tile = tl.load(blocks.queries(g, i, plan.value_dim, plan))
            s_low = _scores_by_offset(q_tile, bias, key_table, band, 0, plan)
        s_high = _scores_by_offset(q_tile, bias, key_table, band, 1, plan)
        s = _scores(q_tile, k_tile, s_low, s_high, bias, band, plan)
        s = _with_key_bias(s, key_bias, query_bias, rest, i, j, plan)
        if _is_outside(step, unmasked_start, unmasked_stop, plan):
            s = _masked(s, first, last, key_mask, i, j, plan)
        p = exp(s - blocks.by_query(peaks, row, plan))
        if plan.along != "rows":  # A row's share is applied once, after the walk.
            p *= blocks.by_query(shares, row, plan)
        kept = _dropped(p, seeds, i, j, plan)

        d_p = _match(g_tile, tl.load(blocks.keys(v, j, plan.value_dim, plan)), plan)
        if plan.has_values:  # These products are made twice, since no registers are left to carry one.
            low, high = _by_offset(g_tile, value_table, band, plan), _by_offset(g_tile, value_table, band + 1, plan)
            d_p += _skew(low, high, plan)
        d_s = kept * d_p - p * blocks.by_query(delta, row, plan)
        s_low = s_high

        if plan.has_key_bias and plan.along != "diagonals":
            line_totals += tl.sum(d_s, 1)
        if plan.along == "rows":
            d_q = _mix(d_q, d_s, k_tile, plan)
            if plan.has_keys:
                d_q, owed = _mix_table(d_q, d_s, owed, key_table, band, plan)
        elif plan.along == "columns":
            d_k, d_v = _mix(d_k, d_s, q_tile, plan), _mix(d_v, kept, g_tile, plan)
        else:
            if plan.has_keys:
                low, high = _unskew(d_s, plan)
                d_keys_low, d_keys_high = _mix(d_keys_low, low, q_tile, plan), _mix(d_keys_high, high, q_tile, plan)
                d_bias_low, d_bias_high = d_bias_low + tl.sum(low, 1), d_bias_high + tl.sum(high, 1)
            else:  # A diagonal's tiles share their offsets, so one unskew after the loop serves all.
                d_bias += d_s
            if plan.has_values:
                low, high = _unskew(kept, plan)
                d_values_low = _mix(d_values_low, low, g_tile, plan)
                d_values_high = _mix(d_values_high, high, g_tile, plan)
    if plan.along == "rows" and plan.has_keys:
        d_q = _settle(d_q, owed, key_table, band + 1, plan)

    own = blocks.own_line()
    if plan.along == "rows":
        share = tl.load(blocks.strip(shares, own, plan))
        tl.store(blocks.queries(result_0, line, plan.head_dim, plan), d_q * (plan.scale * share)[:, None])
        if plan.has_key_bias:
            tl.store(blocks.strip(result_1, own, plan), -line_totals * share)
    elif plan.along == "columns":
        tl.store(blocks.keys(result_0, line, plan.head_dim, plan), d_k * plan.scale)
        tl.store(blocks.keys(result_1, line, plan.value_dim, plan), d_v)
        if plan.has_key_bias:
            tl.store(blocks.strip(result_2, own, plan), line_totals)
    else:
        if plan.has_bias:
            if not plan.has_keys:
                low, high = _unskew(d_bias, plan)
                d_bias_low, d_bias_high = tl.sum(low, 1), tl.sum(high, 1)
            tl.store(blocks.bias_rows(result_0, 2 * own, plan), d_bias_low)
            tl.store(blocks.bias_rows(result_0, 2 * own + 1, plan), d_bias_high)
        if plan.has_keys:
            tl.store(blocks.table_rows(result_1, 2 * own, plan.head_dim, plan), d_keys_low * plan.scale)
            tl.store(blocks.table_rows(result_1, 2 * own + 1, plan.head_dim, plan), d_keys_high * plan.scale)
        if plan.has_values:
            tl.store(blocks.table_rows(result_2, 2 * own, plan.value_dim, plan), d_values_low)
            tl.store(blocks.table_rows(result_2, 2 * own + 1, plan.value_dim, plan), d_values_high)


@triton.jit
def _scores(q: Tensor, k: Tensor, low: Tensor, high: Tensor, bias: Tensor, band: Tensor, plan: tl.constexpr) -> Tensor:
    """`low` and `high` are the `_scores_by_offset` of the band's two halves."""
    if plan.has_keys and plan.along != "rows":  # Each walk has the order in which it spills no register.
        s = _skew(low, high, plan)
        s += _match(q, k, plan) * plan.scale
    else:
        s = _match(q, k, plan) * plan.scale
        if plan.has_keys:
            s += _skew(low, high, plan)
    if plan.has_bias and not plan.has_keys:
        query, key = blocks.query_and_key(plan)
        s += blocks.take(tl.load(bias + band * plan.tile + tl.arange(0, 2 * plan.tile)), plan.tile + key - query, plan)
    return s


@triton.jit
def _scores_by_offset(
    q: Tensor, bias: Tensor, key_table: Tensor, band: Tensor, half: tl.constexpr, plan: tl.constexpr
) -> Tensor:
    """Scores the lower half of a band, 0, or the upper, 1. The bias is added here, so that one skew serves both."""
    s = tl.full([plan.tile, plan.tile], 0.0, tl.float32)
    if plan.has_keys:
        s = _by_offset(q, key_table, band + half, plan) * plan.scale
    if plan.has_keys and plan.has_bias:
        if plan.along == "diagonals":  # Read once, the bias leaves enough shared memory for two programs on a core.
            band = blocks.band_of(0, tl.program_id(0) + plan.first_diagonal, plan)
        s += tl.load(blocks.bias_rows(bias, band + half, plan))[None, :]
    return s


@triton.jit
def _with_key_bias(
    s: Tensor, key: Tensor, query: Tensor, rest: Tensor, i: Tensor, j: Tensor, plan: tl.constexpr
) -> Tensor:
    if plan.has_key_bias:
        row, column = blocks.own_head() * plan.rows + i, blocks.own_head() * plan.columns + j
        between = blocks.by_key(key, column, plan) - blocks.by_query(query, row, plan)
        s += between + blocks.by_key(rest, column, plan)
    return s


@triton.jit
def _masked(
    s: Tensor, first: Tensor, last: Tensor, key_mask: Tensor, i: Tensor, j: Tensor, plan: tl.constexpr
) -> Tensor:
    row, column = tl.program_id(2) * plan.rows + i, tl.program_id(2) * plan.columns + j
    key = blocks.query_and_key(plan)[1]
    own, fixed = j * plan.tile + (key & 7), tl.where(blocks.by_key(key_mask, column, plan) != 0, key & -8, _NO_KEY)
    start = blocks.by_query(first, row, plan)
    count = tl.maximum(blocks.by_query(last, row, plan) + 1 - start, 0)
    return tl.where(_is_within(fixed - (start - own), count), s, float("-inf"))


@triton.jit
def _is_outside(step: Tensor, start: Tensor, stop: Tensor, plan: tl.constexpr) -> Tensor:
    """The two forms are equal. Each kind of kernel has the one for which ptxas takes fewer registers."""
    return not _is_within(step - start, stop - start) if plan.skews else (step < start) | (step >= stop)


@triton.jit
def _is_within(index: Tensor, count: Tensor) -> Tensor:
    """Returns 0 <= index < count, which with no sign is one comparison."""
    return index.to(tl.uint32) < count.to(tl.uint32)


@triton.jit
def _dropped(p: Tensor, seeds: Tensor, i: Tensor, j: Tensor, plan: tl.constexpr) -> Tensor:
    """Returns p times `dropout.multiplier`."""
    if plan.dropout_rate > 0:
        key = (j * plan.tile + blocks.query_and_key(plan)[1]).to(tl.uint32)
        step = tl.full([], plan.dropout_step, tl.uint32)
        x = blocks.by_query(seeds, blocks.own_head() * plan.rows + i, plan) + key * step
        x = (x ^ (x >> 16)) * 0x85EBCA6B
        x = (x ^ (x >> 13)) * 0xC2B2AE35
        threshold = tl.full([], int(plan.dropout_rate * 4294967296), tl.uint32)
        p = tl.where((x ^ (x >> 16)) >= threshold, p * (1 / (1 - plan.dropout_rate)), 0.0)
    return p


# The products.


@triton.jit
def _match(x: Tensor, y: Tensor, plan: tl.constexpr) -> Tensor:
    """Returns x_i . y_j."""
    return dot(y, tl.trans(x), None, plan) if plan.along == "columns" else dot(x, tl.trans(y), None, plan)


@triton.jit
def _by_offset(x: Tensor, table: Tensor, half: Tensor, plan: tl.constexpr) -> Tensor:
    """Returns x_i . table[offset] for half a band, with a row for each query."""
    return dot(x, tl.trans(tl.load(blocks.table_rows(table, half, x.shape[1], plan))), None, plan)


@triton.jit
def _skew(low: Tensor, high: Tensor, plan: tl.constexpr) -> Tensor:
    """Arranges the products with the two halves of a band by key."""
    return blocks.mirrored(tl.where(blocks.in_upper_half(False, plan), high, low), plan.along == "columns", plan)


@triton.jit
def _unskew(w: Tensor, plan: tl.constexpr) -> tuple[Tensor, Tensor]:
    """Arranges a tile by offset, as the two halves of its band. Each has a row for each offset."""
    by_offset, is_upper = blocks.mirrored(w, True, plan), blocks.in_upper_half(True, plan)
    return tl.where(is_upper, 0.0, by_offset), tl.where(is_upper, by_offset, 0.0)


@triton.jit
def _mix(total: Tensor, w: Tensor, y: Tensor, plan: tl.constexpr) -> Tensor:
    """Returns total + w y."""
    return dot(w.to(y.dtype), y, total, plan)


@triton.jit
def _mix_table(
    total: Tensor, w: Tensor, owed: Tensor, table: Tensor, band: Tensor, plan: tl.constexpr
) -> tuple[Tensor, Tensor]:
    """Adds sum_j w_ij table[offset] to total_i, along a row. The upper half band's part is owed until the next tile."""
    by_offset = blocks.mirrored(w, False, plan)
    of_lower_half = tl.where(blocks.in_upper_half(False, plan), owed, by_offset)
    return _mix(total, of_lower_half, tl.load(blocks.table_rows(table, band, total.shape[1], plan)), plan), by_offset


@triton.jit
def _settle(total: Tensor, owed: Tensor, table: Tensor, half: Tensor, plan: tl.constexpr) -> Tensor:
    """Adds what the last `_mix_table` of a row owes."""
    owed = tl.where(blocks.in_upper_half(False, plan), owed, 0.0)
    return _mix(total, owed, tl.load(blocks.table_rows(table, half, total.shape[1], plan)), plan)


@triton.jit
def dot(a: Tensor, b: Tensor, total: Tensor, plan: tl.constexpr) -> Tensor:
    """tf32x3 makes a float32 product from three on the tensor cores. docs/backends.md has its error."""
    return tl.dot(a, b, total, input_precision="tf32" if plan.may_round else "tf32x3")


@triton.jit
def exp(x: Tensor) -> Tensor:
    """Returns `tl.exp(x)`, without the three instructions which that spends on results below 1e-38."""
    return tl.exp2(x * _LOG2_E)
