"""Chooses the blockwise backend's tiles. The choice changes the speed, and the result only by rounding."""

from typing import NamedTuple

import jax

from relpos_jax.arrays import Queries
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.sharding import on_cpu

# The scores in a tile on a CPU. Its few live tiles then stay in the cache.
_CPU_TILE = 1 << 18


class Tiling(NamedTuple):
    """The queries, keys and heads in a tile. `heads` divides the number of heads."""

    rows: int
    columns: int
    heads: int


def choose_tiling(q: Queries, keys: int, mask: Mask) -> Tiling:
    (batch, queries, heads, _), span = q.shape, len(mask.offsets)
    cpu, devices = on_cpu(), jax.sharding.get_abstract_mesh().size
    # A strip of r queries visits r + span - 1 keys, so a narrow span wants short strips.
    rows = _even_share(queries, 512 if span >= 1024 else 128 if span >= 256 or not cpu else 64 if span >= 64 else 32)
    columns = _even_share(min(keys, rows + span - 1), max(512, (1 << 16) // rows))
    if cpu and devices > 1 and rows > 64 and span < 1024:
        columns = rows  # Each core is a device, so a tile need not be wide enough to share, and more are skipped.
    groups = [n for n in range(1, heads + 1) if heads % n == 0 and n * batch * rows * columns <= _CPU_TILE]
    return Tiling(rows, columns, max(groups, default=1) if cpu else heads)


def _even_share(total: int, most: int) -> int:
    """The size, a multiple of 16, of the fewest equal parts of at most `most` that cover `total`."""
    parts = -(-total // most)
    return -(-total // (16 * parts)) * 16
