"""Attends one strip of queries after another, where JAX must make the scores a whole row at a time.

The backward pass makes each strip's scores again, so memory is linear in the length. A loop needs strips of one
shape, so each takes the keys that lie within one reach of it, with padding past the ends. Early queries need less
of the past than late ones, and so a few loops each take a run of strips:

    # . . .
    # # . .      With four loops, causal attention computes 10 parts in 16 of the scores.
    # # # .
    # # # #

Devices that split a sequence each hold all of these operands, and take the strips in turn.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from relpos_jax.arrays import Queries, ceil_div
from relpos_jax.attention import reference
from relpos_jax.attention.operands import Operands

_MOST_LOOPS = 4

AttendStrip = Callable[[Operands], Queries]


class _Reach(NamedTuple):
    """Counts the keys that a strip takes before its first query, and after its last."""

    before: int
    after: int


def attend(operands: Operands, rows: int, attend_strip: AttendStrip = reference.attend) -> Queries:
    """Attends in strips of `rows` queries."""
    batch, query_length, heads, _ = operands.q.shape
    if query_length <= rows:
        return attend_strip(operands)

    # Each loop is compiled by itself. That is not worth it for a few strips, or where most keys are memory.
    starts = np.arange(0, query_length, rows, dtype=np.int32)
    loops = min(ceil_div(_MOST_LOOPS * query_length, operands.key_length), ceil_div(len(starts), _MOST_LOOPS))
    runs = itertools.groupby(np.array_split(starts, loops), functools.partial(_reach, operands, rows))
    loop = functools.partial(_loop, attend_strip, operands, rows)
    strips = jnp.concatenate([loop(np.concatenate(list(alike)), reach) for reach, alike in runs])
    return strips.swapaxes(0, 1).reshape(batch, -1, heads, operands.value_dim)[:, :query_length]


def _reach(operands: Operands, rows: int, starts: np.ndarray) -> _Reach:
    """Returns the least reach that serves the strips at all of `starts`."""
    offsets, past = operands.mask.offsets, operands.key_length - operands.query_length
    later_queries = max(operands.query_length - int(starts[0]) - rows, 0)
    return _Reach(before=min(-offsets[0], past + int(starts[-1])), after=min(offsets[-1], later_queries))


def _loop(
    attend_strip: AttendStrip, operands: Operands, rows: int, starts: np.ndarray, reach: _Reach
) -> Float[Array, "strips B t H D"]:
    first_query, queries = int(starts[0]), len(starts) * rows
    first_key = operands.key_length - operands.query_length + first_query - reach.before
    run = operands.cut(lambda x: _take(x, first_query, queries), lambda x: _take(x, first_key, queries + sum(reach)))

    @jax.checkpoint
    def attend_from(start: Int[Array, ""]) -> Queries:
        def cut(count: int) -> Callable[[Array], Array]:
            return lambda x: lax.dynamic_slice_in_dim(x, start, count, axis=1)

        strip = run.cut(cut(rows), cut(rows + sum(reach)))
        return attend_strip(_as_a_call(strip, first_key + start, reach.after))

    if not (axes := operands.split.sequence):
        return lax.map(attend_from, starts - first_query)
    turns = np.resize(starts - first_query, (ceil_div(len(starts), lax.axis_size(axes)), lax.axis_size(axes)))
    own = lax.map(attend_from, jnp.asarray(turns)[:, lax.axis_index(axes)])
    return lax.collapse(lax.all_gather(own, axes, axis=1), 0, 2)[: len(starts)]


def _take(x: Array, first: int, count: int) -> Array:
    """Slices along the length. Zeros stand for what is past an end, and so hide those keys."""
    ends = [(0, 0, 0), (-first, first + count - x.shape[1], 0)] + [(0, 0, 0)] * (x.ndim - 2)
    return lax.pad(x, jnp.zeros((), x.dtype), ends)


def _as_a_call(strip: Operands, first_key: Array, keys_after: int) -> Operands:
    """Renumbers a strip's keys from its own first one."""
    mask = strip.mask
    return dataclasses.replace(
        strip,
        mask=dataclasses.replace(mask, first=mask.first - first_key, last=mask.last - first_key),
        dropout=strip.dropout and strip.dropout.from_key(first_key),
        keys_after=keys_after,
    )
