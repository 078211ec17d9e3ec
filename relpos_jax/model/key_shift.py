"""Mixes each key with the one before it: Olsson et al.'s (2022) smeared keys, and Xu et al.'s (2024) shifted ones.

    k_j = (1 - a) k_j + a k_(j-1),    a = sigmoid(one learned logit for each head)

A query can then find the token that came after an earlier copy of its own. So one layer can copy from the context,
which otherwise takes an induction circuit of two. A key stays as it is at a document's start, and after padding.

The oldest remembered key needs the token before it, so a `Memory` or a KV cache has one extra slot, in front.
No query attends to it.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from relpos_jax.arrays import Keys
from relpos_jax.attention.masks import Mask, query_positions

HasPrevious = Bool[Array, "B S"]


def initial_logits(_: Array, heads: int) -> Float[Array, "H"]:
    """The heads range from those that read their own token to those that read the one before."""
    return jnp.linspace(-3, 3, heads, dtype=jnp.float32) if heads > 1 else jnp.zeros(1, jnp.float32)


def find_previous(mask: Mask, extra_is_valid: Bool[Array, "B n"], oldest: int) -> HasPrevious:
    """Finds the keys that come straight after a real token of their own document. `oldest` is as for `shift`."""
    is_real = jnp.pad(mask.key_mask[:, :-1], ((0, 0), (1, 0)))
    if extra_is_valid.shape[1]:
        is_real = is_real.at[:, oldest].set(extra_is_valid[:, 0])
    length = mask.first.shape[1]
    continues = mask.first < query_positions(length, mask.key_length)
    return is_real & jnp.pad(continues, ((0, 0), (mask.key_length - length, 0)), constant_values=True)


def shift(keys: Keys, logits: Float[Array, "H"], has_previous: HasPrevious, oldest: int) -> Keys:
    """Mixes the last S of `keys`. Any extra key in front of those is of the token before key number `oldest`."""
    own = keys[:, -has_previous.shape[1] :]
    previous = jnp.concatenate([keys[:, :1], own[:, :-1]], axis=1)
    if oldest and keys.shape != own.shape:
        previous = previous.at[:, oldest].set(keys[:, 0])
    previous = jnp.where(has_previous[..., None, None], previous, own)
    return (own + jax.nn.sigmoid(logits)[:, None] * (previous - own)).astype(keys.dtype)
