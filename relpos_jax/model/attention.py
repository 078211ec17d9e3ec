"""Attention under a scheme: the one path that every layer takes, and that path as a layer for users' own models."""

import dataclasses
from typing import NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from relpos_jax import options
from relpos_jax.arrays import Keys, Queries, check_array
from relpos_jax.attention import backends, reference
from relpos_jax.attention.backends import BackendName, OwnBackend
from relpos_jax.attention.dropout import Dropout, make_dropout
from relpos_jax.attention.masks import Mask, make_mask
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError
from relpos_jax.model import sinks
from relpos_jax.options import Count, Positive, Rate
from relpos_jax.schemes.base import Context, Scheme
from relpos_jax.schemes.binding import BoundScheme, declare, parameter_names


class Positions(NamedTuple):
    """One layer's scheme with the terms that it built, which serve every call at the same lengths."""

    scheme: BoundScheme
    terms: OffsetTerms

    @classmethod
    def of(cls, scheme: BoundScheme) -> Self:
        return cls(scheme, scheme.terms())


def make_operands(
    q: Queries, k: Keys, v: Keys, positions: Positions, mask: Mask, dropout: Dropout | None, sink_count: int = 0
) -> Operands:
    """From projections to the formula's right-hand side. `k` and `v` may be grouped, and `mask` may lack the window."""
    scheme, terms = positions
    k, v = (_for_every_head(x, q) for x in (k, v))
    elsewhere = None
    if sink_count:
        mask, elsewhere = sinks.split_off(sink_count, q, k, v, scheme, terms, mask, dropout)
    elif scheme.context.window is not None:
        mask = mask.within(range(1 - scheme.context.window, 1))
    q, k = scheme.transform(q, k)
    return Operands(q, k, v, terms, mask, dropout, scheme.context.scale, elsewhere)


def _for_every_head(x: Keys, q: Queries) -> Keys:
    group = q.shape[2] // x.shape[2]
    return x if group == 1 else jnp.repeat(x, group, axis=2)


def draw_dropout(key: Array | None, rate: float, q: Queries) -> Dropout | None:
    """With no key there is no dropout."""
    return make_dropout(key, rate, q.shape[:3]) if rate and key is not None else None


def dense_scores(operands: Operands, positions: Positions) -> reference.Scores:
    """The weights that a backend applies, and the terms of their scores."""
    # What a scheme makes of a zero query is what it adds to every query: Transformer-XL's u.
    u, _ = positions.scheme.transform(jnp.zeros_like(operands.q), operands.k)
    terms = backends.prepare(operands.terms, operands.mask, operands.q)
    return reference.scores(dataclasses.replace(operands, terms=terms), u)


_AXES = ("batch", "length", "heads", "head_dim")


