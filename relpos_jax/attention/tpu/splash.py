"""Calls Google's kernel, for attention with no offset terms."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention

from relpos_jax.arrays import Queries
from relpos_jax.attention.masks import Mask, query_positions
from relpos_jax.attention.operands import Operands


def attend(operands: Operands, interpret: bool = False) -> Queries:
    query_length, key_length, mask = operands.query_length, operands.key_length, operands.mask
    reach = (-mask.offsets[0], mask.offsets[-1])
    band = splash_attention.LocalMask((query_length, key_length), reach, key_length - query_length)
    n = max(size for size in (128, 256, 512) if query_length % size == 0 and key_length % size == 0)
    kernel = splash_attention.make_splash_mha_single_device(
        splash_attention.MultiHeadMask([band] * operands.q.shape[2]),
        block_sizes=splash_attention.BlockSizes(n, n, block_q_dkv=n, block_kv_dkv=n, block_q_dq=n, block_kv_dq=n),
        interpret=interpret,
    )
    q, k, v = (x.swapaxes(1, 2) for x in (operands.q * operands.scale, operands.k, operands.v))
    if mask.by_offset_alone:
        return jax.vmap(kernel)(q, k, v).swapaxes(1, 2)

    # Splash gives a query that sees no key a mix of hidden values.
    out = jax.vmap(kernel)(q, k, v, _segment_ids(mask)).swapaxes(1, 2)
    sees_a_key = mask.first_real_key() <= mask.last
    return jnp.where(sees_a_key[:, :, None, None], out, 0)


def _segment_ids(mask: Mask) -> splash_attention.SegmentIds:
    """Within the band, a query sees the keys that have its id. No query has the id -1."""
    query_length = mask.first.shape[1]
    opens_a_document = mask.first == query_positions(query_length, mask.key_length)
    of_queries = jnp.cumsum(opens_a_document, axis=1, dtype=jnp.int32)

    # An earlier key that the first query does not see, no later one does.
    is_seen = jnp.arange(mask.key_length - query_length) >= mask.first[:, :1]
    of_keys = jnp.concatenate([jnp.where(is_seen, of_queries[:, :1], -1), of_queries], axis=1)
    return splash_attention.SegmentIds(of_queries, jnp.where(mask.key_mask, of_keys, -1))
