"""NVIDIA's kernel, for attention with no offset terms."""

from typing import Literal

import jax

from relpos_jax.arrays import Queries
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.tiled.vendors import suits_vendors


def takes(operands: Operands) -> bool:
    # It takes no segment ids. And JAX aligns its causal mask with the first key, which is wrong when there is memory.
    return suits_vendors(operands) and operands.mask.by_offset_alone and operands.query_length == operands.key_length


def attend(operands: Operands, implementation: Literal["cudnn", "xla"] = "cudnn") -> Queries:
    """With "xla", JAX's own dense code gets the same arguments, so that they can be tested with no GPU."""
    offsets = operands.mask.offsets
    farthest = -offsets[0]
    return jax.nn.dot_product_attention(
        operands.q,
        operands.k,
        operands.v,
        scale=operands.scale,
        is_causal=offsets[-1] == 0,
        local_window_size=(farthest, 0) if farthest < operands.key_length - 1 else None,
        implementation=implementation,
    )
