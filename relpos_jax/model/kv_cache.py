"""The KV cache. At fixed weights it gives the logits that a `Memory` does, and projects no token twice.

A `Cache` keeps its keys in order, so each segment copies it. A `RingCache` is updated in place, and so is what our own
evaluation and generation use.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from relpos_jax.arrays import Activations, Keys
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.operands import RingOfKeys, Slot
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.memory import AttentionSteps, Memory, keep_last, sink_positions

MOST_TOKENS_IN_A_STREAM = 2**31  # A ring buffer counts them in int32.


class KeysAndValues(NamedTuple):
    """Of one layer. `features` are what its scheme read from the layer's input, if it reads any."""

    keys: Float[Array, "B S H D"]
    values: Float[Array, "B S H D"]
    features: Float[Array, "B S F"] | None = None


class Cache(NamedTuple):
    """Each layer's last keys and values, as they were projected, and otherwise as `Memory`. H is `num_kv_heads`."""

    keys: Float[Array, "L B M H D"]
    values: Float[Array, "L B M H D"]
    valid: Bool[Array, "B M"]
    document_id: Int[Array, "B"]

    @property
    def layers(self) -> KeysAndValues:
        return KeysAndValues(self.keys, self.values)

    def with_layers(self, layers: KeysAndValues) -> Self:
        return self._replace(keys=layers.keys, values=layers.values)


class CacheWithFeatures(NamedTuple):
    """The `Cache` of a model with a scheme that reads the layer's input. `features` are float32."""

    keys: Float[Array, "L B M H D"]
    values: Float[Array, "L B M H D"]
    features: Float[Array, "L B M F"]
    valid: Bool[Array, "B M"]
    document_id: Int[Array, "B"]

    @property
    def layers(self) -> KeysAndValues:
        return KeysAndValues(self.keys, self.values, self.features)

    def with_layers(self, layers: KeysAndValues) -> Self:
        return self._replace(**layers._asdict())


def empty_cache(config: ModelConfig, batch: int, length: int) -> Cache | CacheWithFeatures:
    slots = (config.num_layers, batch, length)
    keys, values = (jnp.zeros((*slots, config.kv_heads, config.head_size), config.dtype) for _ in range(2))
    valid, document_id = jnp.zeros((batch, length), bool), jnp.zeros(batch, jnp.int32)
    if not config.feature_width:
        return Cache(keys, values, valid, document_id)
    return CacheWithFeatures(keys, values, jnp.zeros((*slots, config.feature_width), jnp.float32), valid, document_id)


def attend_with_cache(
    layer: AttentionSteps, cache: KeysAndValues, x: Activations, config: ModelConfig, mask: Mask
) -> tuple[Activations, KeysAndValues]:
    h = layer.normalize(x)
    joined = jax.tree.map(_join, jax.lax.stop_gradient(cache), layer.keys_and_values(h))
    return layer.attend(h, joined), jax.tree.map(lambda each: keep_last(each, config, mask), joined)


class RingBuffer(NamedTuple):
    """One layer's cache. Token n goes in slot n mod the number of slots, which is the memory plus a segment.

    Attributes:
        keys: Already shifted, and rotated to their positions if the scheme can do that once for each.
        last_key: Under `key_shift`, the newest key as it was projected.
        features: In order, as in a `Cache`. They are few.
        written: How many tokens have gone in.
    """

    keys: RingOfKeys
    values: RingOfKeys
    features: Float[Array, "B M F"] | None
    written: Int[Array, ""]
    last_key: Float[Array, "B 1 H D"] | None

    def slot(self, after_the_last: Int[Array, "*n"] | int) -> Slot:
        """0 is that of the next token, and -1 that of the last."""
        return (self.written + after_the_last) % self.keys.shape[2]

    def write(self, slots: Int[Array, "n"], keys: Float[Array, "B n H D"], values: Float[Array, "B n H D"]) -> Self:
        def into(buffer: RingOfKeys, x: Array) -> RingOfKeys:
            return buffer.at[:, :, slots].set(x.swapaxes(1, 2), mode="promise_in_bounds", unique_indices=True)

        return self._replace(keys=into(self.keys, keys), values=into(self.values, values))


class RingCache(NamedTuple):
    """Each layer has arrays of its own, because a slice of a stack would be a copy."""

    layers: list[RingBuffer]
    valid: Bool[Array, "B M"]
    document_id: Int[Array, "B"]

    @classmethod
    def empty(cls, config: ModelConfig, batch: int, longest_segment: int) -> Self:
        length, shape = config.memory_slots, (batch, config.kv_heads, config.memory_length + longest_segment)

        def buffer() -> RingBuffer:
            keys, values = (jnp.zeros((*shape, config.head_size), config.dtype) for _ in range(2))
            features = jnp.zeros((batch, length, config.feature_width), jnp.float32) if config.feature_width else None
            last_key = jnp.zeros((batch, 1, config.kv_heads, config.head_size), config.dtype)
            return RingBuffer(keys, values, features, jnp.int32(0), last_key if config.key_shift else None)

        layers = [buffer() for _ in range(config.num_layers)]
        return cls(layers, valid=jnp.zeros((batch, length), bool), document_id=jnp.zeros(batch, jnp.int32))

    def with_layers(self, layers: list[RingBuffer]) -> Self:
        return self._replace(layers=layers)


# Whatever a model carries from one segment to the next.
State = Memory | Cache | CacheWithFeatures | RingCache


def attend_with_ring_buffer(
    layer: AttentionSteps,
    buffer: RingBuffer,
    x: Activations,
    config: ModelConfig,
    mask: Mask,
    as_stored: Callable[[Keys], Keys],
) -> tuple[Activations, RingBuffer]:
    """`as_stored` shifts and rotates the new keys. It gets them after `last_key`, if there is one."""
    assert mask.key_length <= buffer.keys.shape[2]
    buffer, h, length = jax.lax.stop_gradient(buffer), layer.normalize(x), x.shape[1]
    new = layer.keys_and_values(h)
    features = jax.tree.map(_join, buffer.features, new.features)
    keys = new.keys
    if buffer.last_key is not None:
        keys, buffer = _join(buffer.last_key, keys), buffer._replace(last_key=keys[:, -1:])
    buffer = buffer.write(buffer.slot(jnp.arange(length)), as_stored(keys), new.values)
    buffer = buffer._replace(features=features, written=buffer.written + length)
    out = layer.attend(h, buffer)

    if sinks := config.sink_slots:  # They move up, to the oldest slots that are kept.
        rows, old = jnp.arange(len(x))[:, None], buffer.slot(sink_positions(config, mask) - mask.key_length)
        oldest_kept = buffer.slot(jnp.arange(sinks) - config.memory_length)
        buffer = buffer.write(oldest_kept, buffer.keys[rows, :, old], buffer.values[rows, :, old])
    return out, buffer._replace(features=jax.tree.map(lambda each: keep_last(each, config, mask), features))


def _join(earlier: Array, later: Array) -> Array:
    return jnp.concatenate([earlier, later], axis=1)
