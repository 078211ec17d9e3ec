"""One scheme for each hook, none of which the package ships. docs/writing_a_scheme.md explains them."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import relpos_jax as rp


@rp.register_scheme("gaussian")
class Gaussian(rp.Scheme):
    """s_ij = scale * q_i . k_j - ((i - j) / width[h])^2"""

    first_width: float = 16.0

    @nn.compact
    def terms(self, context):
        width = self.first_width * jnp.exp(self.param("log_width", nn.initializers.normal(1.0), (context.num_heads, 1)))
        return rp.OffsetTerms(bias=-((context.offsets / width) ** 2), first_offset=context.first_offset)


@rp.register_scheme("scalable_softmax")
class ScalableSoftmax(rp.Scheme):
    """Nakanishi (2025): s_ij = gain[h] * ln(keys seen) * scale * q_i . k_j"""

    @nn.compact
    def transform(self, q, k, context):
        gain = self.param("gain", nn.initializers.constant(0.4), (context.num_heads, 1))
        return q * gain * jnp.log(jnp.maximum(context.keys_seen, 1))[:, :, None, None], k


@rp.register_scheme("local")
class Local(rp.Scheme):
    """s_ij = scale * q_i . k_j, times a learned gain where i - j >= 64"""

    @nn.compact
    def transform_far(self, q, k, context):
        return rp.FarPairs(q * self.param("gain", nn.initializers.ones, ()), k, distance=64)


@rp.register_scheme("salience")
class Salience(rp.Scheme):
    """s_ij = scale * q_i . k_j + x_j . w[:, h]"""

    @nn.compact
    def read_inputs(self, x, context):
        return x @ self.param("w", nn.initializers.zeros, (x.shape[-1], context.num_heads))

    def bias_keys(self, context):
        return rp.KeyBias.of(context.features)


@rp.register_scheme("line_starts")
class LineStarts(rp.Scheme):
    """s_ij = scale * q_i . k_j + gain[h] * ln(1 + position of j), where token j is a newline"""

    @nn.compact
    def bias_keys(self, context):
        gain = self.param("gain", nn.initializers.zeros, (context.num_heads,))
        by_key = (context.tokens == ord("\n")) * jnp.log1p(context.positions)
        return rp.KeyBias.of(by_key[..., None] * gain)


@rp.register_scheme("adaptive")
class Adaptive(rp.Scheme):
    """After DAPE (Zheng et al. 2024): a network reads all the heads' scores and the distance, and corrects them."""

    @nn.compact
    def rewrite_scores(self, strip, context):
        hidden = nn.Dense(16)(jnp.moveaxis(strip.scores, 1, -1))
        hidden += nn.Dense(16, use_bias=False)(jnp.log1p(abs(strip.offsets))[..., None])
        return strip.scores + jnp.moveaxis(nn.Dense(context.num_heads)(nn.relu(hidden)), -1, 1)


@rp.register_scheme("shifted")
class Shifted(rp.Scheme):
    """After SHAPE (Kiyono et al. 2021): learned positions that start at a random row."""

    @nn.compact
    def embed(self, x, context):
        table = self.param("table", nn.initializers.normal(0.7), (2048, context.d_model))
        start = jax.random.randint(context.random_key, (), 0, len(table) - x.shape[1] + 1)
        return x + jax.lax.dynamic_slice_in_dim(table, start, x.shape[1])


@rp.register_scheme("rope_and_alibi")
class RoPEAndALiBi(rp.Scheme):
    def transform(self, q, k, context):
        return rp.RoPE().transform(q, k, context)

    def terms(self, context):
        return rp.ALiBi(learned=True).terms(context)
