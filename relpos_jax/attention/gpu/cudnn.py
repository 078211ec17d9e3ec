"""Calls NVIDIA's kernel, for attention with no offset terms."""

from typing import Literal

import jax
import jax.numpy as jnp

from relpos_jax.arrays import Queries
from relpos_jax.attention.operands import Operands


def attend(operands: Operands, implementation: Literal["cudnn", "xla"] = "cudnn") -> Queries:
    """With "xla", JAX's own dense code gets the same arguments, so that they can be tested with no GPU."""
    offsets = operands.mask.offsets
    farthest = -offsets[0]
    out = jax.nn.dot_product_attention(
        operands.q,
        operands.k,
        jnp.pad(operands.v, [(0, 0)] * 3 + [(0, operands.head_dim - operands.value_dim)]),  # JAX wants one width.
        scale=operands.scale,
        is_causal=offsets[-1] == 0,
        local_window_size=(farthest, 0) if farthest < operands.key_length - 1 else None,
        implementation=implementation,
    )
    return out[..., : operands.value_dim]
