"""A Transformer layer, and its three kinds of block."""

import functools
import math
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.arrays import Activations, Keys
from relpos_jax.attention.dropout import make_dropout
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.operands import Operands
from relpos_jax.model import key_shift
from relpos_jax.model.activations import activate
from relpos_jax.model.attending import attend_under, scores_under
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.context_axis import across_tokens, by_token, in_a_row
from relpos_jax.model.dropout import Site, drop, fold
from relpos_jax.model.key_shift import HasPrevious
from relpos_jax.model.kv_cache import RingBuffer
from relpos_jax.model.linear import SPLIT_INPUT, SPLIT_OUTPUT, Linear, Role
from relpos_jax.model.memory import keep_last
from relpos_jax.model.norm import LayerNorm
from relpos_jax.model.sinks import Sinks
from relpos_jax.schemes.binding import BoundScheme

# One layer's part of a `State`: its inputs of earlier segments, or its KV cache.
LayerMemory = Float[Array, "B M E"] | RingBuffer


class Layer(nn.Module):
    """Self-attention over the memory and the segment, then a feed-forward network."""

    config: ModelConfig

    def setup(self) -> None:
        self.attention_norm = Norm(self.config)
        self.attention = SelfAttention(self.config)
        self.feed_forward_norm = Norm(self.config)
        self.feed_forward = FeedForward(self.config)
        self.attention_output_norm, self.feed_forward_output_norm = Norm(self.config), Norm(self.config)
        # Checkpoints name a weight layer_0/query, and its initial value depends on that path.
        nn.share_scope(self, self.attention)
        nn.share_scope(self, self.feed_forward)

    def __call__(
        self,
        x: Activations,
        memory: LayerMemory,
        scheme: BoundScheme,
        mask: Mask,
        has_previous: HasPrevious | None,
        key: Array | None,
    ) -> tuple[Activations, LayerMemory]:
        chex.assert_shape(x, (*mask.first.shape, self.config.d_model))
        x = by_token(x)
        h = self.attention_norm.before(x)
        if isinstance(memory, RingBuffer):
            attended, cache = self.attention(h, h, memory, scheme, mask, has_previous, key)
            memory = cache.after_segment(self.config, mask)
        else:  # This is Transformer-XL's recurrence.
            earlier = jax.lax.stop_gradient(memory)
            joined = in_a_row(self.attention_norm.before(earlier), h)
            attended, _ = self.attention(h, joined, None, scheme, mask, has_previous, key)
            memory = across_tokens(lambda *both: keep_last(jnp.concatenate(both, 1), self.config, mask), earlier, x)

        if self.config.parallel_residual:
            return x + attended + self.feed_forward(self.feed_forward_norm.before(x), key), memory
        x = self.attention_norm.after(x + self.attention_output_norm.on_output(attended))

        h = self.feed_forward(self.feed_forward_norm.before(x), key)
        x = self.feed_forward_norm.after(x + self.feed_forward_output_norm.on_output(h))
        return x, memory


class Norm(nn.Module):
    """A norm that acts only in the places that `config.norm` gives it."""

    config: ModelConfig

    def setup(self) -> None:
        config, centered = self.config, self.config.norm_type != "rms"
        self.normalize = LayerNorm(config.norm_epsilon, config.dtype, centered, use_bias=centered and config.norm_bias)
        nn.share_scope(self, self.normalize)

    def __call__(self, x: Activations) -> Activations:
        return self.normalize(x)

    def before(self, x: Activations) -> Activations:
        return self(x) if self.config.norm in ("pre", "sandwich") else x

    def on_output(self, x: Activations) -> Activations:
        return self(x) if self.config.norm in ("output", "sandwich") else x

    def at_the_end(self, x: Activations) -> Activations:
        return x if self.config.norm == "post" else self(x)

    def after(self, x: Activations) -> Activations:
        return self(x) if self.config.norm == "post" else x


