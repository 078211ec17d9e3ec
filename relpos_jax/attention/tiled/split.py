"""Attends in three parts: to the keys before a table's first offset, within the table, and after its last.

Past a table's end each term is one constant row, which moves out of the softmax. Those parts are
plain attention, and only the keys near the diagonal pay for a skew. Every tiled backend supplies
one function, an `AttendPart`, and gets the rest, gradients included, from here.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from relpos_jax.arrays import dot
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.parts import EMPTY, Part, merge
from relpos_jax.attention.terms import OffsetTerms

# It sweeps over the keys that the mask admits, and gives their attention in float32.
AttendPart = Callable[[Operands], Part]


def attend_in_parts(sweep: AttendPart, operands: Operands, min_keys: int) -> Part:
    """Computes the formula by one to three calls of `sweep` for each pass.

    Args:
        min_keys: How many offsets must lie past an end of the table to be worth a sweep of their own.
    """
    assert not operands.needs_whole_rows  # A tile is only part of a row.
    parts = [part for each in operands.passes() for part in _parts(sweep, each, min_keys)]
    return merge(*parts, operands.elsewhere)


def _parts(sweep: AttendPart, operands: Operands, min_keys: int) -> list[Part]:
    table, visible = operands.terms.offsets, operands.mask.offsets
    before = range(visible.start, table.start)
    after = range(table.stop, visible.stop)
    ends = [part for part in (before, after) if table and len(part) >= min_keys]
    if not ends:
        return [sweep(operands)]

    within = range(table.start if before in ends else visible.start, table.stop if after in ends else visible.stop)
    return [sweep(operands.with_keys_within(within)), *(_past_an_end(sweep, operands, offsets) for offsets in ends)]


def _past_an_end(sweep: AttendPart, operands: Operands, offsets: range) -> Part:
    """Sweeps over `offsets`, which all use one row of the tables."""
    row = operands.terms.over(offsets[:1]).map(lambda table: table[:, 0])
    plain = dataclasses.replace(operands, terms=OffsetTerms())
    if row.values is not None:
        plain = dataclasses.replace(plain, v=operands.v + row.values)
    if row.queries is not None:
        plain = dataclasses.replace(plain, q=operands.q + row.queries)
    part = sweep(plain.with_keys_within(offsets))

    shift = jnp.zeros_like(part.peak)
    if row.keys is not None:
        shift += operands.scale * dot("bthd,hd->bth", operands.q, row.keys)
    if row.bias is not None:
        shift += row.bias
    hidden = (part.total == 0) | (shift == -jnp.inf)
    shift = jnp.where(hidden, 0, shift)

    # The shift's value goes into the peak, and its gradient into the total.
    value = jax.lax.stop_gradient(shift)
    peak = jnp.where(hidden, EMPTY, jnp.maximum(part.peak + value, EMPTY))
    return Part(part.out, peak, jnp.where(hidden, 0, part.total * jnp.exp(shift - value)))
