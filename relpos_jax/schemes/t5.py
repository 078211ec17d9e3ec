"""Raffel et al. (2020), Exploring the Limits of Transfer Learning with a Unified Text-to-Text Transformer."""

import bisect
import functools
from typing import Annotated, Self

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Int

from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError
from relpos_jax.options import Count, Positive, at_most
from relpos_jax.schemes.base import Scheme, register_scheme
from relpos_jax.schemes.context import Context


@register_scheme("t5")
class T5(Scheme):
    """A learned bias for each head and bucket of offsets.

        s_ij = scale * q_i . k_j + gain * table[bucket(j - i), h]

    `table` is [num_buckets, H], starts at zero and is shared by the layers. T5's own checkpoints
    need `scale=1`.

    Attributes:
        bidirectional: Whether later keys get half of the buckets. By default they do unless the
            attention is causal.
        gain: Multiplies the table. Adam moves an entry by about the learning rate in a step, so in
            a short run an unscaled table cannot grow large enough to matter.
    """

    num_buckets: Annotated[Count, at_most(2**14)] = 32
    max_distance: Count = 128
    bidirectional: bool | None = None
    gain: Positive = 1.0
    shared: tuple[str, ...] = ("table",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bidirectional is not None:
            buckets(np.arange(1), self.num_buckets, self.max_distance, self.bidirectional)

    @classmethod
    def training_defaults(cls, embedding_size: float) -> dict[str, object]:
        return {"gain": 8.0}

    @nn.nowrap
    def resized(self, name: str, trained: Self, old: Array, drawn: Array) -> Array | None:
        """Each bucket starts with the bias that its nearest offset had."""
        if old.shape == drawn.shape:
            return old
        offsets = np.arange(-self.max_distance, self.max_distance + 1)
        offsets = offsets[np.argsort(abs(offsets), kind="stable")]
        own, before = (buckets(offsets, x.num_buckets, x.max_distance, bool(x.bidirectional)) for x in (self, trained))
        used, nearest = np.unique(own, return_index=True)
        return drawn.at[used].set(old[before[nearest]])

    @nn.compact
    def terms(self, context: Context) -> OffsetTerms:
        table = self.param("table", nn.initializers.zeros, (self.num_buckets, context.num_heads))
        bidirectional = not context.causal if self.bidirectional is None else self.bidirectional
        offsets = context.offsets[abs(context.offsets) <= self.max_distance]
        rows = buckets(offsets, self.num_buckets, self.max_distance, bidirectional)
        return OffsetTerms(bias=self.gain * table[rows].T, first_offset=int(offsets[0]))


def buckets(
    offsets: Int[np.ndarray, "N"], num_buckets: int, max_distance: int, bidirectional: bool
) -> Int[np.ndarray, "N"]:
    """Returns the bucket of each offset. Of a direction's n buckets, the first e = n // 2 hold one distance each:

    bucket(d) = d if d < e else min(n - 1, e + floor((n - e) * log(d / e) / log(max_distance / e)))
    """
    n = num_buckets // 2 if bidirectional else num_buckets
    if n < 2:
        raise RelposError(f"num_buckets must be at least {4 if bidirectional else 2}, not {num_buckets}.")
    if max_distance <= n // 2:
        raise RelposError(f"max_distance must be above {n // 2} with {num_buckets} buckets, not {max_distance}.")
    distance = abs(offsets) if bidirectional else np.maximum(-offsets, 0)
    bucket = np.searchsorted(_thresholds(n, max_distance), distance, side="right")
    return bucket + n * (offsets > 0) if bidirectional else bucket


@functools.cache
def _thresholds(n: int, max_distance: int) -> list[int]:
    """Finds the least distance in buckets 1 to n - 1 in integers, since a float logarithm misplaces some of them."""
    e = n // 2
    return list(range(1, e)) + [
        bisect.bisect_left(range(max_distance + 1), max_distance**m * e ** (n - e - m), key=lambda d: d ** (n - e))
        for m in range(n - e)
    ]
