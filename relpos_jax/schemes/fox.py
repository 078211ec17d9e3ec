"""Lin, Nikishin, He and Courville (2025), Forgetting Transformer: Softmax Attention with a Forget Gate."""

import flax.linen as nn
from jaxtyping import Array, Float

from relpos_jax.arrays import Activations, dot
from relpos_jax.attention.key_bias import KeyBias
from relpos_jax.schemes.base import Scheme, register_scheme
from relpos_jax.schemes.context import Context


@register_scheme("fox")
class ForgettingTransformer(Scheme):
    """Each token has a gate, which says how much of all before it is forgotten.

        g_l  = ln sigmoid(x_l . gate_proj[:, h] + gate_bias[h])
        s_ij = scale * q_i . k_j + sum of g_l over l = j + 1 .. i

    x is the layer's input. This is the paper's plain form, without the other changes of its "Pro" block.
    """

    needs_causal_mask = True

    @nn.compact
    def read_inputs(self, x: Activations, context: Context) -> Float[Array, "B T H"]:
        gate_proj = self.param("gate_proj", nn.initializers.normal(0.02), (x.shape[-1], context.num_heads))
        gate_bias = self.param("gate_bias", nn.initializers.zeros, (context.num_heads,))
        return nn.log_sigmoid(dot("bte,eh->bth", x, gate_proj) + gate_bias)

    def bias_keys(self, context: Context) -> KeyBias:
        return KeyBias.between(context.features)
