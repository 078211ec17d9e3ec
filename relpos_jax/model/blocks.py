"""A Transformer layer, and its three kinds of block."""

import enum
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from relpos_jax.arrays import Activations, Keys
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.rewrite import Features
from relpos_jax.model import key_shift
from relpos_jax.model.attention import Call, Positions, draw_dropout
from relpos_jax.model.config import ModelConfig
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
        config, scheme, mask = self.config, positions.scheme, masks.attention

        def to_heads(name: str, heads: int, h: Activations) -> Keys:
            projected = _linear(config, heads * config.head_size, SPLIT_OUTPUT, config.qkv_bias, name)(h)
            if config.clip_qkv:
                projected = projected.clip(-config.clip_qkv, config.clip_qkv)
            if config.qk_norm and name != "value":
                groups = projected.reshape(*h.shape[:2], 1 if config.qk_norm == "across_heads" else heads, -1)
                projected = nn.RMSNorm(config.norm_epsilon, config.dtype, name=f"{name}_norm")(groups)
            return projected.reshape(*h.shape[:2], heads, config.head_size)

        # A ring buffer's keys are rotated once, as they are written. Sinks stand at another distance for each query.
        rotates_once = isinstance(memory, RingBuffer) and scheme.rotates_each_token and not config.sinks
        position = memory.written if isinstance(memory, RingBuffer) else 0

        def rotated(heads: Keys) -> Keys:
            return scheme.rotate_from(heads, position) if rotates_once else heads

        def shifted(k: Keys, count: int, oldest: int) -> Keys:
            if masks.has_previous is None:
                return k
            logits = self.param("key_shift", key_shift.initial_logits, config.kv_heads)
            return key_shift.shift(k, logits, masks.has_previous[:, -count:], oldest)

        def keys_and_values(h: Activations) -> KeysAndValues:
            k, v = to_heads("key", config.kv_heads, h), to_heads("value", config.kv_heads, h)
            return KeysAndValues(k, v, _widened(scheme.read_inputs(h), h, config.feature_width))

        def attend(h: Activations, seen: KeysAndValues | RingBuffer) -> Activations:
            q = rotated(to_heads("query", config.num_heads, h))
            count, own_width = mask.key_length, feature_width(scheme.scheme, scheme.context)
            if isinstance(seen, RingBuffer):
                k, v, oldest = seen.keys, seen.values, seen.slot(-count)
            else:
                k, v, oldest = shifted(seen.keys, count, config.sink_slots), seen.values[:, -count:], None
            features = seen.features[:, -count:, :own_width] if seen.features is not None and own_width else None
            dropout = draw_dropout(fold(key, _Site.ATTENTION_WEIGHTS), config.attention_dropout, q)
            call = Call(q, k, v, features, positions, mask, dropout, config.sinks, oldest, rotates_once)
            if self.is_mutable_collection("intermediates"):
                self.sow("intermediates", "scores", call.scores())
            joined = call.attend(config.backend).reshape(*h.shape[:2], -1)
            out = _linear(config, config.d_model, SPLIT_INPUT, config.out_bias, "out")(joined)
            return drop(out, config.dropout, fold(key, _Site.ATTENTION_OUTPUT))

        steps = AttentionSteps(normalize, keys_and_values, attend)
        if isinstance(memory, RingBuffer):
            return attend_with_ring_buffer(steps, memory, x, config, mask, lambda k: rotated(shifted(k, x.shape[1], 0)))
        if isinstance(memory, KeysAndValues):
            return attend_with_cache(steps, memory, x, config, mask)
        return attend_with_memory(steps, memory, x, config, mask)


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
        hidden = drop(hidden, config.dropout, fold(key, _Site.HIDDEN))
        out = _linear(config, config.d_model, SPLIT_INPUT, config.ff_bias, "down")(hidden)
        return drop(out, config.dropout, fold(key, _Site.FEED_FORWARD_OUTPUT))


class _Site(enum.IntEnum):
    """Where a layer applies dropout. Keys are passed by hand, so that remat and a scan draw the same masks."""

    ATTENTION_WEIGHTS = 0
    ATTENTION_OUTPUT = 1
    HIDDEN = 2
    FEED_FORWARD_OUTPUT = 3


def fold(key: Array | None, number: int) -> Array | None:
    """A key of its own for each number. None stands for no dropout."""
    return None if key is None else jax.random.fold_in(key, int(number))


def drop(x: Array, rate: float, key: Array | None) -> Array:
    if key is None or rate == 0:
        return x
    kept = jax.random.bernoulli(key, 1 - rate, x.shape)
    return jnp.where(kept, x / (1 - rate), 0)
