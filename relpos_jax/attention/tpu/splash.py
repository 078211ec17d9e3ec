"""Google's kernel, for attention with no offset terms."""

import jax
from jax.experimental.pallas.ops.tpu import splash_attention

from relpos_jax.arrays import Queries
from relpos_jax.attention.operands import Operands


def attend(operands: Operands, interpret: bool = False) -> Queries:
    query_length, key_length = operands.query_length, operands.key_length
    offsets = operands.mask.offsets
    band = splash_attention.LocalMask((query_length, key_length), (-offsets[0], offsets[-1]), key_length - query_length)
    n = max(size for size in (128, 256, 512) if query_length % size == 0 and key_length % size == 0)
    kernel = splash_attention.make_splash_mha_single_device(
        splash_attention.MultiHeadMask([band] * operands.q.shape[2]),
        block_sizes=splash_attention.BlockSizes(n, n, block_q_dkv=n, block_kv_dkv=n, block_q_dq=n, block_kv_dq=n),
        interpret=interpret,
    )
    q, k, v = (x.swapaxes(1, 2) for x in (operands.q * operands.scale, operands.k, operands.v))
    return jax.vmap(kernel)(q, k, v).swapaxes(1, 2)
