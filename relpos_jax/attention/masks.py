"""A mask says which keys each query sees, in memory that is linear in the length."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """Query t sees key j if `first[t] <= j <= last[t]` and `key_mask[j]`.

    Causality, a window and documents each leave a query one interval of keys, so a backend needs to
    know none of them, and finds the tiles to skip from `first` and `last`.

    Attributes:
        offsets: A static range that holds the offset of every visible key.
        by_offset_alone: Whether every key in that range is known, statically, to be visible.
        is_self_attention: Whether only `offsets` and the keys' documents limit a query, which is of the same document
            as the key at its own place. If not, the intervals may be any, and may be empty.
    """

    first: Int[Array, "B T"]
    last: Int[Array, "B T"]
    key_mask: Bool[Array, "B S"]
    offsets: range = dataclasses.field(metadata={"static": True})
    by_offset_alone: bool = dataclasses.field(metadata={"static": True})
    is_self_attention: bool = dataclasses.field(default=True, metadata={"static": True})

    @property
    def key_length(self) -> int:
        return self.key_mask.shape[1]

    def within(self, offsets: range) -> "Mask":
        """Returns the mask that also hides every key whose offset is outside `offsets`."""
        offsets = range(max(offsets.start, self.offsets.start), min(offsets.stop, self.offsets.stop))
        position = query_positions(self.first.shape[1], self.key_length)
        first = jnp.maximum(self.first, position + offsets.start)
        last = jnp.minimum(self.last, position + offsets.stop - 1)
        return dataclasses.replace(self, first=first, last=last, offsets=offsets)

    def narrowed(self, window: Int[Array, ""]) -> "Mask":
        """Returns the mask under a window that is not known when tracing."""
        first = jnp.maximum(self.first, query_positions(self.first.shape[1], self.key_length) + 1 - window)
        return dataclasses.replace(self, first=first, by_offset_alone=False, is_self_attention=False)

    def up_to(self, queries: slice) -> "Mask":
        """Cuts a causal mask down to these queries, and the keys up to the last of them."""
        key_length = self.key_length - self.first.shape[1] + queries.stop
        offsets = range(max(self.offsets.start, 1 - key_length), 1)
        first, last, key_mask = self.first[:, queries], self.last[:, queries], self.key_mask[:, :key_length]
        return dataclasses.replace(self, first=first, last=last, key_mask=key_mask, offsets=offsets)

    def for_queries(self, first: Int[Array, "B T"], last: Int[Array, "B T"]) -> "Mask":
        """Returns the mask that also keeps each query between these keys."""
        first, last = jnp.maximum(self.first, first), jnp.minimum(self.last, last)
        return dataclasses.replace(self, first=first, last=last, by_offset_alone=False, is_self_attention=False)

    def first_real_key(self) -> Int[Array, "B T"]:
        """Finds the first key from `first` on that is not padding. It is S if there is none."""
        j = jnp.arange(self.key_length, dtype=jnp.int32)
        from_each = jax.lax.cummin(jnp.where(self.key_mask, j, self.key_length), axis=1, reverse=True)
        return jnp.take_along_axis(from_each, self.first, axis=1)

    def count(self) -> Int[Array, "B T"]:
        """Counts the keys that each query sees."""
        before = jnp.pad(jnp.cumsum(self.key_mask, axis=1, dtype=jnp.int32), ((0, 0), (1, 0)))
        start, stop = (jnp.clip(end, 0, self.key_length) for end in (self.first, self.last + 1))
        return jnp.maximum(jnp.take_along_axis(before, stop, axis=1) - jnp.take_along_axis(before, start, axis=1), 0)

    def dense(self) -> Bool[Array, "B T S"]:
        j = jnp.arange(self.key_length)
        return (self.first[..., None] <= j) & (j <= self.last[..., None]) & self.key_mask[:, None]


def query_positions(query_length: int, key_length: int) -> Int[Array, "T"]:
    return jnp.arange(key_length - query_length, key_length, dtype=jnp.int32)


def visible_offsets(query_length: int, key_length: int, causal: bool, window: int | None) -> range:
    """Returns the offsets that any query may see. A window admits those with abs(offset) < window."""
    reach = window or max(query_length, key_length)
    return range(1 - min(key_length, reach), 1 if causal else min(query_length, reach))


def make_mask(
    batch: int,
    query_length: int,
    key_length: int,
    *,
    causal: bool,
    window: int | None = None,
    key_mask: Bool[Array, "B S"] | None = None,
    document_ids: Int[Array | np.ndarray, "B n"] | None = None,
) -> Mask:
    """Makes a mask. `document_ids` are those of the last n >= T keys. Earlier keys belong with the first of these."""
    first = jnp.zeros((batch, query_length), jnp.int32)
    last = first + key_length - 1
    if document_ids is not None:
        ids = jnp.asarray(document_ids)
        j = query_positions(ids.shape[1], key_length)
        opens = ids != jnp.concatenate([ids[:, :1], ids[:, :-1]], axis=1)
        first = jax.lax.cummax(jnp.where(opens, j, 0), axis=1)[:, -query_length:]
        if not causal:
            closes = jnp.where(jnp.roll(opens, -1, axis=1), j, key_length - 1)
            last = jax.lax.cummin(closes, axis=1, reverse=True)[:, -query_length:]
    by_offset_alone = key_mask is None and document_ids is None
    if key_mask is None:
        key_mask = jnp.ones((batch, key_length), bool)
    offsets = visible_offsets(query_length, key_length, causal, window)
    return Mask(first, last, jnp.asarray(key_mask), offsets, by_offset_alone).within(offsets)


def same_document(
    query_ids: Int[Array, "B T"], key_ids: Int[Array, "B S"]
) -> tuple[Int[Array, "B T"], Int[Array, "B T"]]:
    """Finds the first and the last key of each query's document, where queries and keys have ids of their own.

    The nth run of an id among the queries belongs with its nth run among the keys. If there is none, first > last.
    """

    def sorted_runs(ids: Int[Array, "n"]) -> tuple[Array, Array, Array]:
        """Returns each token's run, and then the runs' ids and numbers, sorted by id. Unused numbers come last."""
        run = jnp.cumsum(ids != jnp.concatenate([ids[:1], ids[:-1]]))
        id_of_run = jnp.full(len(ids), jnp.iinfo(ids.dtype).max, ids.dtype).at[run].set(ids)
        return run, jnp.sort(id_of_run), jnp.argsort(id_of_run)

    def of_a_row(query_ids: Int[Array, "T"], key_ids: Int[Array, "S"]) -> tuple[Array, Array]:
        query_run, sorted_query_ids, query_order = sorted_runs(query_ids)
        key_run, sorted_key_ids, key_order = sorted_runs(key_ids)
        nth = jnp.argsort(query_order)[query_run] - jnp.searchsorted(sorted_query_ids, query_ids)
        place = jnp.searchsorted(sorted_key_ids, query_ids) + nth
        run = jnp.where(place < jnp.searchsorted(sorted_key_ids, query_ids, side="right"), key_order[place], -1)
        return jnp.searchsorted(key_run, run), jnp.searchsorted(key_run, run, side="right") - 1

    return jax.vmap(of_a_row)(jnp.asarray(query_ids), jnp.asarray(key_ids))
