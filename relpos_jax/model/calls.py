"""Attention under a scheme: the one path that every layer takes."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from relpos_jax.arrays import Keys, Queries, ceil_div
from relpos_jax.attention import backends, reference
from relpos_jax.attention.backends import OwnBackend
from relpos_jax.attention.dropout import Dropout, make_dropout
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.reference import Scores
from relpos_jax.attention.rewrite import Features
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.model import sinks
from relpos_jax.schemes.binding import BoundScheme


class Positions(NamedTuple):
    """One layer's scheme with the terms that it built, which serve every call at the same lengths."""

    scheme: BoundScheme
    terms: OffsetTerms

    @classmethod
    def of(cls, scheme: BoundScheme) -> Self:
        return cls(scheme, scheme.terms())


def draw_dropout(key: Array | None, rate: float, q: Queries) -> Dropout | None:
    """With no key there is no dropout."""
    return make_dropout(key, rate, q.shape[:3]) if rate and key is not None else None


@dataclasses.dataclass(frozen=True)
class Call:
    """A layer's projections, before the scheme sees them. `k` and `v` may be grouped, and `mask` lack the window."""

    q: Queries
    k: Keys
    v: Keys
    features: Features | None
    positions: Positions
    mask: Mask
    dropout: Dropout | None = None
    sink_count: int = 0

    def attend(self, backend: str | OwnBackend) -> Queries:
        return jnp.concatenate([backends.attend(each._operands(), backend) for each in self._pieces()], axis=1)

    def scores(self) -> Scores:
        """The weights that a backend applies, and the terms of their scores."""

        def join(*pieces: Array) -> Array:
            later_keys = [self.mask.key_length - x.shape[3] for x in pieces]
            padded = [jnp.pad(x, [(0, 0)] * 3 + [(0, n)]) for x, n in zip(pieces, later_keys, strict=True)]
            return jnp.concatenate(padded, axis=2)

        return jax.tree.map(join, *(each._scores() for each in self._pieces()))

    def _pieces(self) -> list[Self]:
        """The call as it is, unless it has more queries than the scheme can take."""
        scheme, length = self.positions.scheme, self.q.shape[1]
        most = scheme.scheme.most_queries(self.q.dtype) if scheme.context.causal else None
        if most is None or length <= most:
            return [self]
        size = ceil_div(length, ceil_div(length, most))
        return [self._piece(slice(start, min(start + size, length))) for start in range(0, length, size)]

    def _piece(self, queries: slice) -> Self:
        """These queries, and the keys up to the last of them."""
        mask = self.mask.up_to(queries)
        q, dropout = jax.tree.map(lambda x: x[:, queries], (self.q, self.dropout))
        k, v, features = jax.tree.map(lambda x: x[:, : mask.key_length], (self.k, self.v, self.features))
        positions = self.positions._replace(scheme=self.positions.scheme.at_lengths(q.shape[1], mask.key_length))
        return type(self)(q, k, v, features, positions, mask, dropout, self.sink_count)

    @property
    def _windowed(self) -> Mask:
        window = self.positions.scheme.context.window
        return self.mask if window is None else self.mask.within(range(1 - window, 1))

    @property
    def _scheme(self) -> BoundScheme:
        return self.positions.scheme.given(mask=self._windowed, features=self.features)

    def _operands(self) -> Operands:
        scheme, terms, q = self._scheme, self.positions.terms, self.q
        k, v = (_for_every_head(x, q) for x in (self.k, self.v))
        mask, elsewhere = self._windowed, None
        if self.sink_count:
            mask, elsewhere = sinks.split_off(self.sink_count, q, k, v, scheme, terms, self.mask, self.dropout)
        q, k = scheme.transform(q, k)
        key_bias, rewrite = scheme.bias_keys(len(q)), scheme.rewrite()
        return Operands(q, k, v, terms, mask, self.dropout, scheme.context.scale, elsewhere, key_bias, rewrite)

    def _scores(self) -> Scores:
        operands = self._operands()
        # What a scheme makes of a zero query is what it adds to every query: Transformer-XL's u.
        u, _ = self._scheme.transform(jnp.zeros_like(operands.q), operands.k)
        terms = backends.prepare(operands.terms, operands.mask, operands.q)
        return reference.scores(dataclasses.replace(operands, terms=terms), u)


def _for_every_head(x: Keys, q: Queries) -> Keys:
    group = q.shape[2] // x.shape[2]
    return x if group == 1 else jnp.repeat(x, group, axis=2)
