"""Computes the formula densely. This is the backend to read. It holds [B, H, T, T + S] arrays."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from relpos_jax.arrays import Queries, dot
from relpos_jax.attention.dropout import multiplier
from relpos_jax.attention.masks import Mask, query_positions
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.parts import Part, merge, softmax
from relpos_jax.attention.rewrite import Strip
from relpos_jax.attention.terms import OffsetTerms

Pairs = Float[Array, "B H T S"]

# These are the formula's two large products: of the queries with the keys, and of the weights with the values.
Product = Callable[[Array, Array], Array]
_match = functools.partial(dot, "bthd,bshd->bhts")
_mix = functools.partial(dot, "bhts,bshd->bhtd")  # Asked for "bthd", XLA would transpose the weights.


class Scores(NamedTuple):
    """Holds the attention weights, and the four scaled terms whose sum is the score. Each is [B, H, T, S].

    The letters are those of Dai et al. (2019), section 3.3. A term that a scheme lacks is zero.

    Attributes:
        weights: The softmax of the sum over the visible keys, before dropout.
        content: (a) query . key
        position: (b) query . keys[offset]
        content_bias: (c) u . key in Transformer-XL; queries[offset] . key in DeBERTa
        position_bias: (d) v . keys[offset] in Transformer-XL; the bias in T5 and ALiBi. It also has
            any bias for each key, and whatever a scheme has changed by rewriting the scores.
    """

    weights: Pairs
    content: Pairs
    position: Pairs
    content_bias: Pairs
    position_bias: Pairs


def skew(x: Float[Array, "... T T+S"]) -> Float[Array, "... T S"]:
    """Turns columns indexed by offset, from -S to T - 1, into columns indexed by key.

    Row t must move left by T - t. Read back in rows that are one shorter, each row starts one
    column earlier than the last. The first column, offset -S, is the pad and is never read:

        . a b c d          b c d
        . a b c d    ->    a b c          (T = 2, S = 3)
    """
    *batch, rows, width = x.shape
    flat = x.reshape(*batch, rows * width)[..., rows:]
    return flat.reshape(*batch, rows, width - 1)[..., : width - rows]


def unskew(x: Float[Array, "... T S"]) -> Float[Array, "... T T+S"]:
    """Puts each entry in its offset's column, and zeros elsewhere. This is the transpose of `skew`."""
    *batch, rows, columns = x.shape
    leading = [(0, 0)] * len(batch)
    flat = jnp.pad(x, [*leading, (0, 0), (0, rows - 1)]).reshape(*batch, -1)
    return jnp.pad(flat, [*leading, (rows, 0)]).reshape(*batch, rows, rows + columns)


def scores(operands: Operands, u: Queries | None = None) -> Scores:
    """Returns the attention weights and the separate score terms. What the weights lack of 1 has gone to `elsewhere`.

    Args:
        u: The part of `q` that a scheme added to every query, if its terms are wanted apart.
    """
    a, b, c, d = _score_terms(operands, u)
    by_the_formula = a + b + c + d
    s = _rewritten(operands, by_the_formula)
    if operands.rewrite is not None:
        d += s - by_the_formula
    weights, peak, total = _softmax(s, operands.mask)
    if (elsewhere := operands.elsewhere) is not None:
        here = Part(jnp.ones_like(total)[..., None], peak, total)
        weights *= merge(here, elsewhere._replace(out=0 * here.out)).out.swapaxes(1, 2)
    return Scores(weights, a, b, c, d)


def attend(operands: Operands, match: Product = _match, mix: Product = _mix) -> Queries:
    return attend_part(operands, match, mix).out.astype(operands.v.dtype)


def attend_part(operands: Operands, match: Product = _match, mix: Product = _mix) -> Part:
    v, dropout = operands.v, operands.dropout
    weights, peak, total = _softmax(final_scores(operands, match), operands.mask)
    if dropout is not None:
        weights *= multiplier(
            dropout.seeds.swapaxes(1, 2)[..., None], jnp.arange(operands.key_length), dropout.rate, dropout.step
        )
    weights = weights.astype(v.dtype)
    out = mix(weights, v).swapaxes(1, 2)
    tables = _tables(operands)
    if tables.values is not None:
        out += dot("bhtn,hnd->bthd", _by_row(operands, weights), tables.values)
    return merge(Part(out, peak, total), operands.elsewhere)


def final_scores(operands: Operands, match: Product = _match) -> Pairs:
    """Returns what the softmax gets, but for the mask."""
    a, b, c, d = _score_terms(operands, match=match)
    return _rewritten(operands, a + b + c + d)


