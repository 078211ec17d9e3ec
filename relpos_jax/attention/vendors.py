"""The vendors' kernels, for attention with no offset terms."""

from typing import Literal

import jax
import jax.numpy as jnp

from relpos_jax.arrays import Keys, Queries
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.terms import OffsetTerms


def splash_fits(q: Queries, k: Keys, terms: OffsetTerms, mask: Mask, dropout: Dropout | None) -> bool:
    whole_blocks = q.shape[1] % 128 == 0 and k.shape[1] % 128 == 0 and q.shape[3] in (64, 128)
    return whole_blocks and q.dtype == jnp.bfloat16 and mask.by_offset_alone and not terms.offsets and dropout is None


def cudnn_fits(q: Queries, k: Keys, terms: OffsetTerms, mask: Mask, dropout: Dropout | None) -> bool:
    # JAX aligns cuDNN's causal mask with the first key, which is wrong when there is memory.
    return splash_fits(q, k, terms, mask, dropout) and q.shape[1] == k.shape[1]


def splash(q: Queries, k: Keys, v: Keys, mask: Mask, scale: float, interpret: bool = False) -> Queries:
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    (_, queries, heads, _), keys = q.shape, k.shape[1]
    band = library.LocalMask((queries, keys), (-mask.offsets[0], mask.offsets[-1]), keys - queries)
    n = max(size for size in (128, 256, 512) if queries % size == 0 and keys % size == 0)
    sizes = library.BlockSizes(n, n, block_q_dkv=n, block_kv_dkv=n, block_q_dq=n, block_kv_dq=n)
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([band] * heads), block_sizes=sizes, interpret=interpret
    )
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q * scale, k, v))).swapaxes(1, 2)


def cudnn(
    q: Queries, k: Keys, v: Keys, mask: Mask, scale: float, implementation: Literal["cudnn", "xla"] = "cudnn"
) -> Queries:
    """With "xla", JAX's own dense code gets the same arguments, so that they can be tested with no GPU."""
    causal, past = mask.offsets[-1] == 0, -mask.offsets[0]
    window = (past, 0) if past < k.shape[1] - 1 else None
    return jax.nn.dot_product_attention(
        q, k, v, scale=scale, is_causal=causal, local_window_size=window, implementation=implementation
    )
