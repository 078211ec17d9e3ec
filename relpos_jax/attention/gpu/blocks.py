"""Says where the Triton kernels' blocks lie in memory, and moves numbers within a tile.

A thread holds two rows of a tile, eight apart, and two of every eight columns. So an index is written here as a part
that is the thread's own, plus a part that is fixed when the kernel is compiled. Written as one, each of a thread's 32
entries would keep a register for its index all through the walk, and Transformer-XL's kernels would spill.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Tensor: TypeAlias = tl.tensor

# Which block.


@triton.jit
def own_head() -> Tensor:
    return (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)


@triton.jit
def own_line() -> Tensor:
    return own_head() * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def own_span(spans: Tensor, by_head: tl.constexpr) -> tuple[Tensor, Tensor]:
    own = spans + 2 * (own_line() if by_head else tl.program_id(2) * tl.num_programs(0) + tl.program_id(0))
    return tl.load(own), tl.load(own + 1)


@triton.jit
def own_walk(spans: Tensor, plan: tl.constexpr) -> tuple[Tensor, Tensor]:
    """Returns the steps to take. A line with no work visits its first tile, which adds nothing.

    If the loop might not run, ptxas would serialize its products on Hopper, and keep more registers.
    """
    start, stop = own_span(spans, plan.spans_by_head)
    first_step = tl.maximum(-tl.program_id(0) - plan.first_diagonal, 0) if plan.along == "diagonals" else 0
    start = tl.where(start < stop, start, first_step)
    stop = tl.maximum(stop, start + 1)
    tl.assume(start < stop)
    return start, stop


@triton.jit
def locate(line: Tensor, step: Tensor, plan: tl.constexpr) -> tuple[Tensor, Tensor]:
    if plan.along == "rows":
        i, j = line, step
    elif plan.along == "columns":
        i, j = step, line
    else:
        i, j = step, line + step + plan.first_diagonal
    return i, j


@triton.jit
def band_of(i: Tensor, j: Tensor, plan: tl.constexpr) -> Tensor:
    """Returns the number of the lower half of a tile's band. The upper half follows it.

    Only a tile that is wholly masked can lie outside the tables, and any band will do for that.
    """
    diagonal = tl.minimum(tl.maximum(j - i - plan.first_diagonal, 0), plan.diagonals - 1)
    return tl.program_id(1).to(tl.int64) * (plan.diagonals + 1) + diagonal


# Its pointers.


@triton.jit
def queries(array: Tensor, i: Tensor, width: tl.constexpr, plan: tl.constexpr) -> Tensor:
    """Points at a tile of this example's and head's rows, in an array of the shape [B, T, H, width]."""
    return _tokens(array, tl.program_id(2).to(tl.int64) * plan.rows + i, width, plan)


@triton.jit
def keys(array: Tensor, j: Tensor, width: tl.constexpr, plan: tl.constexpr) -> Tensor:
    return _tokens(array, tl.program_id(2).to(tl.int64) * plan.columns + j, width, plan)


@triton.jit
def _tokens(array: Tensor, tile: Tensor, width: tl.constexpr, plan: tl.constexpr) -> Tensor:
    return _rows(array + (tile * plan.tile * plan.heads + tl.program_id(1)) * width, plan.heads * width, width, plan)


@triton.jit
def table_rows(table: Tensor, half: Tensor, width: tl.constexpr, plan: tl.constexpr) -> Tensor:
    """Points at half a band, from its last row to its first, which is the order that `mirrored` needs."""
    return _rows(table + ((half + 1) * plan.tile - 1) * width, -width, width, plan)


@triton.jit
def bias_rows(bias: Tensor, half: Tensor, plan: tl.constexpr) -> Tensor:
    return bias + (half + 1) * plan.tile - 1 - tl.arange(0, plan.tile)


@triton.jit
def _rows(start: Tensor, step: tl.constexpr, width: tl.constexpr, plan: tl.constexpr) -> Tensor:
    r = tl.arange(0, plan.tile)[:, None]
    return start + ((r & 15) * step + tl.arange(0, width)[None, :]) + (r & -16) * step


@triton.jit
def strip(array: Tensor, index: Tensor, plan: tl.constexpr) -> Tensor:
    return array + index * plan.tile + tl.arange(0, plan.tile)


@triton.jit
def by_query(array: Tensor, index: Tensor, plan: tl.constexpr) -> Tensor:
    """Loads a number for each query, in a shape that broadcasts against the scores."""
    return tl.expand_dims(tl.load(strip(array, index, plan)), 0 if plan.along == "columns" else 1)


@triton.jit
def by_key(array: Tensor, index: Tensor, plan: tl.constexpr) -> Tensor:
    return tl.expand_dims(tl.load(strip(array, index, plan)), 1 if plan.along == "columns" else 0)


# Within a tile.


@triton.jit
def query_and_key(plan: tl.constexpr) -> tuple[Tensor, Tensor]:
    """Returns the query and the key of each score, counted within the tile."""
    r, c = _row_and_column(plan)
    return (c, r) if plan.along == "columns" else (r, c)


@triton.jit
def _row_and_column(plan: tl.constexpr) -> tuple[Tensor, Tensor]:
    return tl.arange(0, plan.tile)[:, None], tl.arange(0, plan.tile)[None, :]


@triton.jit
def take(vector: Tensor, indices: Tensor, plan: tl.constexpr) -> Tensor:
    """Returns vector[indices] for a tile of indices. Triton does that through shared memory, which is fastest."""
    return tl.gather(vector, indices.reshape(plan.tile * plan.tile), 0).reshape(plan.tile, plan.tile)


@triton.jit
def mirrored(tile: Tensor, transposed: tl.constexpr, plan: tl.constexpr) -> Tensor:
    """Returns tile[x, (x - y - 1) mod n] in row x and column y or, if `transposed`, in row y and column x.

    A query meets n different offsets modulo n, so its products with both halves of a band fit in one row. With those
    in the order of `table_rows`, this takes a tile from offsets to keys, and also from keys to offsets.
    """
    n: tl.constexpr = plan.tile
    r, c = _row_and_column(plan)
    if transposed:
        own_x, fixed_x, own_y, fixed_y = c & 7, c & -8, r & -9, r & 8
    else:
        own_x, fixed_x, own_y, fixed_y = r & -9, r & 8, c & 7, c & -8
    own = own_x - own_y - 1

    # Flattening eight columns at a time spreads a warp's reads over the banks of shared memory.
    flat = tile.reshape(n, n // 8, 8).permute(1, 0, 2).reshape(n * n)
    indices = (((own & -8) + (fixed_x - fixed_y)) & (n - 1)) * n + (own_x * 8 + (own & 7)) + fixed_x * 8

    # The condition always holds. It has Triton lay the result out in registers as `tile` is, ready for a product.
    return tl.where(c >= 0, take(flat, indices, plan), tile)


@triton.jit
def in_upper_half(transposed: tl.constexpr, plan: tl.constexpr) -> Tensor:
    """Returns x <= y. There a tile that is arranged by offset holds the upper half of its band."""
    r, c = _row_and_column(plan)
    return r - (c & 7) >= (c & -8) if transposed else r - (c & 7) <= (c & -8)
