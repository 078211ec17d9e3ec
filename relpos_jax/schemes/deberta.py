"""He, Liu, Gao and Chen (2021), DeBERTa: Decoding-enhanced BERT with Disentangled Attention."""

import bisect
import functools
from typing import Self

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float, Int

from relpos_jax.arrays import dot
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError
from relpos_jax.options import Count
from relpos_jax.schemes.base import Scheme, register_scheme
from relpos_jax.schemes.context import Context


@register_scheme("deberta")
class DeBERTa(Scheme):
    """The query meets the offset as a key, and the key meets it as a query.

        r    = table[clip(bucket(i - j) + N, 0, 2N - 1)],    N = num_buckets, or else max_distance
        s_ij = scale * (q_i . k_j + q_i . (r @ key_proj) + k_j . (r @ query_proj + query_bias))

    The layers share `table`. DeBERTa's own checkpoints need `scale` = 1 / sqrt(3 x head size).

    Attributes:
        num_buckets: With none, each offset has a row of its own.
        table_dim: The default is the model's width.
    """

    max_distance: Count = 512
    num_buckets: Count | None = None
    table_dim: Count | None = None
    shared: tuple[str, ...] = ("table",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_buckets is not None and not 2 <= self.num_buckets // 2 < self.max_distance - 1:
            raise RelposError(f"num_buckets must be from 4 to 2 x max_distance - 3, not {self.num_buckets}.")

    @nn.nowrap
    def resized(self, name: str, trained: Self, old: Array, drawn: Array) -> Array | None:
        """Each row of the table starts as that of its nearest offset was."""
        if name != "table" or old.shape[1] != drawn.shape[1]:
            return old if old.shape == drawn.shape else None
        d = np.arange(-2 * self.max_distance, 2 * self.max_distance + 1)
        d = d[np.argsort(abs(d), kind="stable")]
        used, nearest = np.unique(_rows(self, d), return_index=True)
        return drawn.at[used].set(old[_rows(trained, d[nearest])])

    @nn.compact
    def terms(self, context: Context) -> OffsetTerms:
        n, width = self.num_buckets or self.max_distance, self.table_dim or context.d_model
        heads = (context.num_heads, context.head_dim)
        table = self.param("table", nn.initializers.normal(1.0), (2 * n, width))
        query_bias = self.param("query_bias", nn.initializers.zeros, heads)

        offsets = context.offsets[abs(context.offsets) <= _last_distance(self)]
        reached, by_offset = np.unique(_rows(self, -offsets), return_inverse=True)

        def projected(name: str) -> Float[Array, "H N D"]:
            weights = self.param(name, nn.initializers.lecun_normal(in_axis=0, out_axis=(1, 2)), (width, *heads))
            return dot("nr,rhd->hnd", table[reached], weights)[:, by_offset]

        keys, queries = projected("key_proj"), projected("query_proj") + query_bias[:, None]
        return OffsetTerms(keys=keys, queries=queries, first_offset=int(offsets[0]))


def _last_distance(scheme: DeBERTa) -> int:
    """Returns the distance from which on the row stays the same."""
    if scheme.num_buckets is None:
        return scheme.max_distance
    return _furthest(scheme.num_buckets, scheme.max_distance - 1)[-1] + 1


def _rows(scheme: DeBERTa, d: Int[np.ndarray, "N"]) -> Int[np.ndarray, "N"]:
    n = scheme.num_buckets or scheme.max_distance
    return np.clip(buckets(d, scheme.num_buckets, scheme.max_distance) + n, 0, 2 * n - 1)


def buckets(d: Int[np.ndarray, "N"], num_buckets: int | None, max_distance: int) -> Int[np.ndarray, "N"]:
    """Returns d itself up to e = num_buckets // 2, and then this, or any number that is clipped to the same row:

    sign(d) * (e + ceil((e - 1) * ln(|d| / e) / ln((max_distance - 1) / e)))
    """
    if num_buckets is None:
        return d
    return np.sign(d) * np.searchsorted(_furthest(num_buckets, max_distance - 1), abs(d))


@functools.cache
def _furthest(num_buckets: int, last: int) -> list[int]:
    """Finds each bucket's greatest distance in integers, since at `last` a float logarithm could lift the ceiling."""
    e = num_buckets // 2
    distances = range(last**3)
    return list(range(e)) + [
        bisect.bisect_right(distances, last**m * e ** (e - 1), key=lambda d: d ** (e - 1) * e**m) - 1
        for m in range(num_buckets - e)
    ]
