"""Shaw, Uszkoreit and Vaswani (2018), Self-Attention with Relative Position Representations."""

from typing import Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError
from relpos_jax.options import Natural
from relpos_jax.schemes.base import Scheme, register_scheme
from relpos_jax.schemes.context import Context


@register_scheme("shaw")
class Shaw(Scheme):
    """A learned vector for each clipped offset, added to the keys and to the values.

        n     = clip(j - i, -left, right) + left
        s_ij  = scale * q_i . (k_j + key_table[n])
        out_i = sum_j softmax_j(s_ij) * (v_j + value_table[n])

    The two tables are separate, as in the paper (OpenNMT-py has one for both uses). Each is
    [left + right + 1, D], or [H, left + right + 1, D] with `per_head`.
    """

    left: Natural = 16
    right: Natural = 16
    use_key_table: bool = True
    use_value_table: bool = True
    per_head: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.use_key_table or self.use_value_table):
            raise RelposError("use_key_table and use_value_table are both false. Use the scheme 'none' for that.")

    @nn.nowrap
    def resized(self, name: str, trained: Self, old: Array, drawn: Array) -> Array | None:
        """Each offset starts with the vector that it had."""
        if old.ndim > drawn.ndim:
            return None
        rows = np.clip(np.arange(-self.left, self.right + 1), -trained.left, trained.right) + trained.left
        return jnp.broadcast_to(old[..., rows, :], drawn.shape)

    @nn.compact
    def terms(self, context: Context) -> OffsetTerms:
        def table(name: str, width: int) -> Array:
            rows = (self.left + self.right + 1, width)
            if self.per_head:
                return self.param(name, nn.initializers.glorot_uniform(batch_axis=0), (context.num_heads, *rows))
            return self.param(name, nn.initializers.glorot_uniform(), rows)[None]

        return OffsetTerms(
            keys=table("key_table", context.head_dim) if self.use_key_table else None,
            values=table("value_table", context.value_dim or context.head_dim) if self.use_value_table else None,
            first_offset=-self.left,
        )
