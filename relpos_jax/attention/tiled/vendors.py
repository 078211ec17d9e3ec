"""When a vendor's kernel can stand in for ours."""

import jax.numpy as jnp

from relpos_jax.attention.operands import Operands


def suits_vendors(operands: Operands) -> bool:
    """What splash attention and cuDNN both need."""
    whole_blocks = operands.query_length % 128 == 0 and operands.key_length % 128 == 0
    extras = (
        operands.dropout,
        operands.elsewhere,
        operands.key_bias,
        operands.rewrite,
        operands.far,
        operands.positions,
    )
    is_plain = not operands.terms.offsets and all(each is None for each in extras)
    return is_plain and whole_blocks and operands.head_dim in (64, 128) and operands.q.dtype == jnp.bfloat16
