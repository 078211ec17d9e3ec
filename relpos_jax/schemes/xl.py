"""Dai, Yang et al. (2019), Transformer-XL: Attentive Language Models Beyond a Fixed-Length Context."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.arrays import Keys, Queries, dot
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.options import Even
from relpos_jax.schemes.base import Scheme, register_scheme
from relpos_jax.schemes.context import Context
from relpos_jax.schemes.sinusoids import frequencies, sin_cos


@register_scheme("xl")
class TransformerXL(Scheme):
    """Projected sinusoids of the distance, with a global content bias u and position bias v.

        r    = concat(sin(d f), cos(d f)) @ r_proj,    d = clip(i - j, -clamp_len, clamp_len)
        s_ij = scale * (q_i . k_j  +  q_i . r  +  u . k_j  +  v . r)
             = scale * (q_i + u) . (k_j + r)  +  scale * (v - u) . r

    The second line is the one computed. The layers share u (`content_bias`) and v (`position_bias`),
    as in the paper, and each has its own W_R (`r_proj`). d is negative for later keys, as in XLNet.

    Attributes:
        sinusoid_dim: The width of the sinusoids. The default is the model's width.
    """

    sinusoid_dim: Even | None = None
    shared: tuple[str, ...] = ("content_bias", "position_bias")

    @nn.compact
    def terms(self, context: Context) -> OffsetTerms:
        f = frequencies(self.sinusoid_dim or context.d_model)
        shape = (2 * len(f), context.num_heads, context.head_dim)
        r_proj = self.param("r_proj", nn.initializers.lecun_normal(in_axis=0, out_axis=(1, 2)), shape)
        u, v = self._bias("content_bias", context), self._bias("position_bias", context)
        offsets = context.offsets
        if self.clamp_len is not None:
            offsets = offsets[abs(offsets) <= self.clamp_len]
        first, last = int(offsets[0]), int(offsets[-1])
        r = dot("nr,rhd->hnd", jnp.concatenate(sin_cos(range(-first, -last - 1, -1), f), axis=-1), r_proj)
        return OffsetTerms(keys=r, bias=context.scale * dot("hnd,hd->hn", r, v - u), first_offset=first)

    @nn.compact
    def transform(self, q: Queries, k: Keys, context: Context) -> tuple[Queries, Keys]:
        return q + self._bias("content_bias", context), k

    def _bias(self, name: str, context: Context) -> Float[Array, "H D"]:
        return self.param(name, nn.initializers.zeros, (context.num_heads, context.head_dim))
