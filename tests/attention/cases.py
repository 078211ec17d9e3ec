"""Inputs for a backend, and what the oracle makes of them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import relpos_jax as rp
from relpos_jax.attention import dispatch, selftest
from relpos_jax.attention.masks import make_mask, same_document
from relpos_jax.attention.operands import Operands, Positions
from tests.attention import oracle
from tests.helpers import normal

TABLES = ("bias", "keys", "values", "queries")


def forget_the_kernels():
    """Leaves only what a new process would know of them."""
    selftest._why_not_here.cache_clear()
    dispatch._fall_back.cache_clear()
    dispatch._ruled_out.clear()


def with_gradients(function, cotangent, *inputs):
    @jax.jit
    def run(cotangent, *inputs):
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(cotangent.astype(out.dtype))

    return run(cotangent, *inputs)


class Case(NamedTuple):
    queries: int
    keys: int
    causal: bool = True
    window: int | None = None
    tables: tuple[str, ...] = ("bias", "keys", "values")
    offsets: range = range(-3, 3)
    table_heads: int = 2
    masked: bool = False
    documents: bool = False
    seed: int = 0
    head_dim: int = 4
    key_bias: str | None = None  # The method of KeyBias that makes it.
    far: int | None = None  # The distance from which other queries and keys apply.
    value_dim: int | None = None
    intervals: str | None = None  # They are "any", or those of "documents" that the queries and the keys each have.
    positions: bool = False
    packed: str | None = None  # The heads share one of keys and values, which lies in a "row" or in a "ring".

    def far_pairs(self, q, k):
        return self.far and rp.FarPairs(q[..., ::-1], jnp.sin(k), self.far)

    def inputs(self):
        wide, narrow = self.head_dim, self.value_dim or self.head_dim
        sizes = (self.queries, wide), (self.keys, wide), (self.keys, narrow), (self.queries, narrow)
        q, k, v, g = normal(self.seed, *[(2, n, 2, width) for n, width in sizes])
        rows = (self.table_heads, len(self.offsets))
        drawn = normal(self.seed + 1, rows, *[(*rows, width) for width in (wide, narrow, wide)])
        tables = {name: x for name, x in zip(TABLES, drawn, strict=True) if name in self.tables}
        by_key = [0.3 * x for x in normal(self.seed + 2, (2, self.keys, 2))] if self.key_bias else []
        return g, q, k, v, rp.OffsetTerms(**tables, first_offset=self.offsets.start), *by_key

    def mask_options(self):
        rng, shape = np.random.default_rng(self.seed), (2, self.keys)
        return {
            "causal": self.causal,
            "window": self.window,
            "key_mask": rng.random(shape) < 0.6 if self.masked else None,
            "document_ids": np.cumsum(rng.random(shape) < 0.1, axis=1) % 2 if self.documents else None,
        }

    def document_ids(self):
        """Returns rising ids for the queries and for the keys. Each side has some that the other lacks."""
        rng = np.random.default_rng(self.seed)
        return [
            np.sort(rng.choice(ids, (2, n))) for ids, n in (([0, 1, 2, 4], self.queries), ([0, 2, 3, 4], self.keys))
        ]

    def bounds(self):
        """Draws a first and a last key for each query, in no order. The first third of the queries see nothing."""
        first, last = np.random.default_rng(self.seed).integers(-2, self.keys + 2, (2, 2, self.queries), np.int32)
        return first, np.where(np.arange(self.queries) < self.queries // 3, -1, last)

    def given_positions(self):
        """They skip, repeat and fall."""
        steps = np.random.default_rng(self.seed).integers(-1, 4, (2, self.keys))
        return steps.cumsum(1, np.int32) if self.positions else None

    def run(self, backend, dtype=jnp.float32, dropout=None):
        def attend(q, k, v, terms, by_key=None):
            mask = make_mask(2, self.queries, self.keys, **self.mask_options())
            if self.intervals:
                mask = mask.for_queries(
                    *(self.bounds() if self.intervals == "any" else same_document(*self.document_ids()))
                )
            q, k, v = (x.astype(dtype) for x in (q, k, v))
            far, oldest, places = self.far_pairs(q, k), None, self.given_positions()
            if self.packed:
                k, v = k[:, :, :1], v[:, :, :1]
            if self.packed == "ring":
                oldest = jnp.int32(self.keys // 2)
                padded = (jnp.pad(x, [(0, 0), (0, 3), (0, 0), (0, 0)], constant_values=np.nan) for x in (k, v))
                k, v = (jnp.roll(x, self.keys // 2, 1).swapaxes(1, 2) for x in padded)
            positions = Positions(places[:, -self.queries :], places) if self.positions else None
            bias = self.key_bias and getattr(rp.KeyBias, self.key_bias)(by_key).for_the_last(self.queries)
            operands = Operands(
                q, k, v, terms, mask, dropout, 0.4, key_bias=bias, far=far, oldest=oldest, positions=positions
            )
            return dispatch.attend(operands, backend)

        return with_gradients(attend, *self.inputs())

    def expected(self):
        return _by_oracle(self)


@functools.cache
def _by_oracle(case):
    seen = oracle.visible(2, case.queries, case.keys, **case.mask_options())
    if case.intervals == "any":
        first, last = (x[..., None] for x in case.bounds())
        seen &= (first <= np.arange(case.keys)) & (np.arange(case.keys) <= last)
    if case.intervals == "documents":
        of_queries, of_keys = case.document_ids()
        seen &= of_queries[..., None] == of_keys[:, None]

    def attend(q, k, v, terms, by_key=None):
        pairs = 0
        if case.key_bias == "of":
            pairs = by_key.swapaxes(1, 2)[:, :, None]
        if case.key_bias == "between":
            pairs = oracle.sums_between(by_key, case.queries)
        far = case.far_pairs(q, k)
        if case.packed:
            k, v = k[:, :, [0, 0]], v[:, :, [0, 0]]
        return oracle.attend(q, k, v, terms, seen, 0.4, pairs, far, case.given_positions())

    return with_gradients(attend, *case.inputs())
