"""One layer's KV cache. At fixed weights it gives the logits that a `Memory` does, and projects no token twice."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from relpos_jax.arrays import Keys
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.operands import RingOfKeys, Slot, unpack
from relpos_jax.attention.rewrite import Features
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.memory import keep_last

MOST_TOKENS_IN_A_STREAM = 2**31  # A ring buffer counts them in int32.


class Entries(NamedTuple):
    """Holds what goes in some slots in a row, from the slot `first` on."""

    first: Slot
    keys: Keys
    values: Keys
    unrotated: Keys


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RingBuffer:
    """Token n goes in slot n mod the number of slots, so nothing moves. There is room for the memory and a segment.

    Padding goes in as zeros, because a decoder multiplies every slot, and a zero weight does not hide a NaN.

    Attributes:
        features: What the layer's scheme read from its input, if it reads any. They are few, so they stay in order.
        written: How many tokens have gone in. It is None while the buffer is closed: in order, and with no room.
        last_key: In a stream under `key_shift`, the newest key as it was projected. `keys` are then already shifted.
        unrotated: Beside rotated `keys`, attention sinks need them as they were: they stand anew for each query.
        moving: Sinks on their way to new slots. Written after attention has read the buffer, they would cost a copy
            of it on a CPU, so they go in with the next segment.
        holds_rotated_keys: Whether each key is rotated once, as it is written.
    """

    keys: RingOfKeys
    values: RingOfKeys
    features: Float[Array, "B M F"] | None = None
    written: Int[Array, ""] | None = None
    last_key: Float[Array, "B 1 H D"] | None = None
    unrotated: RingOfKeys | None = None
    moving: Entries | None = None
    holds_rotated_keys: bool = dataclasses.field(default=False, metadata={"static": True})

    def opened(self, room: int, valid: Bool[Array, "B M"] | None = None) -> Self:
        keys, values = self.keys, self.values
        if valid is not None:
            keys, values = (jnp.where(valid[:, None, :, None], x, 0) for x in (keys, values))
        keys, values = (jnp.pad(x, ((0, 0), (0, 0), (0, room), (0, 0))) for x in (keys, values))
        return dataclasses.replace(self, keys=keys, values=values, written=jnp.int32(self.keys.shape[2]))

    def closed(self, slots: int) -> Self:
        """Keeps the last slots of a buffer that was opened for one segment, and so has not yet wrapped round."""
        moved = self._with(self.moving)
        keys, values = (x[:, :, x.shape[2] - slots :] for x in (moved.keys, moved.values))
        return dataclasses.replace(self, keys=keys, values=values, written=None, moving=None)

    def slot(self, after_the_last: Int[Array, "*n"] | int) -> Slot:
        """Returns the slot of the next token for 0, and that of the last for -1."""
        assert self.written is not None
        return (self.written + after_the_last) % self.keys.shape[2]

    def last(self, count: int) -> tuple[Keys, Keys]:
        """Copies out the newest keys and values, in order."""
        keys, values = (unpack(x, self.slot(-count), count, x.shape[1]) for x in (self.keys, self.values))
        return keys, values

    def after_last_key(self, keys: Keys) -> tuple[Keys, Self]:
        """Returns a segment's keys with `last_key` in front of them, and the buffer with the new `last_key`."""
        assert self.last_key is not None
        joined = jnp.concatenate([jax.lax.stop_gradient(self.last_key), keys], axis=1)
        return joined, dataclasses.replace(self, last_key=keys[:, -1:])

    def append(self, keys: Keys, values: Keys, unrotated: Keys, features: Features | None, mask: Mask) -> Self:
        """Adds a segment's tokens. Gradients stop at those that were there."""
        assert self.written is not None
        old, length = jax.lax.stop_gradient(self), keys.shape[1]
        arrays = (jnp.where(mask.key_mask[:, -length:, None, None], x, 0) for x in (keys, values, unrotated))
        features = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), old.features, features)
        new = old._with(old.moving)._with(Entries(old.slot(0), *arrays))
        return dataclasses.replace(new, features=features, written=self.written + length)

    def after_segment(self, config: ModelConfig, mask: Mask) -> Self:
        """Keeps what `keep_last` would. Only attention sinks have to move, up to the oldest slots that are kept."""
        kept = dataclasses.replace(self, features=jax.tree.map(lambda x: keep_last(x, config, mask), self.features))
        if not config.sink_slots:
            return kept
        ages = jnp.broadcast_to(jnp.arange(-mask.key_length, 0), mask.key_mask.shape)
        rows, old = jnp.arange(len(ages))[:, None], self.slot(keep_last(ages, config, mask)[:, : moved_slots(config)])
        rings = self.keys, self.values, self.keys if self.unrotated is None else self.unrotated
        moving = Entries(self.slot(-config.memory_slots), *(ring[rows, :, old] for ring in rings))
        return dataclasses.replace(kept, moving=moving)

    def _with(self, new: Entries | None) -> Self:
        if new is None:
            return self
        slots = (new.first + jnp.arange(new.keys.shape[1])) % self.keys.shape[2]

        def into(buffer: RingOfKeys, x: Array) -> RingOfKeys:
            if len(slots) == 1:  # XLA can join this to what made the token, as it cannot a scatter.
                return jax.lax.dynamic_update_slice_in_dim(buffer, x.swapaxes(1, 2), new.first, axis=2)
            return buffer.at[:, :, slots].set(x.swapaxes(1, 2), mode="promise_in_bounds", unique_indices=True)

        unrotated = None if self.unrotated is None else into(self.unrotated, new.unrotated)
        keys, values = into(self.keys, new.keys), into(self.values, new.values)
        return dataclasses.replace(self, keys=keys, values=values, unrotated=unrotated)


def moved_slots(config: ModelConfig) -> int:
    """Counts the sinks and, under `key_shift`, the extra slot in front of them."""
    return config.memory_slots - config.memory_length + config.sink_slots
