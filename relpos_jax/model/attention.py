"""Attention under a scheme, as a layer for users' own models."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from relpos_jax import options
from relpos_jax.arrays import Keys, Queries, check_array, is_readable
from relpos_jax.attention import callers_mesh
from relpos_jax.attention.call import Layout, QueryOffset
from relpos_jax.attention.dispatch import BackendName, OwnBackend
from relpos_jax.attention.dropout import make_dropout
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.reference import Scores
from relpos_jax.errors import RelposError
from relpos_jax.model.attending import attend_under, scores_under
from relpos_jax.model.positions import places_in_documents, text_lengths
from relpos_jax.options import Count, Natural, Positive, Rate
from relpos_jax.schemes.base import Scheme, title
from relpos_jax.schemes.binding import BoundScheme, declare, survey
from relpos_jax.schemes.context import ByKey, Context

MOST_OFFSET = 2**24


class _Arrays(NamedTuple):
    """The arguments of a call that have an entry for each token."""

    q: Queries
    k: Keys
    v: Keys
    key_mask: Array | None
    document_ids: Array | None
    query_document_ids: Array | None
    positions: Array | None
    inputs: Array | None
    tokens: Array | None


class RelativeAttention(nn.Module):
    """Attention between projected queries, keys and values, under a relative position scheme.

    The layer's only parameters are the scheme's, and each layer has its own, even if two were given the same
    `scheme`. To share them, call one layer twice. The shapes, the masks and the options are those of `attend`.

    Attributes:
        backend: One that is asked for by name runs or raises.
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
        query_offset: QueryOffset | None = None,
        query_document_ids: Int[Array, "B T"] | None = None,
        positions: Int[Array, "B S *axes"] | None = None,
        max_offset: int | None = None,
        inputs: Float[Array, "B S E"] | None = None,
        tokens: Int[Array, "B S"] | None = None,
    ) -> Queries:
        """Returns each query's weighted sum of the values.

        Args:
            deterministic: False turns on dropout and a scheme's own draws, using the "dropout" random stream.
            positions: The scheme sees these in place of the keys' indices, and a query has that of the key at its
                place. Masks still go by index.
            max_offset: No two positions of a row are further apart. A table by offset needs it if they are traced,
                and gives NaN if it is too small.
            inputs, tokens: What the keys were projected from, and their token ids, for a scheme that reads those.
        """
        arrays = _Arrays(q, k, v, key_mask, document_ids, query_document_ids, positions, inputs, tokens)
        split = callers_mesh.split_of(q)

        def attend(self: RelativeAttention, arrays: _Arrays, query_offset: QueryOffset | None) -> Queries:
            whole = callers_mesh.joined(split, arrays)._asdict()
            layout, scheme, x = self._prepare(
                **whole, deterministic=deterministic, query_offset=query_offset, max_offset=max_offset
            )
            attended = attend_under(scheme, dataclasses.replace(x, split=split), self.backend)
            return callers_mesh.own_part(split, layout.restore_queries(attended))

        return callers_mesh.run_method(self, attend, q, callers_mesh.spec_of(q), arrays, query_offset)

    def scores(
        self, q: Queries, k: Keys, key_mask: Array | None = None, document_ids: Array | None = None, **named: Any
    ) -> Scores:
        """Returns the attention weights and the separate score terms: `layer.apply(..., method="scores")`.

        Give `v=` if it is narrower than `k` and the scheme has a table of values.
        """
        if callers_mesh.split_of(q).sequence:
            raise RelposError("The method `scores` holds every pair of tokens, so it takes no sequence that is split.")
        layout, scheme, operands = self._prepare(q, k, named.pop("v", k), key_mask, document_ids, **named)
        by_query = (layout.restore_keys(x).swapaxes(1, 2) for x in scores_under(scheme, operands))
        return Scores._make(layout.restore_queries(x).swapaxes(1, 2) for x in by_query)

    @nn.compact
    def _prepare(
        self,
        q: Queries,
        k: Keys,
        v: Keys,
        key_mask: Array | None,
        document_ids: Array | None,
        deterministic: bool = True,
        query_offset: QueryOffset | None = None,
        query_document_ids: Array | None = None,
        positions: Array | None = None,
        max_offset: int | None = None,
        inputs: Array | None = None,
        tokens: Array | None = None,
    ) -> tuple[Layout, BoundScheme, Operands]:
        scheme, _ = self.scheme.unbind()
        layout = Layout.of(q, k, v, self.causal, query_offset)
        mask = layout.mask(self.window, key_mask, document_ids, query_document_ids)
        q, k, v = layout.arranged(q, k, v)
        inputs = _checked_inputs(scheme, layout, inputs, mask.key_mask)
        _, query_length, heads, head_dim = q.shape
        context = Context(
            query_length=query_length,
            key_length=layout.length,
            num_heads=heads,
            head_dim=head_dim,
            value_dim=v.shape[3],
            d_model=heads * head_dim if inputs is None else inputs.shape[-1],
            scale=self.scale or head_dim**-0.5,
            causal=self.causal,
            window=self.window,
        )
        found = survey(scheme, context)

        by_key = ByKey(positions=layout.indices)
        if tokens is not None or "tokens" in found.reads:
            check_array("tokens", tokens, "integer", batch=layout.batch, keys=layout.key_length)
            by_key = by_key._replace(tokens=layout.keys(jnp.asarray(tokens)))
        if positions is not None:
            _check_positions(scheme, found.reads, layout, positions)
            by_key = by_key._replace(positions=layout.keys(jnp.asarray(positions, jnp.int32)))
            if scheme.overrides("terms"):
                context = dataclasses.replace(context, max_offset=_bound_on_offsets(scheme, positions, max_offset))
                q *= jnp.where(_span(jnp.asarray(positions)) <= context.max_offset, 1, jnp.nan).astype(q.dtype)
        if "most_keys" in found.reads and not self.window and not (positions is None and mask.by_offset_alone):
            ids = jax.tree.map(layout.keys, document_ids)
            places = places_in_documents(mask.key_mask, ids) if positions is None else layout.keys(positions)
            by_key = by_key._replace(text_lengths=text_lengths(places, mask.key_mask, ids))

        key = self.make_rng("dropout") if not deterministic and (self.dropout or self.has_rng("dropout")) else None
        bound = BoundScheme.of(declare(self, scheme, context, found.shared + found.own), scheme, context).given(
            by_key=by_key,
            has_given_positions=positions is not None,
            key=None if key is None else jax.random.fold_in(key, 0),
            deterministic=deterministic,
        )
        bound = bound if inputs is None else bound.with_features(bound.read_inputs(inputs))
        return layout, bound, Operands(q, k, v, bound.terms, mask, make_dropout(key, self.dropout, q), context.scale)


