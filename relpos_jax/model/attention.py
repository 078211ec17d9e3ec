"""Attention under a scheme: the one path that every layer takes, and that path as a layer for users' own models."""

from typing import NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from relpos_jax import options
from relpos_jax.arrays import Keys, Queries, check_array
from relpos_jax.attention import backends, reference
from relpos_jax.attention.backends import BackendName, OwnBackend
from relpos_jax.attention.dropout import make_dropout
from relpos_jax.attention.masks import Mask, make_mask
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError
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


def attend(
    q: Queries,
    k: Keys,
    v: Keys,
    positions: Positions,
    mask: Mask,
    *,
    backend: BackendName | OwnBackend,
    dropout_rate: float,
    dropout_key: Array | None,
) -> Queries:
    """The scheme's transform, and then the formula. With no key there is no dropout."""
    dropout = None
    if dropout_rate and dropout_key is not None:
        dropout = make_dropout(dropout_key, dropout_rate, q.shape[:3])
    q, k = positions.scheme.transform(q, k)
    return backends.attend(Operands(q, k, v, positions.terms, mask, dropout, positions.scheme.context.scale), backend)


def dense_scores(q: Queries, k: Keys, positions: Positions, mask: Mask) -> reference.Scores:
    """The weights that `attend` applies, and the terms of their scores."""
    scheme = positions.scheme
    # What a scheme makes of a zero query is what it adds to every query: Transformer-XL's u.
    u, _ = scheme.transform(jnp.zeros_like(q), k)
    q, k = scheme.transform(q, k)
    return reference.scores(q, k, backends.prepare(positions.terms, mask, q), mask, scheme.context.scale, u)


_AXES = ("batch", "length", "heads", "head_dim")


class RelativeAttention(nn.Module):
    """Attention between projected queries, keys and values, under a relative position scheme.

    With T queries and S >= T keys, the queries are the last T positions. A query that sees no key
    gives zeros. The layer's only parameters are the scheme's, and each layer has its own, even if
    two were given the same `scheme`. To share them, call one layer twice.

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
        return attend(q, k, v, positions, mask, backend=self.backend, dropout_rate=self.dropout, dropout_key=key)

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
        return dense_scores(q, k, positions, mask)

    @nn.compact
    def _bind(
        self, q: Queries, k: Keys, key_mask: Bool[Array, "B S"] | None, document_ids: Int[Array, "B S"] | None
    ) -> tuple[Positions, Mask]:
        _check_inputs(q, k, key_mask, document_ids)
        batch, query_length, heads, head_dim = q.shape
        key_length = k.shape[1]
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
            window=self.window,
            key_mask=key_mask,
            document_ids=document_ids,
        )
        return Positions.of(BoundScheme(params, scheme, context)), mask


def _check_inputs(q: Queries, k: Keys, key_mask: Array | None, document_ids: Array | None) -> None:
    check_array("q", q, "floating-point", **dict.fromkeys(_AXES))
    batch, query_length, heads, head_dim = q.shape
    check_array("k", k, "floating-point", batch=batch, length=None, heads=heads, head_dim=head_dim)
    key_length = k.shape[1]
    if 0 in q.shape:
        raise RelposError(f"q is empty: its shape is {list(q.shape)}.")
    if key_length < query_length:
        raise RelposError(
            f"k has {key_length} positions and q has {query_length}, but the queries are the last of the keys."
        )
    if key_mask is not None:
        check_array("key_mask", key_mask, "boolean", batch=batch, keys=key_length)
    if document_ids is not None:
        check_array("document_ids", document_ids, "integer", batch=batch, keys=key_length)
