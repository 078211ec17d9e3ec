"""Attention under a scheme, as a layer for users' own models."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from relpos_jax import options
from relpos_jax.arrays import Keys, Queries, check_array
from relpos_jax.attention.backends import BackendName, OwnBackend
from relpos_jax.attention.masks import make_mask
from relpos_jax.attention.reference import Scores
from relpos_jax.errors import RelposError
from relpos_jax.model.calls import Call, Positions, draw_dropout
from relpos_jax.options import Count, Positive, Rate
from relpos_jax.schemes.base import Scheme, title
from relpos_jax.schemes.binding import BoundScheme, declare, parameter_names
from relpos_jax.schemes.context import Context, Facts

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
        self.scheme.check_mask(self.causal)
        self.scheme.check_backend(self.backend)
        super().__post_init__()

    def __call__(
        self,
        q: Queries,
        k: Keys,
        v: Keys,
        key_mask: Bool[Array, "B S"] | None = None,
        document_ids: Int[Array, "B S"] | None = None,
        deterministic: bool = True,
        *,
        inputs: Float[Array, "B S E"] | None = None,
    ) -> Queries:
        """Attends.

        Args:
            key_mask: True at keys that may be seen.
            document_ids: A document is a run of equal ids.
            deterministic: False turns on dropout and a scheme's own draws, using the "dropout" random stream.
            inputs: What the keys were projected from, for a scheme that reads it.
        """
        return self._make_call(q, k, v, key_mask, document_ids, deterministic, inputs).attend(self.backend)

    def scores(
        self,
        q: Queries,
        k: Keys,
        key_mask: Bool[Array, "B S"] | None = None,
        document_ids: Int[Array, "B S"] | None = None,
        *,
        inputs: Float[Array, "B S E"] | None = None,
    ) -> Scores:
        """The attention weights and the separate score terms: `layer.apply(..., method="scores")`."""
        scores = self._make_call(q, k, k, key_mask, document_ids, True, inputs).scores()
        return Scores._make(x[..., -k.shape[1] :] for x in scores)

    @nn.compact
    def _make_call(
        self,
        q: Queries,
        k: Keys,
        v: Keys,
        key_mask: Array | None,
        document_ids: Array | None,
        deterministic: bool,
        inputs: Array | None,
    ) -> Call:
        _check_inputs(q, k, v, key_mask, document_ids, self.causal)
        inputs = _inputs_for(self.scheme, inputs, k, key_mask)
        q, k, v = nn.dtypes.promote_dtype(q, k, v)
        batch, query_length, heads, head_dim = q.shape
        key_length = max(k.shape[1], query_length)
        if key_length > k.shape[1]:  # Backends need a key at each query, so hidden ones go in front.
            key_mask = jnp.ones(k.shape[:2], bool) if key_mask is None else key_mask
            k, v, key_mask, inputs = jax.tree.map(lambda x: _pad_before(x, key_length), (k, v, key_mask, inputs))
        mask = make_mask(
            batch, query_length, key_length, causal=self.causal, key_mask=key_mask, document_ids=document_ids
        )

        context = Context(
            query_length=query_length,
            key_length=key_length,
            num_heads=heads,
            head_dim=head_dim,
            d_model=heads * head_dim if inputs is None else inputs.shape[-1],
            scale=self.scale or head_dim**-0.5,
            causal=self.causal,
            window=self.window,
        )
        scheme, _ = self.scheme.unbind()
        once, per_layer = parameter_names(scheme, context)
        params = declare(self, scheme, context, once + per_layer)

        key = self.make_rng("dropout") if not deterministic and (self.dropout or self.has_rng("dropout")) else None
        own_key = None if key is None else jax.random.fold_in(key, 0)
        bound = BoundScheme(params, scheme, context, Facts(key=own_key, deterministic=deterministic))
        features = None if inputs is None else bound.read_inputs(inputs)
        return Call(q, k, v, features, Positions.of(bound), mask, draw_dropout(key, self.dropout, q))


def _inputs_for(scheme: Scheme, inputs: Array | None, k: Keys, key_mask: Array | None) -> Array | None:
    """None if the scheme does not read them."""
    if not scheme.overrides("read_inputs"):
        return None
    if inputs is None:
        raise RelposError(
            f"{title(type(scheme))} reads the layer's input. Pass it as inputs=, with a row for each key."
        )
    check_array("inputs", inputs, "floating-point", batch=len(k), keys=k.shape[1], width=None)
    if key_mask is None:
        return inputs
    return jnp.where(key_mask[..., None] | jnp.isfinite(inputs), inputs, 0)  # Padding may hold anything.


def _pad_before(x: Array, length: int) -> Array:
    return jnp.pad(x, [(0, 0), (length - x.shape[1], 0)] + [(0, 0)] * (x.ndim - 2))


def _check_inputs(
    q: Queries, k: Keys, v: Keys, key_mask: Array | None, document_ids: Array | None, causal: bool
) -> None:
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
    check_array("v", v, "floating-point", **dict(zip(_AXES, k.shape, strict=True)))
    if key_mask is not None:
        check_array("key_mask", key_mask, "boolean", batch=batch, keys=key_length)
    if document_ids is not None:
        check_array("document_ids", document_ids, "integer", batch=batch, keys=key_length)