class SelfAttention(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(
        self,
        h: Activations,
        source: Float[Array, "B S E"],
        cache: RingBuffer | None,
        scheme: BoundScheme,
        mask: Mask,
        has_previous: HasPrevious | None,
        key: Array | None,
    ) -> tuple[Activations, Any]:
        """The queries come from `h`, and the keys and values from `source`, after any that are in the `cache`."""
        config, key_length = self.config, mask.key_length
        q = self._to_heads("query", config.num_heads, h)
        k, v = self._to_heads("key", config.kv_heads, source), self._to_heads("value", config.kv_heads, source)
        features, oldest = scheme.for_the_last(source.shape[1]).read_inputs(source), None
        sinks = Sinks(config.sinks)

        if cache is not None:
            if has_previous is not None and cache.last_key is not None:  # A stream shifts each key only once.
                k, cache = cache.after_last_key(k)
                k, has_previous = self._shifted(k, has_previous[:, -h.shape[1] :], oldest=0), None
            plain_q, plain_k = q, k
            if cache.holds_rotated_keys:
                q, k, scheme = scheme.rotate_from(cache.written, q, k)
            cache = cache.append(k, v, plain_k, features, mask)
            if cache.unrotated is not None:
                sinks = Sinks(config.sinks, (plain_q, cache.unrotated))
            k, v, features, oldest = cache.keys, cache.values, cache.features, cache.slot(-key_length)
            if has_previous is not None:
                (k, v), oldest = cache.last(config.memory_slots + h.shape[1]), None

        if has_previous is not None:
            k = self._shifted(k, has_previous, oldest=config.sink_slots)
            v = across_tokens(lambda v: v[:, -key_length:], v)

        scheme = scheme.with_features(features).for_the_last(key_length)
        dropout = make_dropout(fold(key, Site.ATTENTION_WEIGHTS), config.attention_dropout, q)
        operands = Operands(q, k, v, scheme.terms, mask, dropout, scheme.context.scale, oldest=oldest)
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", "scores", scores_under(scheme, operands, sinks))
        attended = attend_under(scheme, operands, config.backend, sinks).reshape(*h.shape[:2], -1)

        out = _linear(config, config.d_model, SPLIT_INPUT, config.out_bias, "out")(attended)
        return drop(out, config.dropout, fold(key, Site.ATTENTION_OUTPUT)), cache

    @nn.nowrap
    def _to_heads(self, name: str, heads: int, h: Activations) -> Keys:
        config = self.config
        projected = _linear(config, heads * config.head_size, SPLIT_OUTPUT, config.qkv_bias, name)(h)
        if config.clip_qkv:
            projected = projected.clip(-config.clip_qkv, config.clip_qkv)
        if config.qk_norm and name != "value":
            groups = projected.reshape(*h.shape[:2], 1 if config.qk_norm == "across_heads" else heads, -1)
            projected = nn.RMSNorm(config.norm_epsilon, config.dtype, name=f"{name}_norm")(groups)
        return projected.reshape(*h.shape[:2], heads, config.head_size)

    @nn.nowrap
    def _shifted(self, k: Keys, has_previous: HasPrevious, oldest: int) -> Keys:
        logits = self.param("key_shift", key_shift.initial_logits, self.config.kv_heads)
        return across_tokens(lambda k: key_shift.shift(k, logits, has_previous, oldest), k)


def _linear(config: ModelConfig, features: int, role: Role, use_bias: bool, name: str) -> Linear:
    """As in GPT-2, `init_std` shrinks by the root of their number for the matrices that add to the residual stream."""
    std = config.init_std and config.init_std / (math.sqrt(2 * config.num_layers) if role == SPLIT_INPUT else 1)
    return Linear(features, role, use_bias, config.backend, std, name=name)


class FeedForward(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, h: Activations, key: Array | None) -> Activations:
        config = self.config
        widen = functools.partial(_linear, config, config.ff_width, SPLIT_OUTPUT, config.ff_bias)
        activation = functools.partial(activate, config.activation)
        hidden = widen(name="up")(h)
        hidden = activation(widen(name="gate")(h)) * hidden if config.gated else activation(hidden)
        hidden = drop(hidden, config.dropout, fold(key, Site.HIDDEN))
        out = _linear(config, config.d_model, SPLIT_INPUT, config.ff_bias, "down")(hidden)
        return drop(out, config.dropout, fold(key, Site.FEED_FORWARD_OUTPUT))
