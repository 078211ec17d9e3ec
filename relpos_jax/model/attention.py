"""The attention layer for users' own models."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from relpos_jax import options
from relpos_jax.arrays import Keys, Queries, check_array
from relpos_jax.attention import backends, reference
from relpos_jax.attention.backends import Backend, BackendName
from relpos_jax.attention.dropout import make_dropout
from relpos_jax.attention.masks import Mask, make_mask
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError
from relpos_jax.options import Count, Positive, Rate
from relpos_jax.schemes.base import Context, Scheme
from relpos_jax.schemes.binding import BoundScheme, declare, parameter_names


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
    backend: BackendName | Backend = "auto"
    dropout: Rate = 0.0

    def __post_init__(self) -> None:
        options.check_fields(self)
        if not callable(self.backend):
            options.convert(self.backend, BackendName, "backend")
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
        scheme, mask = self._bind(q, k, key_mask, document_ids)
        check_array("v", v, "floating-point", **dict(zip(_AXES, k.shape, strict=True)))
        dropout = None
        if self.dropout and not deterministic:
            dropout = make_dropout(self.make_rng("dropout"), self.dropout, q.shape[:3])
        q, k, v = nn.dtypes.promote_dtype(q, k, v)
        q, k = scheme.transform(q, k)
        return backends.attend(q, k, v, scheme.terms(), mask, dropout, scale=scheme.context.scale, backend=self.backend)

    def scores(
        self,
        q: Queries,
        k: Keys,
        key_mask: Bool[Array, "B S"] | None = None,
        document_ids: Int[Array, "B S"] | None = None,
    ) -> reference.Scores:
        """The attention weights and the separate score terms: `layer.apply(..., method="scores")`."""
        scheme, mask = self._bind(q, k, key_mask, document_ids)
        return dense_scores(scheme, scheme.terms(), *nn.dtypes.promote_dtype(q, k), mask=mask)

    @nn.compact
    def _bind(self, q: Queries, k: Keys, key_mask: Any, document_ids: Any) -> tuple[BoundScheme, Mask]:
        check_array("q", q, "floating-point", **dict.fromkeys(_AXES))
        batch, queries, heads, head_dim = q.shape
        check_array("k", k, "floating-point", batch=batch, length=None, heads=heads, head_dim=head_dim)
        keys = k.shape[1]
        if 0 in q.shape:
            raise RelposError(f"q is empty: its shape is {list(q.shape)}.")
        if keys < queries:
            raise RelposError(f"k has {keys} positions and q has {queries}, but the queries are the last of the keys.")
        if key_mask is not None:
            check_array("key_mask", key_mask, "boolean", batch=batch, keys=keys)
        if document_ids is not None:
            check_array("document_ids", document_ids, "integer", batch=batch, keys=keys)
        context = Context(
            query_length=queries,
            key_length=keys,
            num_heads=heads,
            head_dim=head_dim,
            d_model=heads * head_dim,
            scale=self.scale or head_dim**-0.5,
            causal=self.causal,
            window=self.window,
        )
        scheme = self.scheme.clone(name=None)
        once, per_layer = parameter_names(scheme, context)
        mask = make_mask(
            batch, queries, keys, causal=self.causal, window=self.window, key_mask=key_mask, document_ids=document_ids
        )
        return BoundScheme(declare(self, scheme, context, once + per_layer), scheme, context), mask


_AXES = ("batch", "length", "heads", "head_dim")


def dense_scores(scheme: BoundScheme, terms: OffsetTerms, q: Queries, k: Keys, *, mask: Mask) -> reference.Scores:
    # What a scheme makes of a zero query is what it adds to every query: Transformer-XL's u.
    u, _ = scheme.transform(jnp.zeros_like(q), k)
    return reference.scores(*scheme.transform(q, k), backends.prepare(terms, mask, q), mask, scheme.context.scale, u)
