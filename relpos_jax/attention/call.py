"""The formula as a plain function, and how a user's call becomes one that a backend takes.

Every backend has the last query stand at the last key. A `Layout` moves keys, or queries, until that is so, and hides
the places that it has added.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from relpos_jax import options
from relpos_jax.arrays import Keys, Queries, check_array, is_readable
from relpos_jax.attention import callers_mesh, dispatch
from relpos_jax.attention.dispatch import BackendName
from relpos_jax.attention.masks import Mask, make_mask, same_document
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError
from relpos_jax.options import Count, Positive

QueryOffset = int | Int[Array, ""]


def attend(
    q: Queries,
    k: Keys,
    v: Keys,
    terms: OffsetTerms | None = None,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    key_mask: Bool[Array, "B S"] | None = None,
    document_ids: Int[Array, "B S"] | None = None,
    query_document_ids: Int[Array, "B T"] | None = None,
    query_offset: QueryOffset | None = None,
    backend: BackendName = "auto",
) -> Queries:
    """Attends, in memory that is linear in the length. For query i and key j, in each head:

        n     = clip((j - i) - terms.first_offset, 0, N - 1)
        s_ij  = scale * (q_i . k_j + q_i . terms.keys[n] + terms.queries[n] . k_j) + terms.bias[n]
        out_i = sum_j softmax_j(s_ij) * (v_j + terms.values[n])

    A query that sees no key gives zeros.

    >>> x = jnp.ones((1, 3, 2, 4))
    >>> attend(x[:, :1], x, x[..., :2], OffsetTerms(bias=jnp.zeros((2, 5)), first_offset=-4), query_offset=1).shape
    (1, 1, 2, 2)

    Args:
        k, v: They may have fewer heads than `q`, each of which serves a group of its heads. `v` may be narrower.
        window: A query sees only the keys with abs(j - i) < window.
        scale: The default is 1 / sqrt(head size).
        key_mask: It is true at the keys that may be seen.
        document_ids: A document is a run of keys with equal ids, and a query sees only its own.
        query_document_ids: For cross-attention, where a query's document is not that of the key at its place.
        query_offset: The first query stands at this key. It may be traced. By default the last query stands at the
            last key.
    """
    window, scale = options.convert(window, Count | None, "window"), options.convert(scale, Positive | None, "scale")
    causal, backend = options.convert(causal, bool, "causal"), options.convert(backend, BackendName, "backend")
    terms = OffsetTerms() if terms is None else terms
    if not isinstance(terms, OffsetTerms):
        raise RelposError(f"terms must be OffsetTerms or None, not {type(terms).__name__}.")
    split = callers_mesh.split_of(q)

    def of_whole_arrays(q: Queries, k: Keys, v: Keys, masks: Any, terms: OffsetTerms, query_offset: Any) -> Queries:
        q, k, v, masks = callers_mesh.joined(split, (q, k, v, masks))
        layout = Layout.of(q, k, v, causal, query_offset)
        mask = layout.mask(window, *masks)
        terms.check("terms", q.shape[2], q.shape[3], v.shape[3])
        operands = Operands(*layout.arranged(q, k, v), terms, mask, None, scale or q.shape[3] ** -0.5, split=split)
        return callers_mesh.own_part(split, layout.restore_queries(dispatch.attend(operands, backend)))

    arguments = q, k, v, (key_mask, document_ids, query_document_ids), terms, query_offset
    return callers_mesh.with_auto_axes(of_whole_arrays, q, callers_mesh.spec_of(q), *arguments)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The keys are padded with `before` and `after` hidden ones, and the backend gets `length` of them from `start`.

    With no `query_offset`, only more queries than keys need any padding. Under a causal mask, the keys are moved
    up until those of the queries come last. Otherwise the queries go among idle ones, which see nothing and so cost
    a kernel next to nothing, until there is a query for every key.
    """

    batch: int
    query_length: int
    key_length: int
    causal: bool
    query_offset: QueryOffset | None
    before: int
    after: int
    length: int

    @classmethod
    def of(cls, q: Queries, k: Keys, v: Keys, causal: bool, query_offset: Any) -> Self:
        _check_shapes(q, k, v, causal)
        (batch, queries), keys = q.shape[:2], k.shape[1]
        length = max(queries, keys)
        if query_offset is None:
            return cls(batch, queries, keys, causal, None, before=length - keys, after=0, length=length)

        if isinstance(query_offset, bool) or not isinstance(query_offset, int):
            check_array("query_offset", query_offset, "integer")
        if is_readable(query_offset):
            query_offset = int(query_offset)
            if query_offset < 0 or (causal and query_offset + queries > keys):
                raise RelposError(f"query_offset = {query_offset} puts {queries} queries outside the {keys} keys.")
            length = max(length, query_offset + queries)
        return cls(batch, queries, keys, causal, query_offset, keys - queries if causal else 0, length - keys, length)

    @property
    def _start(self) -> QueryOffset:
        return self.query_offset if self.causal and self.query_offset is not None else 0

    @property
    def _has_idle_queries(self) -> bool:
        return self.query_offset is not None and not self.causal

    @property
    def indices(self) -> Int[Array, "B S"]:
        """Returns the index that each key had in the user's array."""
        return jnp.tile(jnp.arange(self.length, dtype=jnp.int32) + self._start - self.before, (self.batch, 1))

    def arranged(self, q: Queries, k: Keys, v: Keys) -> tuple[Queries, Keys, Keys]:
        dtype = jnp.result_type(q, k, v)
        q, k, v = (jnp.asarray(x, dtype) for x in (q, k, v))
        return self._queries(q), self.keys(k), self.keys(v)

    def keys(self, x: Shaped[Array, "B S ..."]) -> Shaped[Array, "B length ..."]:
        """Moves an array that has an entry for each key. An added key repeats its neighbour's."""
        if not (self.before or self.after):
            return jnp.asarray(x)
        padded = jnp.pad(x, [(0, 0), (self.before, self.after)] + [(0, 0)] * (x.ndim - 2), mode="edge")
        return jax.lax.dynamic_slice_in_dim(padded, self._start, self.length, axis=1)

    def _queries(self, x: Shaped[Array, "B T ..."]) -> Array:
        if self.query_offset is None or self.causal:
            return x
        idle = jnp.zeros_like(x, shape=(self.batch, self.length, *x.shape[2:]))
        return jax.lax.dynamic_update_slice_in_dim(idle, x, self.query_offset, axis=1)

    def restore_queries(self, x: Float[Array, "B T ..."]) -> Array:
        """Returns the results of the user's queries. A traced `query_offset` that is out of range gives NaN."""
        if self.query_offset is None:
            return x
        if self._has_idle_queries:
            x = jax.lax.dynamic_slice_in_dim(x, self.query_offset, self.query_length, axis=1)
        return jnp.where((self.query_offset >= 0) & (self.query_offset + self.query_length <= self.length), x, jnp.nan)

    def restore_keys(self, x: Float[Array, "... length"]) -> Float[Array, "... S"]:
        padded = jnp.zeros_like(x, shape=(*x.shape[:-1], self.before + self.key_length + self.after))
        padded = jax.lax.dynamic_update_slice_in_dim(padded, x, self._start, axis=-1)
        return padded[..., self.before : self.before + self.key_length]

    def mask(self, window: int | None, key_mask: Any, document_ids: Any, query_document_ids: Any) -> Mask:
        self._check_masks(key_mask, document_ids, query_document_ids)
        key_mask, own_ids = jax.tree.map(self.keys, (key_mask, document_ids if query_document_ids is None else None))
        if self.before or self.after:
            exists = (self.indices >= 0) & (self.indices < self.key_length)
            key_mask = exists if key_mask is None else key_mask & exists
        rows = self.length if self._has_idle_queries else self.query_length
        mask = make_mask(
            self.batch, rows, self.length, causal=self.causal, window=window, key_mask=key_mask, document_ids=own_ids
        )

        if self.causal:  # A kernel then skips the hidden keys.
            return dataclasses.replace(mask, first=jnp.maximum(mask.first, self.before - self._start))
        if query_document_ids is not None:
            first, last = same_document(query_document_ids, document_ids)
        elif self._has_idle_queries:
            first, last = (jnp.full((self.batch, self.query_length), end) for end in (0, self.key_length - 1))
        else:
            return mask
        return mask.for_queries(self._queries(first + self.before), self._queries(last + self.before + 1) - 1)

    def _check_masks(self, key_mask: Any, document_ids: Any, query_document_ids: Any) -> None:
        if key_mask is not None:
            check_array("key_mask", key_mask, "boolean", batch=self.batch, keys=self.key_length)
        if document_ids is not None:
            check_array("document_ids", document_ids, "integer", batch=self.batch, keys=self.key_length)
        if query_document_ids is not None:
            check_array(
                "query_document_ids", query_document_ids, "integer", batch=self.batch, queries=self.query_length
            )
            if self.causal or document_ids is None:
                raise RelposError("query_document_ids are for cross-attention. Set causal=False and give document_ids.")
        elif document_ids is not None and self.length > self.key_length:
            raise RelposError("Some queries stand at no key, so they have no document. Give query_document_ids too.")


def _check_shapes(q: Queries, k: Keys, v: Keys, causal: bool) -> None:
    check_array("q", q, "floating-point", batch=None, length=None, heads=None, head_dim=None)
    batch, query_length, heads, head_dim = q.shape
    check_array("k", k, "floating-point", batch=batch, length=None, heads=None, head_dim=head_dim)
    _, key_length, groups, _ = k.shape
    for name, x in {"q": q, "k": k}.items():
        if 0 in x.shape:
            raise RelposError(f"{name} is empty: its shape is {list(x.shape)}.")
    if heads % groups:
        raise RelposError(f"k has {groups} heads, which must divide the {heads} of q.")
    if key_length < query_length and causal:
        raise RelposError(
            f"k has {key_length} positions and q has {query_length}. That is cross-attention, which needs causal=False."
        )
    check_array("v", v, "floating-point", batch=batch, length=key_length, heads=groups, head_dim=None)
    if not 0 < v.shape[3] <= head_dim:
        raise RelposError(f"The head size of v must be from 1 to that of q and k, {head_dim}, not {v.shape[3]}.")
