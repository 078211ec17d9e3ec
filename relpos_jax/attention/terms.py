"""Offset terms are the tables that a scheme hands to a backend."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.arrays import at_least_float32, check_array
from relpos_jax.errors import RelposError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OffsetTerms:
    """Row n of each table applies where key position - query position = `first_offset` + n.

    Offsets past either end of a table use the row at that end. H may be 1, to serve every head.

    Attributes:
        bias: Added to the scaled scores.
        keys: Added to the keys.
        values: Added to the values.
        first_offset: The offset of row 0, a Python integer. Negative is the past.
        queries: Meets the key, as the query does. The TPU and GPU kernels do not take it.
    """

    bias: Float[Array, "H N"] | None = None
    keys: Float[Array, "H N D"] | None = None
    values: Float[Array, "H N D"] | None = None
    first_offset: int = dataclasses.field(default=0, metadata={"static": True})
    queries: Float[Array, "H N D"] | None = None

    @property
    def offsets(self) -> range:
        """Returns the offsets that have a row of their own. The range is empty if there are no tables."""
        tables = jax.tree.leaves(self)
        return range(self.first_offset, self.first_offset + (tables[0].shape[1] if tables else 0))

    def map(self, function: Callable[[Array], Array]) -> "OffsetTerms":
        """Applies `function` to each table that is present."""
        return jax.tree.map(function, self)

    def over(self, offsets: range) -> "OffsetTerms":
        """Returns the terms with one row for each of `offsets`: rows are cut off, or end rows repeated."""
        rows = len(self.offsets)
        start, stop = offsets.start - self.first_offset, offsets.stop - self.first_offset
        before, after = min(stop, 0) - start, stop - max(start, rows)

        def repeated(row: Array, count: int) -> list[Array]:
            # In float32, because the row's gradient is a long sum, which 16 bits would get wrong.
            return [jnp.repeat(at_least_float32(row), count, axis=1).astype(row.dtype)] if count > 0 else []

        def resize(table: Array) -> Array:
            # Slices and repeats, because the gradient of a gather is a scatter, which is slow on a TPU.
            head, tail = repeated(table[:, :1], before), repeated(table[:, -1:], after)
            return jnp.concatenate([*head, table[:, max(start, 0) : max(stop, 0)], *tail], axis=1)

        return dataclasses.replace(self.map(resize), first_offset=offsets.start)

    def within(self, offsets: range) -> "OffsetTerms":
        """Drops the rows outside `offsets`, which clamps every other offset to that range."""
        if not self.offsets:
            return self
        ends = (self.offsets[0], self.offsets[-1])
        first, last = (min(max(end, offsets[0]), offsets[-1]) for end in ends)
        return self.over(range(first, last + 1))

    def clamped(self, distance: int | None) -> "OffsetTerms":
        return self if distance is None else self.within(range(-distance, distance + 1))

    def check(self, owner: str, num_heads: int, head_dim: int | None, value_dim: int | None) -> None:
        """Refuses tables that do not fit each other or the heads. `owner` names their scheme."""
        if not isinstance(self.first_offset, int):
            raise RelposError(f"{owner}: first_offset must be a Python int, not {self.first_offset!r}.")
        rows = None
        for name in ("bias", "keys", "values", "queries"):
            if (table := getattr(self, name)) is not None:
                heads = 1 if jnp.shape(table)[:1] == (1,) else num_heads
                features = {} if name == "bias" else {"head_dim": value_dim if name == "values" else head_dim}
                check_array(f"{owner}: {name}", table, "floating-point", heads=heads, rows=rows, **features)
                rows = table.shape[1]
        if rows == 0:
            raise RelposError(f"{owner}: a table must have at least one row.")