class RelativeAttention(nn.Module):
    """Attention between projected queries, keys and values, under a relative position scheme.

    With T queries and S keys, the last query stands at the last key. T may exceed S unless `causal`. Keys and
    values may have fewer heads, each of which serves a group of query heads. A query that sees no key gives zeros.

    The layer's only parameters are the scheme's, and each layer has its own, even if two were given the same
    `scheme`. To share them, call one layer twice.

    Attributes:
        window: How many of the most recent keys a query sees, its own included. Causal only.
        scale: Multiplies q . k. The default is 1 / sqrt(head size) for every scheme.
        backend: A backend's name. One that is asked for by name runs or raises.
        dropout: The rate at which attention weights are dropped, using the "dropout" random stream.
    """

    scheme: Scheme
    causal: bool = True
    window: Count | None = None
    scale: Positive | None = None
    backend: BackendName | OwnBackend = "auto"
    dropout: Rate = 0.0

    def __post_init__(self) -> None:
        options.check_fields(self)
        if self.window is not None and not self.causal:
            raise RelposError("window counts the most recent keys, so it needs causal=True.")
        if not self.scheme.is_relative():
            raise RelposError(
                f"{type(self.scheme).__name__} adds absolute positions to the embeddings, which "
                "RelativeAttention never sees. Use it in a Transformer, or choose a relative scheme."
            )
        super().__post_init__()

    def __call__(
        self,
        q: Queries,
        k: Keys,
        v: Keys,
        key_mask: Bool[Array, "B S"] | None = None,
        document_ids: Int[Array, "B S"] | None = None,
        deterministic: bool = True,
    ) -> Queries:
        """Attends. `key_mask` is True at keys that may be seen; a document is a run of equal ids."""
        positions, mask = self._bind(q, k, key_mask, document_ids)
        check_array("v", v, "floating-point", **dict(zip(_AXES, k.shape, strict=True)))
        key = self.make_rng("dropout") if self.dropout and not deterministic else None
        q, k, v = nn.dtypes.promote_dtype(q, k, v)
        k, v = (_pad_before(x, mask.key_length) for x in (k, v))
        operands = make_operands(q, k, v, positions, mask, draw_dropout(key, self.dropout, q))
        return backends.attend(operands, self.backend)

    def scores(
        self,
        q: Queries,
        k: Keys,
        key_mask: Bool[Array, "B S"] | None = None,
        document_ids: Int[Array, "B S"] | None = None,
    ) -> reference.Scores:
        """The attention weights and the separate score terms: `layer.apply(..., method="scores")`."""
        positions, mask = self._bind(q, k, key_mask, document_ids)
        q, k = nn.dtypes.promote_dtype(q, k)
        padded = _pad_before(k, mask.key_length)
        scores = dense_scores(make_operands(q, padded, padded, positions, mask, None), positions)
        return reference.Scores._make(x[..., -k.shape[1] :] for x in scores)

    @nn.compact
    def _bind(
        self, q: Queries, k: Keys, key_mask: Bool[Array, "B S"] | None, document_ids: Int[Array, "B S"] | None
    ) -> tuple[Positions, Mask]:
        _check_inputs(q, k, key_mask, document_ids, self.causal)
        batch, query_length, heads, head_dim = q.shape
        key_length = max(k.shape[1], query_length)
        if key_length > k.shape[1]:  # Backends need a key at each query, so hidden ones go in front.
            key_mask = _pad_before(jnp.ones(k.shape[:2], bool) if key_mask is None else key_mask, key_length)
        context = Context(
            query_length=query_length,
            key_length=key_length,
            num_heads=heads,
            head_dim=head_dim,
            d_model=heads * head_dim,
            scale=self.scale or head_dim**-0.5,
            causal=self.causal,
            window=self.window,
        )
        scheme = self.scheme.clone(name=None)
        once, per_layer = parameter_names(scheme, context)
        params = declare(self, scheme, context, once + per_layer)
        mask = make_mask(
            batch,
            query_length,
            key_length,
            causal=self.causal,
            key_mask=key_mask,
            document_ids=document_ids,
        )
        return Positions.of(BoundScheme(params, scheme, context)), mask


def _pad_before(x: Array, length: int) -> Array:
    missing = length - x.shape[1]
    return jnp.pad(x, [(0, 0), (missing, 0)] + [(0, 0)] * (x.ndim - 2)) if missing else x


def _check_inputs(q: Queries, k: Keys, key_mask: Array | None, document_ids: Array | None, causal: bool) -> None:
    check_array("q", q, "floating-point", **dict.fromkeys(_AXES))
    batch, query_length, heads, head_dim = q.shape
    check_array("k", k, "floating-point", batch=batch, length=None, heads=None, head_dim=head_dim)
    key_length = k.shape[1]
    for name, x in {"q": q, "k": k}.items():
        if 0 in x.shape:
            raise RelposError(f"{name} is empty: its shape is {list(x.shape)}.")
    if heads % k.shape[2]:
        raise RelposError(f"k has {k.shape[2]} heads, which must divide the {heads} of q.")
    if key_length < query_length and (causal or document_ids is not None):
        raise RelposError(
            f"k has {key_length} positions and q has {query_length}. That is cross-attention, "
            "which needs causal=False and no document_ids."
        )
    if key_mask is not None:
        check_array("key_mask", key_mask, "boolean", batch=batch, keys=key_length)
    if document_ids is not None:
        check_array("document_ids", document_ids, "integer", batch=batch, keys=key_length)
