"""The formula, written densely. This is the backend to read. It holds [B, H, T, T + S] arrays."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from relpos_jax.arrays import Queries, dot
from relpos_jax.attention.dropout import multiplier
from relpos_jax.attention.masks import Mask, query_positions
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.parts import Part, merge, softmax
from relpos_jax.attention.rewrite import Strip
from relpos_jax.attention.terms import OffsetTerms

Pairs = Float[Array, "B H T S"]
Einsum = Callable[[str, Array, Array], Array]


class Scores(NamedTuple):
    """Attention weights, and the four scaled terms whose sum is the score, each [B, H, T, S].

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
    """The transpose of `skew`: puts each entry in its offset's column, and zeros elsewhere."""
    *batch, rows, columns = x.shape
    leading = [(0, 0)] * len(batch)
    flat = jnp.pad(x, [*leading, (0, 0), (0, rows - 1)]).reshape(*batch, -1)
    return jnp.pad(flat, [*leading, (rows, 0)]).reshape(*batch, rows, rows + columns)


def scores(operands: Operands, u: Queries | None = None) -> Scores:
    """The attention weights and the separate score terms. What the weights lack of 1 has gone to `elsewhere`.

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


def attend(operands: Operands) -> Queries:
    v, dropout = operands.v, operands.dropout
    weights, peak, total = _softmax(final_scores(operands), operands.mask)
    if dropout is not None:
        weights *= multiplier(dropout.seeds.swapaxes(1, 2)[..., None], jnp.arange(operands.key_length), dropout.rate)
    weights = weights.astype(v.dtype)
    out = dot("bhts,bshd->bhtd", weights, v).swapaxes(1, 2)  # Asked for "bthd", XLA would transpose the weights.
    if (values := _at_every_offset(operands).values) is not None:
        out += dot("bhtn,hnd->bthd", unskew(weights), values)
    return merge(Part(out, peak, total), operands.elsewhere).out.astype(v.dtype)


def final_scores(operands: Operands, einsum: Einsum = dot) -> Pairs:
    """What the softmax gets, but for the mask. `einsum` multiplies the queries by the keys."""
    a, b, c, d = _score_terms(operands, einsum=einsum)
    return _rewritten(operands, a + b + c + d)


def _score_terms(
    operands: Operands, u: Queries | None = None, einsum: Einsum = dot
) -> tuple[Pairs, Pairs, Pairs, Pairs]:
    operands, *far = operands.passes()
    if far:
        is_far = far[0].mask.dense()[:, None]
        return jax.tree.map(functools.partial(jnp.where, is_far), _score_terms(far[0], u), _score_terms(operands, u))
    q, k, scale, terms = operands.q, operands.k, operands.scale, _at_every_offset(operands)

    def against_keys_and_offsets(x: Queries) -> tuple[Pairs, Pairs]:
        by_key = scale * einsum("bthd,bshd->bhts", x, k)
        if terms.keys is None:
            return by_key, jnp.zeros_like(by_key)
        return by_key, scale * skew(dot("bthd,hnd->bhtn", x, terms.keys))

    a, b = against_keys_and_offsets(q if u is None else q - u)
    c, d = (jnp.zeros_like(a),) * 2 if u is None else against_keys_and_offsets(u)
    if terms.bias is not None:
        d += skew(jnp.repeat(terms.bias[:, None], operands.query_length, axis=1))
    if (table := operands.terms.queries) is not None:  # By indexing: for a few queries, its skew would hold S x S.
        rows = jnp.clip(_offsets(operands) - operands.terms.first_offset, 0, table.shape[1] - 1)
        c += scale * jnp.take_along_axis(dot("hnd,bshd->bhns", table, k), rows[None, None], axis=2)
    if operands.key_bias is not None:
        d += operands.key_bias.dense()
    return a, b, c, d


def _rewritten(operands: Operands, s: Pairs) -> Pairs:
    rewrite, mask = operands.rewrite, operands.mask
    if rewrite is None:
        return s
    offsets = _offsets(operands) + rewrite.keys_after
    return rewrite.function(Strip(s, operands.q, operands.k, offsets, mask.dense()), mask, rewrite.features)


def _offsets(operands: Operands) -> Int[Array, "T S"]:
    positions = query_positions(operands.query_length, operands.key_length)
    return jnp.arange(operands.key_length, dtype=jnp.int32) - positions[:, None]


def _softmax(s: Pairs, mask: Mask) -> tuple[Pairs, Array, Array]:
    """The weights, and each row's peak and total as [B, T, H]."""
    weights, peak, total = softmax(jnp.where(mask.dense()[:, None], s, -jnp.inf))
    return weights, peak.mT, total.mT


def _at_every_offset(operands: Operands) -> OffsetTerms:
    return operands.terms.over(range(-operands.key_length, operands.query_length))
