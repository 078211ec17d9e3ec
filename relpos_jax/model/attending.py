"""Lets a scheme act on the operands of attention, and then runs a backend.

The operands come with the scheme's terms, and with `q` and `k` as they were projected. Their mask need not have the
layer's window yet.
"""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array

from relpos_jax.arrays import Queries, ceil_div
from relpos_jax.attention import dispatch, reference
from relpos_jax.attention.dispatch import OwnBackend
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.reference import Scores
from relpos_jax.model.sinks import NO_SINKS, Sinks, split_off_sinks
from relpos_jax.schemes.binding import BoundScheme


def attend_under(scheme: BoundScheme, x: Operands, backend: str | OwnBackend, sinks: Sinks = NO_SINKS) -> Queries:
    outputs = [dispatch.attend(_apply(*each, sinks), backend) for each in _pieces(scheme, x)]
    return jnp.concatenate(outputs, axis=1)


def scores_under(scheme: BoundScheme, x: Operands, sinks: Sinks = NO_SINKS) -> Scores:
    """Returns the weights that a backend would apply, and the terms of their scores."""

    def of_a_piece(scheme: BoundScheme, piece: Operands) -> Scores:
        # What a scheme makes of a zero query is what it adds to every query: Transformer-XL's u.
        u = _apply(scheme, dataclasses.replace(piece, q=jnp.zeros_like(piece.q)), NO_SINKS).q
        found = reference.scores(_apply(scheme, piece, sinks).unpacked().prepared(), u)
        return Scores._make(jnp.pad(each, [(0, 0)] * 3 + [(0, x.key_length - piece.key_length)]) for each in found)

    def join(*pieces: Array) -> Array:
        return jnp.concatenate(pieces, axis=2)

    return jax.tree.map(join, *(of_a_piece(*each) for each in _pieces(scheme, x)))


def _apply(scheme: BoundScheme, x: Operands, sinks: Sinks) -> Operands:
    window = scheme.context.window
    mask, elsewhere = x.mask if window is None else x.mask.within(range(1 - window, window)), None
    scheme = scheme.given(mask=mask)
    if sinks.number:
        mask, elsewhere = split_off_sinks(sinks, scheme, x)

    # The keys stay packed wherever the transform has no need of them one by one.
    if scheme.scheme.overrides("transform") and not scheme.facts.is_rotated:
        given = x if scheme.scheme.is_rotary() and x.oldest is None else x.unpacked()
        q, k = scheme.transform(given.q, given.k)
        x = dataclasses.replace(x, q=q) if k is given.k else dataclasses.replace(given, q=q, k=k)
    far = scheme.transform_far(x.q, x.unpacked().k) if scheme.scheme.overrides("transform_far") else None
    x.terms.check(f"{scheme.name}.terms", x.q.shape[2], x.head_dim, x.value_dim)

    x = dataclasses.replace(
        x, mask=mask, elsewhere=elsewhere, far=far, key_bias=scheme.bias_keys(len(x.q)), rewrite=scheme.rewrite()
    )
    goes_by_offset = x.terms.offsets or x.far or x.rewrite
    return dataclasses.replace(x, positions=scheme.given_positions) if goes_by_offset else x


def _pieces(scheme: BoundScheme, x: Operands) -> Iterator[tuple[BoundScheme, Operands]]:
    """Gives the call as it is, unless it has more queries than the scheme can take."""
    length = x.query_length
    most = scheme.scheme.most_queries(x.q.dtype) if scheme.context.causal else None
    if most is None or length <= most:
        yield scheme, x
        return
    x, size = x.unpacked(), ceil_div(length, ceil_div(length, most))
    for start in range(0, length, size):
        yield _piece(scheme, x, slice(start, min(start + size, length)))


def _piece(scheme: BoundScheme, x: Operands, queries: slice) -> tuple[BoundScheme, Operands]:
    """Cuts out these queries, and the keys up to the last of them."""
    mask = x.mask.up_to(queries)
    q, dropout = jax.tree.map(lambda each: each[:, queries], (x.q, x.dropout))
    k, v, by_key = jax.tree.map(lambda each: each[:, : mask.key_length], (x.k, x.v, scheme.facts.by_key))
    scheme = scheme.at_lengths(q.shape[1], mask.key_length).given(by_key=by_key)
    return scheme, dataclasses.replace(x, q=q, k=k, v=v, mask=mask, dropout=dropout)
