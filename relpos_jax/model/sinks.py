"""Xiao et al. (2023), Efficient Streaming Language Models with Attention Sinks.

A query sees `window` keys in all: its document's first n tokens, and the newest `window` - n. Against the first
tokens, a query at position i stands at min(i, window - 1), as if the tokens between had never been:

    position   0 1 2 3 4 5 6 7 8          (n = 2, window = 5, the query at 8)
    seen       x x         x x x
    stands at  0 1         2 3 4

The newest keys are a plain window, which any backend takes. The sinks are a part of their own, made here.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from relpos_jax.arrays import Queries, dot
from relpos_jax.attention.dropout import multiplier
from relpos_jax.attention.masks import Mask, query_positions
from relpos_jax.attention.operands import Operands, PackedKeys, RingOfKeys
from relpos_jax.attention.parts import Part, softmax
from relpos_jax.model.context_axis import across_tokens, by_token
from relpos_jax.schemes.binding import BoundScheme

SinkKeys = Float[Array, "B T n H D"]


class Sinks(NamedTuple):
    """How many there are. If the operands' queries and keys are rotated already, `unrotated` has them as they were."""

    number: int
    unrotated: tuple[Queries, RingOfKeys] | None = None


NO_SINKS = Sinks(0)


def split_off_sinks(sinks: Sinks, scheme: BoundScheme, x: Operands) -> tuple[Mask, Part | None]:
    """Returns the mask of the newest keys, and attention over the sinks.

    Args:
        x: Its mask has no window, and so starts at each query's document.
    """
    count, (q, k) = sinks.number, sinks.unrotated or (x.q, x.k)
    v, terms, mask, dropout = x.v, x.terms, x.mask, x.dropout
    window = scheme.context.window
    if window is None or window >= mask.key_length:
        return mask, None
    start = mask.first_real_key()
    position = query_positions(q.shape[1], mask.key_length)
    has_left_the_start = position - start >= window

    # Until then a query sees all of its document, at the true distances.
    newest = mask.within(range(1 - window, 1))
    first = jnp.where(has_left_the_start, position + 1 - (window - count), newest.first)
    newest = dataclasses.replace(newest, first=first, by_offset_alone=False)

    places = jnp.minimum(start[..., None] + np.arange(count), mask.key_length - 1)
    seen = has_left_the_start[..., None] & mask.key_mask[np.arange(len(q))[:, None, None], places]
    k, v = (jnp.where(seen[..., None, None], _take(x, each, places), 0) for each in (k, v))
    q, k = _transformed(scheme, q, k, window)

    rows = terms.over(range(1 - window, 1 - window + count)).map(lambda table: table.swapaxes(0, 1))
    if rows.values is not None:
        v += rows.values.astype(v.dtype)
    scores = dot("bthd,btnhd->bthn", q, k if rows.keys is None else k + rows.keys.astype(k.dtype))
    if rows.queries is not None:
        scores += (rows.queries * k).sum(-1, dtype=scores.dtype).mT
    scores *= scheme.context.scale
    if rows.bias is not None:
        scores += rows.bias.T

    weights, peak, total = softmax(jnp.where(seen[:, :, None], scores, -jnp.inf))
    if dropout is not None:
        weights *= multiplier(dropout.seeds[..., None], places[:, :, None], dropout.rate, dropout.step)
    return newest, Part(dot("bthn,btnhd->bthd", weights.astype(v.dtype), v), peak, total)


def _take(x: Operands, keys: PackedKeys, places: Int[Array, "B T n"]) -> SinkKeys:
    """Picks a few keys from where they lie, and gives each head of queries its own."""
    rows = np.arange(len(keys))[:, None, None]
    if x.oldest is None:
        taken = across_tokens(lambda keys: keys[rows, places], keys)
    else:
        taken = by_token(keys[rows, :, (x.oldest + places) % keys.shape[2]])
    return jnp.repeat(taken, x.q.shape[2] // taken.shape[3], axis=3)


def _transformed(scheme: BoundScheme, q: Queries, sinks: SinkKeys, window: int) -> tuple[Queries, SinkKeys]:
    """Applies the scheme's transform, with each query's sinks starting `window` - 1 places before it.

    A rotary scheme can be given those positions. Any other reads positions off the array of keys. In one of
    T + window - 1 keys, the sinks of query t belong at t to t + n - 1. Those of every nth query fit there end to end,
    so n such arrays hold them all.
    """
    batch, length, count = sinks.shape[:3]
    if scheme.facts.is_rotated:
        own_q, own_k = jax.lax.collapse(q[:, :, None], 0, 2), jax.lax.collapse(sinks, 0, 2)
        own_q, own_k = scheme.rotate_from(window - 1, own_q, own_q)[0], scheme.rotate_from(0, own_k, own_k)[1]
        return own_q.reshape(q.shape), own_k.reshape(sinks.shape)
    if not scheme.scheme.overrides("transform"):
        return q, sinks
    key_length, arrays = length + window - 1, min(count, length)
    array, place = np.arange(arrays)[:, None], np.arange(key_length)
    sink = (place - array) % count
    t = np.arange(length)[:, None]

    def end_to_end(sinks: SinkKeys) -> Array:
        return jax.lax.collapse(sinks[:, np.clip(place - sink, 0, length - 1), sink], 0, 2)

    def by_query(keys: Array) -> SinkKeys:
        return keys.reshape(batch, arrays, *keys.shape[1:])[:, t % count, t + np.arange(count)]

    q, mask = jax.tree.map(lambda x: jnp.repeat(x, arrays, axis=0), (q, scheme.facts.mask))
    q, keys = scheme.at_lengths(length, key_length).given(mask=mask).transform(q, across_tokens(end_to_end, sinks))
    return q[::arrays], across_tokens(by_query, keys)
