"""Inputs for a backend, and what the oracle makes of them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import relpos_jax as rp
from relpos_jax.attention import dispatch
from relpos_jax.attention.masks import make_mask
from relpos_jax.attention.operands import Operands
from tests.attention import oracle
from tests.helpers import normal

TABLES = ("bias", "keys", "values", "queries")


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

    def far_pairs(self, q, k):
        return self.far and rp.FarPairs(q[..., ::-1], jnp.sin(k), self.far)

    def inputs(self):
        lengths = self.queries, self.keys, self.keys, self.queries
        q, k, v, g = normal(self.seed, *[(2, n, 2, self.head_dim) for n in lengths])
        rows = (self.table_heads, len(self.offsets))
        drawn = normal(self.seed + 1, rows, *[(*rows, self.head_dim)] * 3)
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

    def run(self, backend, dtype=jnp.float32, dropout=None):
        def attend(q, k, v, terms, by_key=None):
            mask = make_mask(2, self.queries, self.keys, **self.mask_options())
            q, k, v = (x.astype(dtype) for x in (q, k, v))
            bias = self.key_bias and getattr(rp.KeyBias, self.key_bias)(by_key).for_the_last(self.queries)
            operands = Operands(q, k, v, terms, mask, dropout, 0.4, key_bias=bias, far=self.far_pairs(q, k))
            return dispatch.attend(operands, backend)

        return with_gradients(attend, *self.inputs())

    def expected(self):
        return _by_oracle(self)


@functools.cache
def _by_oracle(case):
    seen = oracle.visible(2, case.queries, case.keys, **case.mask_options())

    def attend(q, k, v, terms, by_key=None):
        pairs = 0
        if case.key_bias == "of":
            pairs = by_key.swapaxes(1, 2)[:, :, None]
        if case.key_bias == "between":
            pairs = oracle.sums_between(by_key, case.queries)
        return oracle.attend(q, k, v, terms, seen, 0.4, pairs, case.far_pairs(q, k))

    return with_gradients(attend, *case.inputs())
