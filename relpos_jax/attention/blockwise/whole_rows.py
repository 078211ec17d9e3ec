"""Attention whose scores are rewritten a whole row at a time: the reference, on one strip of queries after another.

The backward pass makes each strip's scores again, so memory is linear in the length. A loop needs strips of one
shape, so each takes the keys that lie within one reach of it, with padding past the ends. Early queries need less
of the past than late ones, and so a few loops each take a run of strips:

    # . . .
    # # . .      With four loops, causal attention computes 10 parts in 16 of the scores.
    # # # .
    # # # #
"""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from relpos_jax.arrays import Queries, ceil_div, pad_length
from relpos_jax.attention import reference
from relpos_jax.attention.operands import Operands

_MOST_LOOPS = 4


class _Reach(NamedTuple):
    """How many keys a strip takes before its first query, and after its last."""

    before: int
    after: int


def attend(operands: Operands, rows: int) -> Queries:
    """In strips of `rows` queries."""
    batch, query_length, heads, head_dim = operands.q.shape
    if query_length <= rows:
        return reference.attend(operands)

    # Each loop is compiled by itself. That is not worth it for a few strips, or where most keys are memory.
    starts = np.arange(0, query_length, rows, dtype=np.int32)
    loops = min(ceil_div(_MOST_LOOPS * query_length, operands.key_length), ceil_div(len(starts), _MOST_LOOPS))
    strips = []
    for reach, runs in itertools.groupby(np.array_split(starts, loops), functools.partial(_reach, operands, rows)):

        def attend_strip(start: Int[Array, ""], padded: Operands, reach: _Reach = reach) -> Queries:
            return reference.attend(_strip(padded, operands.key_length - query_length, start, rows, reach))

        padded = _padded(operands, len(starts) * rows, reach)
        strips.append(lax.map(functools.partial(jax.checkpoint(attend_strip), padded=padded), np.concatenate([*runs])))
    return jnp.concatenate(strips).swapaxes(0, 1).reshape(batch, -1, heads, head_dim)[:, :query_length]


def _reach(operands: Operands, rows: int, starts: np.ndarray) -> _Reach:
    """The least that serves the strips at all of `starts`."""
    offsets, past = operands.mask.offsets, operands.key_length - operands.query_length
    later_queries = max(operands.query_length - int(starts[0]) - rows, 0)
    return _Reach(before=min(-offsets[0], past + int(starts[-1])), after=min(offsets[-1], later_queries))


def _padded(operands: Operands, query_length: int, reach: _Reach) -> Operands:
    """With hidden keys on both sides, and whole strips of queries."""
    ends = (reach.before, reach.after + query_length - operands.query_length)
    return operands.cut(
        queries=lambda x: pad_length(x, query_length),
        keys=lambda x: jnp.pad(x, [(0, 0), ends] + [(0, 0)] * (x.ndim - 2)),
    )


def _strip(padded: Operands, past: int, start: Array, rows: int, reach: _Reach) -> Operands:
    """The queries from `start` as a call of their own."""
    width = reach.before + rows + reach.after
    strip = padded.cut(
        queries=lambda x: lax.dynamic_slice_in_dim(x, start, rows, axis=1),
        keys=lambda x: lax.dynamic_slice_in_dim(x, past + start, width, axis=1),
    )
    first_key, mask = past + start - reach.before, strip.mask
    assert strip.rewrite is not None
    return dataclasses.replace(
        strip,
        mask=dataclasses.replace(mask, first=mask.first - first_key, last=mask.last - first_key),
        terms=dataclasses.replace(strip.terms, first_offset=strip.terms.first_offset - reach.after),
        dropout=strip.dropout and strip.dropout.from_key(first_key),
        rewrite=dataclasses.replace(strip.rewrite, keys_after=reach.after),
    )
