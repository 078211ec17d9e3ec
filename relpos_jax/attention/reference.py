"""The formula, written densely. This is the backend to read. It holds [B, H, T, T + S] arrays."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.arrays import Keys, Queries, dot
from relpos_jax.attention.dropout import multiplier
from relpos_jax.attention.labels import label
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.terms import OffsetTerms

Pairs = Float[Array, "B H T S"]


class Scores(NamedTuple):
    """Attention weights, and the four scaled terms whose sum is the score, each [B, H, T, S].

    The letters are those of Dai et al. (2019), section 3.3. A term that a scheme lacks is zero.

    Attributes:
        weights: The softmax of the sum over the visible keys, before dropout.
        content: (a) query . key
        position: (b) query . keys[offset]
        content_bias: (c) u . key
        position_bias: (d) v . keys[offset] in Transformer-XL; the bias in T5 and ALiBi.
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


def scores(q: Queries, k: Keys, terms: OffsetTerms, mask: Mask, scale: float, u: Queries | None = None) -> Scores:
    """The attention weights and the separate score terms.

    Args:
        u: The part of `q` that a scheme added to every query, if its terms are wanted apart.
    """
    terms = terms.over(range(-k.shape[1], q.shape[1]))

    def against_keys_and_offsets(x: Queries) -> tuple[Pairs, Pairs]:
        by_key = scale * dot("bthd,bshd->bhts", x, k)
        if terms.keys is None:
            return by_key, jnp.zeros_like(by_key)
        return by_key, scale * skew(dot("bthd,hnd->bhtn", x, terms.keys))

    a, b = against_keys_and_offsets(q if u is None else q - u)
    c, d = (jnp.zeros_like(a),) * 2 if u is None else against_keys_and_offsets(u)
    if terms.bias is not None:
        d += skew(jnp.repeat(terms.bias[:, None], q.shape[1], axis=1))
    return Scores(_softmax(jnp.where(mask.dense()[:, None], a + b + c + d, -jnp.inf)), a, b, c, d)


@label("reference")
def attend(operands: Operands) -> Queries:
    q, k, v = operands.q, operands.k, operands.v
    terms, dropout = operands.terms, operands.dropout
    weights = scores(q, k, terms, operands.mask, operands.scale).weights
    if dropout is not None:
        weights *= multiplier(dropout.seeds.swapaxes(1, 2)[..., None], jnp.arange(k.shape[1]), dropout.rate)
    weights = weights.astype(v.dtype)
    out = dot("bhts,bshd->bthd", weights, v)
    if (values := terms.over(range(-k.shape[1], q.shape[1])).values) is not None:
        out += dot("bhtn,hnd->bthd", unskew(weights), values)
    return out.astype(v.dtype)


def _softmax(s: Pairs) -> Pairs:
    """A softmax that gives zeros, and zero gradients, in a row that is all -inf."""
    peak = jax.lax.stop_gradient(s).max(-1, keepdims=True, initial=jnp.finfo(s.dtype).min)
    weights = jnp.exp(s - peak)
    total = weights.sum(-1, keepdims=True)
    return weights * (1 / jnp.where(total == 0, 1, total))
