"""`Operands` is the one value that a backend is given.

Keys and values may be packed, as a model holds them. Under grouped-query attention (GQA), one of their heads serves
several heads of queries in a row. In a ring buffer, key j is in slot (oldest + j) mod the number of slots, so a new key
replaces an old one and nothing moves. Each head's slots lie together, because a decoder waits on memory, and reads
them twice as fast that way.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from relpos_jax.arrays import Keys, Queries
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.key_bias import KeyBias
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.parts import Part
from relpos_jax.attention.rewrite import Rewrite
from relpos_jax.attention.terms import OffsetTerms

GroupedKeys = Float[Array, "B S groups D"]
RingOfKeys = Float[Array, "B groups slots D"]
PackedKeys = GroupedKeys | RingOfKeys
Slot = Int[Array, ""]
Axes = tuple[str, ...]


class Split(NamedTuple):
    """Names the axes of a mesh that split each axis of the queries."""

    batch: Axes = ()
    sequence: Axes = ()
    heads: Axes = ()


class Positions(NamedTuple):
    """Says where the queries and the keys stand. For M-RoPE, each has a last axis of coordinates."""

    queries: Int[Array, "B T *axes"]
    keys: Int[Array, "B S *axes"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FarPairs:
    """These queries and keys score each pair whose key is `distance` or more before its query."""

    q: Queries
    k: Keys
    distance: int = dataclasses.field(metadata={"static": True})


def unpack(x: PackedKeys, oldest: Slot | None, key_length: int, heads: int) -> Keys:
    """Returns a row for each key in turn, and for each head. With no `oldest`, `x` is no ring buffer."""
    if oldest is not None:
        slots = (oldest + jnp.arange(key_length)) % x.shape[2]
        x = x.at[:, :, slots].get(mode="promise_in_bounds", unique_indices=True).swapaxes(1, 2)
    group = heads // x.shape[2]
    return x if group == 1 else jnp.repeat(x, group, axis=2)


def _zeroed(x: Keys, real: Array) -> Keys:
    return jnp.where(real, x, 0)


# A hidden key's gradient is zero already, so this saves a pass over memory.
_zeroed_but_for_the_gradient = jax.custom_jvp(_zeroed)
_zeroed_but_for_the_gradient.defjvp(lambda primals, tangents: (_zeroed(*primals), tangents[0]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operands:
    """Holds everything on the right-hand side of the formula.

    `k` and `v` may be packed, and `in_place` and some kernels read them so. The other backends are given them
    `plain`. Padding may hold anything, but in a ring buffer it is finite. `v` may be narrower than `q` and `k`, and
    the output is as wide as `v`.

    Attributes:
        elsewhere: Attention over keys that are outside the mask, such as sinks. They share the softmax.
        oldest: The slot of the first key, if `k` and `v` are ring buffers.
        positions: If they are given, an offset is a difference of these, and not of indices. The mask goes by index.
        keys_after: How many keys come after the last query. Only a strip of a longer call has any.
        split: How the caller is known to have split the queries. A backend is given one only with whole rows, and
            then the devices along `sequence` hold the same operands, and share out the strips.
    """

    q: Queries
    k: Keys
    v: Keys
    terms: OffsetTerms
    mask: Mask
    dropout: Dropout | None
    scale: float = dataclasses.field(metadata={"static": True})
    elsewhere: Part | None = None
    key_bias: KeyBias | None = None
    rewrite: Rewrite | None = None
    oldest: Slot | None = None
    far: FarPairs | None = None
    positions: Positions | None = None
    keys_after: int = dataclasses.field(default=0, metadata={"static": True})
    split: Split = dataclasses.field(default=Split(), metadata={"static": True})

    @property
    def needs_whole_rows(self) -> bool:
        """Says whether JAX must make the scores, one strip of queries at a time, because no kernel can."""
        return self.rewrite is not None or self.positions is not None

    @property
    def terms_by_index(self) -> OffsetTerms:
        """Returns the terms for code that takes the last query to stand at the last key."""
        return dataclasses.replace(self.terms, first_offset=self.terms.first_offset - self.keys_after)

    @property
    def query_length(self) -> int:
        return self.q.shape[1]

    @property
    def key_length(self) -> int:
        return self.mask.key_length

    @property
    def head_dim(self) -> int:
        return self.q.shape[3]

    @property
    def value_dim(self) -> int:
        return self.v.shape[3]

    @property
    def groups(self) -> int:
        return self.k.shape[2 if self.oldest is None else 1]

    @property
    def dropout_rate(self) -> float:
        return self.dropout.rate if self.dropout else 0.0

    @property
    def dropout_step(self) -> int:
        return self.dropout.step if self.dropout else 0

    def prepared(self) -> Self:
        """Gives the terms the form that backends expect: only visible rows, a float32 bias, and tables like `q`."""

        def cast(table: Array) -> Array:
            is_bias = table.ndim == 2
            return table.astype(jnp.promote_types(self.q.dtype, jnp.float32) if is_bias else self.q.dtype)

        visible = self.terms.within(self.mask.offsets) if self.positions is None else self.terms
        return dataclasses.replace(self, terms=visible.map(cast))

    def unpacked(self, heads: int | None = None) -> Self:
        """Puts the keys in order, with so many heads. The default is one for each head of queries."""
        k, v = (unpack(x, self.oldest, self.key_length, heads or self.q.shape[2]) for x in (self.k, self.v))
        return dataclasses.replace(self, k=k, v=v, oldest=None)

    def plain(self) -> Self:
        """Unpacks the keys, and puts zeros at the padding, because a zero weight does not hide a NaN."""
        unpacked, real = self.unpacked(), self.mask.key_mask[:, :, None, None]
        zeroed = _zeroed if self.rewrite else _zeroed_but_for_the_gradient  # A rewrite may read a hidden key's score.
        far = self.far and dataclasses.replace(self.far, k=zeroed(self.far.k, real))
        return dataclasses.replace(unpacked, k=zeroed(unpacked.k, real), v=zeroed(unpacked.v, real), far=far)

    def with_keys_within(self, offsets: range) -> Self:
        return dataclasses.replace(self, mask=self.mask.within(offsets))

    def passes(self) -> list[Self]:
        """Returns a call for the near keys and, if any are in sight, one for the far. They share a softmax."""
        near, visible = dataclasses.replace(self, far=None), self.mask.offsets
        if self.far is None or visible.start > -self.far.distance:
            return [near]
        far = dataclasses.replace(near.unpacked(), q=self.far.q, k=self.far.k)
        border = 1 - self.far.distance
        both = near.with_keys_within(range(border, visible.stop)), far.with_keys_within(range(visible.start, border))
        return [dataclasses.replace(each, terms=self.terms.within(each.mask.offsets)) for each in both]

    def cut(self, queries: Callable[[Array], Array], keys: Callable[[Array], Array]) -> Self:
        """Applies one function to all that has an entry for each query, and one to all that has one for each key."""
        mask, bias, rewrite = self.mask, self.key_bias, self.rewrite
        q, first, last, dropout, elsewhere = jax.tree.map(
            queries, (self.q, mask.first, mask.last, self.dropout, self.elsewhere)
        )
        return dataclasses.replace(
            self,
            q=q,
            k=keys(self.k),
            v=keys(self.v),
            mask=dataclasses.replace(mask, first=first, last=last, key_mask=keys(mask.key_mask), by_offset_alone=False),
            dropout=dropout,
            elsewhere=elsewhere,
            far=self.far and FarPairs(queries(self.far.q), keys(self.far.k), self.far.distance),
            key_bias=bias and KeyBias(keys(bias.key), queries(bias.query), keys(bias.rest)),
            rewrite=rewrite
            and dataclasses.replace(
                rewrite, by_query=jax.tree.map(queries, rewrite.by_query), by_key=jax.tree.map(keys, rewrite.by_key)
            ),
            positions=self.positions and Positions(queries(self.positions.queries), keys(self.positions.keys)),
        )

    def assert_shapes(self) -> None:
        """Asserts that the shapes agree. A kernel reads memory by them, so a fault of ours must stop here."""
        batch, query_length, heads, head_dim = self.q.shape
        if self.oldest is None:
            groups = self.k.shape[2]
            chex.assert_shape(self.k, (batch, self.key_length, groups, head_dim))
        else:
            groups, slots = self.k.shape[1:3]
            chex.assert_shape(self.k, (batch, groups, max(slots, self.key_length), head_dim))
        chex.assert_shape(self.v, (*self.k.shape[:3], min(self.value_dim, head_dim)))
        chex.assert_is_divisible(heads, groups)
        chex.assert_shape([self.mask.first, self.mask.last], (batch, query_length))
        chex.assert_shape(self.mask.key_mask, (batch, self.key_length))
        if self.far is not None:
            chex.assert_shape(self.far.q, self.q.shape)
            chex.assert_shape(self.far.k, (batch, self.key_length, heads, head_dim))
        if self.dropout is not None:
            chex.assert_shape(self.dropout.seeds, (batch, query_length, heads))
        if self.key_bias is not None:
            chex.assert_shape([self.key_bias.key, self.key_bias.rest], (batch, self.key_length, heads))
            chex.assert_shape(self.key_bias.query, (batch, query_length, heads))