def _score_terms(
    operands: Operands, u: Queries | None = None, match: Product = _match
) -> tuple[Pairs, Pairs, Pairs, Pairs]:
    if (far := operands.far) is not None:
        near = dataclasses.replace(operands, far=None)
        of_far = _score_terms(dataclasses.replace(near, q=far.q, k=far.k), u)
        is_far = _offsets(operands)[:, None] <= -far.distance
        return jax.tree.map(functools.partial(jnp.where, is_far), of_far, _score_terms(near, u))
    q, k, scale, tables = operands.q, operands.k, operands.scale, _tables(operands)

    def against_keys_and_offsets(x: Queries) -> tuple[Pairs, Pairs]:
        by_key = scale * match(x, k)
        if tables.keys is None:
            return by_key, jnp.zeros_like(by_key)
        return by_key, scale * _by_key(operands, dot("bthd,hnd->bhtn", x, tables.keys))

    a, b = against_keys_and_offsets(q if u is None else q - u)
    c, d = (jnp.zeros_like(a),) * 2 if u is None else against_keys_and_offsets(u)
    if tables.bias is not None and operands.positions is None:
        d += skew(jnp.repeat(tables.bias[:, None], operands.query_length, axis=1))
    elif tables.bias is not None:
        d += tables.bias[:, _rows(operands)].swapaxes(0, 1)
    if (table := operands.terms.queries) is not None:  # By indexing: for a few queries, its skew would hold S x S.
        c += scale * jnp.take_along_axis(dot("hnd,bshd->bhns", table, k), _rows(operands)[:, None], axis=2)
    if operands.key_bias is not None:
        d += operands.key_bias.dense()
    return a, b, c, d


def _rewritten(operands: Operands, s: Pairs) -> Pairs:
    rewrite, mask, offsets = operands.rewrite, operands.mask, _offsets(operands)
    if rewrite is None:
        return s

    def of_rows(offsets: Int[Array, "T S"], rows: PyTree) -> Pairs:
        s, q, k, mask, by_query, by_key = rows
        return rewrite.function(Strip(s, q, k, offsets, mask.dense()), mask, by_query, by_key)

    rows = s, operands.q, operands.k, mask, rewrite.by_query, rewrite.by_key
    if operands.positions is None:
        return of_rows(offsets[0], rows)
    # All the rows of a strip have the same offsets, so each row with positions of its own is a strip by itself.
    return jax.vmap(of_rows)(offsets, jax.tree.map(lambda x: x[:, None], rows))[:, 0]


def _offsets(operands: Operands) -> Int[Array, "#B T S"]:
    """Returns key position - query position."""
    length = operands.key_length
    by_index = query_positions(operands.query_length, length) - operands.keys_after, jnp.arange(length, dtype=jnp.int32)
    queries, keys = operands.positions or (x[None] for x in by_index)
    return keys[:, None, :] - queries[:, :, None]


def _rows(operands: Operands) -> Int[Array, "#B T S"]:
    """Returns the formula's n."""
    return jnp.clip(_offsets(operands) - operands.terms.first_offset, 0, len(operands.terms.offsets) - 1)


# Where a position is an index, a table with a row for each offset can be skewed into place. Others are looked up.


def _tables(operands: Operands) -> OffsetTerms:
    if operands.positions is not None:
        return operands.terms
    return operands.terms_by_index.over(range(-operands.key_length, operands.query_length))


def _by_key(operands: Operands, by_row: Float[Array, "B H T N"]) -> Pairs:
    if operands.positions is None:
        return skew(by_row)
    return jnp.take_along_axis(by_row, _rows(operands)[:, None], axis=3)


def _by_row(operands: Operands, by_key: Pairs) -> Float[Array, "B H T N"]:
    """Adds up the entries that share a row of the tables. This is the transpose of `_by_key`."""
    if operands.positions is None:
        return unskew(by_key)
    batch, head, query, _ = jnp.indices(by_key.shape, sparse=True)
    sums = jnp.zeros_like(
        by_key, jnp.promote_types(by_key.dtype, jnp.float32), (*by_key.shape[:3], len(operands.terms.offsets))
    )
    return sums.at[batch, head, query, _rows(operands)[:, None]].add(by_key).astype(by_key.dtype)


def _softmax(s: Pairs, mask: Mask) -> tuple[Pairs, Array, Array]:
    """Returns the weights, and each row's peak and total as [B, T, H]."""
    weights, peak, total = softmax(jnp.where(mask.dense()[:, None], s, -jnp.inf))
    return weights, peak.mT, total.mT
