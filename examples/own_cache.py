"""Only the attention, in plain JAX: ALiBi's bias, and a KV cache of your own that fills from the left."""

import jax
import jax.numpy as jnp

import relpos_jax as rp

BATCH, SLOTS, HEADS, HEAD_DIM = 2, 32, 4, 16

offsets = jnp.arange(1 - SLOTS, 1)  # Key position minus query position.
slopes = 2.0 ** (-8 * jnp.arange(1, HEADS + 1) / HEADS)
terms = rp.OffsetTerms(bias=slopes[:, None] * offsets, first_offset=1 - SLOTS)


@jax.jit
def step(cache, filled, q, k, v):
    """Writes the new keys and values after the first `filled` slots, and attends."""
    keys = jax.lax.dynamic_update_slice_in_dim(cache[0], k, filled, axis=1)
    values = jax.lax.dynamic_update_slice_in_dim(cache[1], v, filled, axis=1)
    return (keys, values), rp.attend(q, keys, values, terms, query_offset=filled)


q, k, v = jax.random.normal(jax.random.key(0), (3, BATCH, 12, HEADS, HEAD_DIM))
cache = (jnp.zeros((BATCH, SLOTS, HEADS, HEAD_DIM)),) * 2
cache, out = step(cache, 0, q[:, :8], k[:, :8], v[:, :8])  # The prompt.
for n in range(8, 12):  # Then one token at a time, all with one compiled program.
    cache, new = step(cache, n, q[:, n : n + 1], k[:, n : n + 1], v[:, n : n + 1])
    out = jnp.concatenate([out, new], axis=1)