def _checked_inputs(scheme: Scheme, layout: Layout, inputs: Array | None, key_mask: Array) -> Array | None:
    """Returns None if the scheme does not read them."""
    if not scheme.overrides("read_inputs"):
        return None
    if inputs is None:
        raise RelposError(
            f"{title(type(scheme))} reads the layer's input. Pass it as inputs=, with a row for each key."
        )
    check_array("inputs", inputs, "floating-point", batch=layout.batch, keys=layout.key_length, width=None)
    inputs = layout.keys(inputs)
    return jnp.where(key_mask[..., None] | jnp.isfinite(inputs), inputs, 0)  # Padding may hold anything.


def _check_positions(scheme: Scheme, reads: frozenset[str], layout: Layout, positions: Array) -> None:
    goes_by_offset = any(map(scheme.overrides, ("terms", "transform_far", "rewrite_scores")))
    axes = {"axes": None} if np.ndim(positions) > 2 and not goes_by_offset else {}
    check_array("positions", positions, "integer", batch=layout.batch, keys=layout.key_length, **axes)
    if isinstance(positions, np.ndarray) and (positions != positions.astype(np.int32)).any():
        raise RelposError("positions must fit in int32.")
    if layout.length > layout.key_length:
        raise RelposError("Some queries stand at no key, so `positions` gives them none.")
    if scheme.overrides("transform") and not goes_by_offset and "given positions" not in reads:
        raise RelposError(f"{title(type(scheme))} does not read context.positions, so it would ignore `positions`.")


def _span(positions: Any) -> Any:
    return (positions.max(axis=1) - positions.min(axis=1)).max()


def _bound_on_offsets(scheme: Scheme, positions: Array, max_offset: int | None) -> int:
    """A bound from the values is rounded up to a power of two, so that few sizes of table are compiled."""
    max_offset = options.convert(max_offset, Natural | None, "max_offset")
    if is_readable(positions):
        span = int(_span(np.asarray(positions, np.int64)))
        if max_offset is not None and span > max_offset:
            raise RelposError(f"Two of the positions are {span:,} apart, but max_offset is {max_offset:,}.")
        max_offset = 1 << max(span - 1, 0).bit_length() if max_offset is None else max_offset
    if max_offset is None:
        raise RelposError(
            f"{title(type(scheme))} has a table by offset, whose size cannot follow from traced positions. "
            "Pass max_offset=, the most by which two positions of a row differ."
        )
    if max_offset > MOST_OFFSET:
        raise RelposError(f"A table by offset takes positions that are at most {MOST_OFFSET:,} apart.")
    return max_offset
