"""Chooses the blockwise backend's tiles. The choice changes the speed, and the result only by rounding."""

from typing import NamedTuple

import jax

from relpos_jax.arrays import ceil_div
from relpos_jax.attention.operands import Operands

# The scores in a tile on a CPU. Its few live tiles then stay in the cache.
_CPU_TILE = 1 << 18


class Tiling(NamedTuple):
    """A tile has this many queries, keys and heads. `heads` divides the number of heads."""

    rows: int
    columns: int
    heads: int


def choose_tiling(operands: Operands, platform: str) -> Tiling:
    batch, query_length, heads, _ = operands.q.shape
    span = len(operands.mask.offsets)
    rows = _even_share(query_length, _most_rows(span, platform))
    columns = _even_share(min(operands.key_length, rows + span - 1), max(512, (1 << 16) // rows))
    if operands.terms.queries is not None:  # Its product has a row for each key, as wide as the tile's band.
        columns = min(columns, max(rows, 128))
    if platform != "cpu":
        return Tiling(rows, columns, heads)
    if jax.sharding.get_abstract_mesh().size > 1 and rows > 64 and span < 1024:
        columns = rows  # Each core is a device, so a tile need not be wide enough to share, and more are skipped.
    groups = [n for n in range(1, heads + 1) if heads % n == 0 and n * batch * rows * columns <= _CPU_TILE]
    return Tiling(rows, columns, max(groups, default=1))


def whole_rows_at_once(platform: str) -> int:
    """Returns the height of a strip in `whole_rows`. The number for an accelerator has not been tuned."""
    return 64 if platform == "cpu" else 256


def _most_rows(span: int, platform: str) -> int:
    """A strip of r queries visits r + span - 1 keys, so a narrow span of offsets wants short strips."""
    if span >= 1024:
        return 512
    if span >= 256 or platform != "cpu":
        return 128
    return 64 if span >= 64 else 32


def _even_share(total: int, most: int) -> int:
    """Returns the size, a multiple of 16, of the fewest equal parts of at most `most` that cover `total`."""
    parts = ceil_div(total, most)
    return ceil_div(total, 16 * parts) * 16
