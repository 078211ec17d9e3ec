"""Attention under a scheme: a layer for users' own models, and the `Call` that it and our own layers make."""

import dataclasses
from typing import NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from relpos_jax import options
from relpos_jax.arrays import Keys, Queries, ceil_div, check_array
from relpos_jax.attention import dispatch, reference
from relpos_jax.attention.dispatch import BackendName, OwnBackend
from relpos_jax.attention.dropout import Dropout, make_dropout
from relpos_jax.attention.masks import Mask, make_mask
from relpos_jax.attention.operands import Operands, PackedKeys, Slot, unpack
from relpos_jax.attention.reference import Scores
from relpos_jax.attention.rewrite import Features
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError
from relpos_jax.model import sinks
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
    ) -> "Call":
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
    """One layer's attention, before the scheme has acted. `attend` applies the scheme, and then runs a backend.

    Attributes:
        k, v: They may still be packed, with one head for a group of query heads, or in a ring buffer.
        mask: It need not have the layer's window yet.
        oldest: The slot of the first key, if `k` and `v` are ring buffers.
        is_rotated: Whether `q` and `k` have been through the scheme already.
    """

    q: Queries
    k: PackedKeys
    v: PackedKeys
    features: Features | None
    positions: Positions
    mask: Mask
    dropout: Dropout | None = None
    sink_count: int = 0
    oldest: Slot | None = None
    is_rotated: bool = False

    def attend(self, backend: str | OwnBackend) -> Queries:
        return jnp.concatenate([dispatch.attend(each._operands(), backend) for each in self._pieces()], axis=1)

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
        k, v, features = jax.tree.map(lambda x: x[:, : mask.key_length], (*self._unpacked(), self.features))
        positions = self.positions._replace(scheme=self.positions.scheme.at_lengths(q.shape[1], mask.key_length))
        return type(self)(q, k, v, features, positions, mask, dropout, self.sink_count, is_rotated=self.is_rotated)

    @property
    def _windowed(self) -> Mask:
        window = self.positions.scheme.context.window
        return self.mask if window is None else self.mask.within(range(1 - window, 1))

    @property
    def _scheme(self) -> BoundScheme:
        return self.positions.scheme.given(mask=self._windowed, features=self.features)

    def _unpacked(self) -> tuple[Keys, Keys]:
        k, v = (unpack(x, self.oldest, self.mask.key_length, self.q.shape[2]) for x in (self.k, self.v))
        return k, v

    def _transformed(self) -> Self:
        """After the scheme's transform. The keys stay packed wherever that has no need of them one by one."""
        scheme = self._scheme
        if self.is_rotated:
            return self
        if scheme.rotates_each_token and self.oldest is None:
            q, k = scheme.transform(self.q, self.k)
            return dataclasses.replace(self, q=q, k=k)
        k, v = self._unpacked()
        q, new_k = scheme.transform(self.q, k)
        if new_k is k:
            return dataclasses.replace(self, q=q)
        return dataclasses.replace(self, q=q, k=new_k, v=v, oldest=None)

    def _operands(self) -> Operands:
        scheme, terms, dropout = self._scheme, self.positions.terms, self.dropout
        mask, elsewhere = self._windowed, None
        if self.sink_count:
            k, v = self._unpacked()
            mask, elsewhere = sinks.split_off(self.sink_count, self.q, k, v, scheme, terms, self.mask, dropout)
        x, scale = self._transformed(), scheme.context.scale
        key_bias, rewrite = scheme.bias_keys(len(self.q)), scheme.rewrite()
        far = scheme.transform_far(x.q, x._unpacked()[0]) if scheme.scheme.overrides("transform_far") else None
        return Operands(x.q, x.k, x.v, terms, mask, dropout, scale, elsewhere, key_bias, rewrite, x.oldest, far)

    def _scores(self) -> Scores:
        operands = self._operands().unpacked()
        # What a scheme makes of a zero query is what it adds to every query: Transformer-XL's u.
        u, _ = self._scheme.transform(jnp.zeros_like(operands.q), operands.k)
        return reference.scores(operands.prepared(), u)
