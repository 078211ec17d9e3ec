"""One Transformer layer."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from relpos_jax.arrays import Activations
from relpos_jax.attention import backends
from relpos_jax.attention.dropout import make_dropout
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.model.attention import dense_scores
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.linear import Linear
from relpos_jax.model.memory import newest
from relpos_jax.schemes.binding import BoundScheme

# One layer's slice of the state: (inputs,) of a Memory, or (keys, values) of a Cache.
Past = tuple[Array, ...]


def layer_norm(config: ModelConfig, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon=1e-5, dtype=config.dtype, use_fast_variance=False, name=name)


def drop(x: Array, rate: float, key: Array | None, site: int) -> Array:
    """Dropout. Keys are passed by hand, so that remat and a scan over layers draw the same masks."""
    if key is None or rate == 0:
        return x
    return jnp.where(jax.random.bernoulli(jax.random.fold_in(key, site), 1 - rate, x.shape), x / (1 - rate), 0)


class Layer(nn.Module):
    """Self-attention over the past and the segment, then a feed-forward network."""

    config: ModelConfig

    @nn.compact
    def __call__(
        self, x: Activations, mask: Mask, past: Past, scheme: BoundScheme, terms: OffsetTerms, key: Array | None
    ) -> tuple[Activations, Past]:
        config = self.config
        first, second = layer_norm(config, "attention_norm"), layer_norm(config, "feed_forward_norm")

        def before(norm: nn.LayerNorm, x: Array) -> Array:
            return norm(x) if config.norm == "pre" else x

        def after(norm: nn.LayerNorm, x: Array) -> Array:
            return x if config.norm == "pre" else norm(x)

        def project(name: str, x: Array) -> Array:
            heads = Linear(config.num_heads * config.head_size, use_bias=False, name=name)(x)
            return heads.reshape(*x.shape[:2], config.num_heads, config.head_size)

        # Gradients stop at what was remembered, not at the weights that read it.
        past = jax.lax.stop_gradient(past)
        h = before(first, x)
        q = project("query", h)
        if len(past) == 1:
            remembered: Past = (jnp.concatenate([past[0], x], axis=1),)
            h = jnp.concatenate([before(first, past[0]), h], axis=1)
            k, v = project("key", h), project("value", h)
        else:
            k = jnp.concatenate([past[0], project("key", h)], axis=1)
            v = jnp.concatenate([past[1], project("value", h)], axis=1)
            remembered = (k, v)
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", "scores", dense_scores(scheme, terms, q, k, mask=mask))

        dropout = None
        if key is not None and config.attention_dropout:
            dropout = make_dropout(jax.random.fold_in(key, 0), config.attention_dropout, q.shape[:3])
        q, k = scheme.transform(q, k)
        h = backends.attend(q, k, v, terms, mask, dropout, scale=scheme.context.scale, backend=config.backend)
        h = Linear(config.d_model, use_bias=False, name="out")(h.reshape(*x.shape[:2], -1))
        x = after(first, x + drop(h, config.dropout, key, 1))

        h = Linear(config.d_ff or 4 * config.d_model, name="up")(before(second, x))
        h = drop(getattr(nn, config.activation)(h), config.dropout, key, 2)
        x = after(second, x + drop(Linear(config.d_model, name="down")(h), config.dropout, key, 3))
        return x, tuple(newest(each, config.memory_length) for each in remembered)
