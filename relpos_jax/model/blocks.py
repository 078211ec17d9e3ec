"""A Transformer layer, and its three kinds of block."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import chex
import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from relpos_jax.arrays import Activations, Keys, Queries
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.operands import PackedKeys
from relpos_jax.attention.rewrite import Features
from relpos_jax.model import key_shift
from relpos_jax.model.attention import Call, Positions, draw_dropout
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.dropout import Site, drop, fold
from relpos_jax.model.kv_cache import KeysAndValues, RingBuffer, attend_with_cache, attend_with_ring_buffer
from relpos_jax.model.linear import SPLIT_INPUT, SPLIT_OUTPUT, Linear, Role
from relpos_jax.model.memory import AttentionSteps, attend_with_memory
from relpos_jax.model.norm import LayerNorm
from relpos_jax.schemes.binding import feature_width

# One layer's part of a `Memory`, a `Cache` or a `RingCache`.
LayerMemory = Array | KeysAndValues | RingBuffer

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "gelu": nn.gelu,
    "exact_gelu": functools.partial(nn.gelu, approximate=False),
    "silu": nn.silu,
}


class Masks(NamedTuple):
    """Which keys each query sees and, under `key_shift`, which keys have one before them to mix with."""

    attention: Mask
    has_previous: key_shift.HasPrevious | None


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
        self, x: Activations, memory: LayerMemory, positions: Positions, masks: Masks, key: Array | None
    ) -> tuple[Activations, LayerMemory]:
        chex.assert_shape(x, (*masks.attention.first.shape, self.config.d_model))
        attended, memory = self.attention(x, self.attention_norm.before, memory, positions, masks, key)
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
        x: Activations,
        normalize: Callable[[Activations], Activations],
        memory: LayerMemory,
        positions: Positions,
        masks: Masks,
        key: Array | None,
    ) -> tuple[Activations, LayerMemory]:
        """It is handed `normalize`, because a `Memory` holds earlier inputs as they were before the norm."""
        if isinstance(memory, RingBuffer):
            return self._with_ring_buffer(x, normalize, memory, positions, masks, key)
        config, mask = self.config, masks.attention

        def attend(h: Activations, seen: KeysAndValues) -> Activations:
            q = self._to_heads("query", config.num_heads, h)
            k = self._shifted(seen.keys, masks, mask.key_length, oldest=config.sink_slots)
            v = seen.values[:, -mask.key_length :]
            return self._output(self._call(q, k, v, seen.features, positions, mask, key), key)

        steps = AttentionSteps(normalize, functools.partial(self._keys_and_values, positions), attend)
        if isinstance(memory, KeysAndValues):
            return attend_with_cache(steps, memory, x, config, mask)
        return attend_with_memory(steps, memory, x, config, mask)

    @nn.nowrap
    def _with_ring_buffer(
        self,
        x: Activations,
        normalize: Callable[[Activations], Activations],
        buffer: RingBuffer,
        positions: Positions,
        masks: Masks,
        key: Array | None,
    ) -> tuple[Activations, RingBuffer]:
        """The same result, but each key is shifted and rotated only once, as it is written."""
        config, scheme, mask = self.config, positions.scheme, masks.attention
        rotates_once = scheme.rotates_each_token and not config.sinks  # A sink's distance differs for each query.

        def rotated(heads: Keys) -> Keys:
            return scheme.rotate_from(heads, buffer.written) if rotates_once else heads

        def as_stored(k: Keys) -> Keys:
            return rotated(self._shifted(k, masks, x.shape[1], oldest=0))

        def attend(h: Activations, seen: RingBuffer) -> Activations:
            q = rotated(self._to_heads("query", config.num_heads, h))
            call = self._call(q, seen.keys, seen.values, seen.features, positions, mask, key)
            call = dataclasses.replace(call, oldest=seen.slot(-mask.key_length), is_rotated=rotates_once)
            return self._output(call, key)

        steps = AttentionSteps(normalize, functools.partial(self._keys_and_values, positions), attend)
        return attend_with_ring_buffer(steps, buffer, x, config, mask, as_stored)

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
    def _keys_and_values(self, positions: Positions, h: Activations) -> KeysAndValues:
        config = self.config
        k, v = self._to_heads("key", config.kv_heads, h), self._to_heads("value", config.kv_heads, h)
        return KeysAndValues(k, v, _widened(positions.scheme.read_inputs(h), h, config.feature_width))

    @nn.nowrap
    def _shifted(self, k: Keys, masks: Masks, count: int, oldest: int) -> Keys:
        """Under `key_shift`, the last `count` keys, each mixed with the one before it."""
        if masks.has_previous is None:
            return k
        logits = self.param("key_shift", key_shift.initial_logits, self.config.kv_heads)
        return key_shift.shift(k, logits, masks.has_previous[:, -count:], oldest)

    @nn.nowrap
    def _call(
        self,
        q: Queries,
        k: PackedKeys,
        v: PackedKeys,
        features: Features | None,
        positions: Positions,
        mask: Mask,
        key: Array | None,
    ) -> Call:
        own_width = feature_width(positions.scheme.scheme, positions.scheme.context)
        features = features[:, -mask.key_length :, :own_width] if features is not None and own_width else None
        dropout = draw_dropout(fold(key, Site.ATTENTION_WEIGHTS), self.config.attention_dropout, q)
        return Call(q, k, v, features, positions, mask, dropout, self.config.sinks)

    @nn.nowrap
    def _output(self, call: Call, key: Array | None) -> Activations:
        """Attends, and projects the heads back to the model's width."""
        config = self.config
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", "scores", call.scores())
        joined = call.attend(config.backend).reshape(*call.q.shape[:2], -1)
        out = _linear(config, config.d_model, SPLIT_INPUT, config.out_bias, "out")(joined)
        return drop(out, config.dropout, fold(key, Site.ATTENTION_OUTPUT))


def _linear(config: ModelConfig, features: int, role: Role, use_bias: bool, name: str) -> Linear:
    """As in GPT-2, `init_std` shrinks by the root of their number for the matrices that add to the residual stream."""
    std = config.init_std and config.init_std / (math.sqrt(2 * config.num_layers) if role == SPLIT_INPUT else 1)
    return Linear(features, role, use_bias, config.backend, std, name=name)


def _widened(features: Features | None, h: Activations, width: int) -> Features | None:
    """A cache stacks the layers, so in a hybrid each has as many features as the one with the most."""
    if not width:
        return None
    room = jnp.zeros((*h.shape[:2], width), jnp.float32)
    return room if features is None else jnp.concatenate([features, room[..., features.shape[-1] :]], axis=-1)


class FeedForward(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, h: Activations, key: Array | None) -> Activations:
        config = self.config
        widen = functools.partial(_linear, config, config.ff_width, SPLIT_OUTPUT, config.ff_bias)
        activation = _ACTIVATIONS[config.activation]
        hidden = widen(name="up")(h)
        hidden = activation(widen(name="gate")(h)) * hidden if config.gated else activation(hidden)
        hidden = drop(hidden, config.dropout, fold(key, Site.HIDDEN))
        out = _linear(config, config.d_model, SPLIT_INPUT, config.ff_bias, "down")(hidden)
        return drop(out, config.dropout, fold(key, Site.FEED_FORWARD_OUTPUT))
