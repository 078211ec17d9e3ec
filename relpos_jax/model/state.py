"""What a model carries from one segment to the next.

Inside the model that is always a `State`. Users get a plain `Memory` or `Cache` wherever one of those can hold it all.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from relpos_jax.arrays import TokenMask, Tokens, check_array
from relpos_jax.attention.masks import Mask, make_mask
from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.kv_cache import Entries, RingBuffer, moved_slots
from relpos_jax.model.memory import Memory, keep_last
from relpos_jax.model.positions import document_numbers, places_in_documents, text_lengths
from relpos_jax.schemes.context import ByKey


class Cache(NamedTuple):
    """Each layer's last keys and values, as they were projected. The rest is as in `Memory`. H is `num_kv_heads`."""

    keys: Float[Array, "L B M H D"]
    values: Float[Array, "L B M H D"]
    valid: Bool[Array, "B M"]
    document_id: Int[Array, "B"]


class State(NamedTuple):
    """A `Memory` or a KV cache, and whatever else the schemes read of the remembered tokens.

    Attributes:
        layers: The inputs of a `Memory`, or a buffer for each layer, since a slice of a stack would be a copy.
        tokens: The remembered ones, if a scheme reads tokens or their positions.
        next_position: Then too, the place in its document of the token that comes next.
    """

    layers: Float[Array, "L B M E"] | list[RingBuffer]
    valid: Bool[Array, "B M"]
    document_id: Int[Array, "B"]
    tokens: Int[Array, "B M"] | None = None
    next_position: Int[Array, "B"] | None = None

    def mask(self, config: ModelConfig, length: int, token_mask: TokenMask | None, ids: Tokens | None) -> Mask:
        """Returns the mask over the remembered tokens and a segment of `length`: all that any layer may see."""
        window = None if config.sinks else config.widest_window
        valid = self.valid[:, -config.memory_length :]
        (batch, remembered), key_mask = valid.shape, token_mask
        if remembered:
            real = jnp.ones((batch, length), bool) if token_mask is None else token_mask
            key_mask = jnp.concatenate([valid, real], axis=1)
        if remembered and ids is not None:
            ids = jnp.concatenate([self.document_id[:, None], ids], axis=1)
        keys = remembered + length
        return make_mask(batch, length, keys, causal=True, window=window, key_mask=key_mask, document_ids=ids)

    def by_key(self, config: ModelConfig, tokens: Tokens, token_mask: TokenMask | None, ids: Array | None) -> ByKey:
        """Returns what the schemes read of the remembered tokens and the segment's."""
        is_a_stream, is_one_text = config.memory_length or config.sinks, token_mask is None and ids is None
        follows_the_text = "most_keys" in config.reads and not (is_a_stream or (is_one_text and not config.has_window))
        if not (config.reads_tokens or follows_the_text):
            return ByKey()
        is_real = jnp.ones(tokens.shape, bool) if token_mask is None else jnp.asarray(token_mask)
        tokens, positions = jnp.where(is_real, jnp.asarray(tokens, jnp.int32), 0), places_in_documents(is_real, ids)
        if self.tokens is None or self.next_position is None:
            lengths = text_lengths(positions, is_real, ids) if follows_the_text else None
            return ByKey(None, tokens, jnp.maximum(positions, 0), lengths)

        start, slots = self.next_position[:, None], self.tokens.shape[1]
        goes_on = start > 0
        if ids is not None:
            goes_on &= (document_numbers(ids) == 0) & (ids[:, :1] == self.document_id[:, None])
        positions = jnp.where(goes_on, start + jnp.arange(tokens.shape[1], dtype=jnp.int32), positions)
        remembered = start + jnp.arange(-slots, 0, dtype=jnp.int32)
        return ByKey(None, jnp.hstack([self.tokens, tokens]), jnp.maximum(jnp.hstack([remembered, positions]), 0))

    def after_segment(self, config: ModelConfig, mask: Mask, by_key: ByKey, ids: Tokens | None) -> Self:
        """Returns the state for the next segment, but for `layers`. A key that the last query cannot see is dropped."""
        still_seen = mask.key_mask & (jnp.arange(mask.key_length) >= mask.first[:, -1:])
        document_id = jnp.asarray(self.document_id if ids is None else ids[:, -1], jnp.int32)
        after = self._replace(valid=keep_last(still_seen, config, mask), document_id=document_id)
        if self.tokens is None or by_key.tokens is None or by_key.positions is None:
            return after
        last = by_key.positions[:, -1]
        has_begun = (last > 0) | mask.key_mask[:, -1]  # Padding at a document's start has no place in it.
        return after._replace(tokens=keep_last(by_key.tokens, config, mask), next_position=last + has_begun)


AnyState = Memory | Cache | State


def empty_memory(config: ModelConfig, batch: int, slots: int) -> Memory | State:
    state = _empty(config, batch, slots, jnp.zeros((config.num_layers, batch, slots, config.d_model), config.dtype))
    return Memory(*state[:3]) if state.tokens is None else state  # type: ignore[arg-type]


def empty_cache(config: ModelConfig, batch: int, slots: int) -> Cache | State:
    state = _empty(config, batch, slots, [_buffer(config, i, batch, slots) for i in range(config.num_layers)])
    reads_features = any(config.survey(scheme).feature_width for scheme in config.schemes)
    return _as_a_cache(state) if state.tokens is None and not reads_features else state


def empty_stream(config: ModelConfig, batch: int, longest_segment: int) -> State:
    """Returns a KV cache that stays open, so that it is updated in place."""
    room = longest_segment + -(config.memory_slots + longest_segment) % 8  # cuBLAS would pad a copy to such a size.
    one_key = (batch, 1, config.kv_heads, config.head_size)
    moved = (batch, moved_slots(config), config.kv_heads, config.head_size)

    def ring(layer: int) -> RingBuffer:
        (scheme, window), empty = config.layer(layer), _buffer(config, layer, batch, config.memory_slots).opened(room)
        # Sinks move up through the memory, so its rotated keys stay right only if the window ends short of them.
        ends_short = window is not None and window <= config.memory_length and not scheme.overrides("most_queries")
        rotates = scheme.is_rotary() and (ends_short or not config.sinks) and not config.reads_tokens
        return dataclasses.replace(
            empty,
            written=jnp.int32(0),
            last_key=jnp.zeros(one_key, config.dtype) if config.key_shift else None,
            unrotated=jnp.zeros_like(empty.keys) if rotates and config.sinks else None,
            moving=Entries(jnp.int32(0), *jnp.zeros((3, *moved), config.dtype)) if config.sink_slots else None,
            holds_rotated_keys=rotates,
        )

    layers = list(map(ring, range(config.num_layers)))
    return _empty(config, batch, config.memory_slots, layers)


def _empty(config: ModelConfig, batch: int, slots: int, layers: Array | list[RingBuffer]) -> State:
    state = State(layers, valid=jnp.zeros((batch, slots), bool), document_id=jnp.zeros(batch, jnp.int32))
    if not (config.reads_tokens and config.memory_length):
        return state
    return state._replace(tokens=jnp.zeros((batch, slots), jnp.int32), next_position=jnp.zeros(batch, jnp.int32))


def _buffer(config: ModelConfig, layer: int, batch: int, slots: int) -> RingBuffer:
    keys, values = (jnp.zeros((batch, config.kv_heads, slots, config.head_size), config.dtype) for _ in range(2))
    width = config.survey(config.layer(layer).scheme).feature_width
    return RingBuffer(keys, values, jnp.zeros((batch, slots, width), jnp.float32) if width else None)


def taken_in(given: AnyState, length: int) -> State:
    """Returns the state as the model holds it, with room for a segment of `length`."""
    if isinstance(given, Memory):
        return State(*given)
    if isinstance(given, Cache):
        layers = map(RingBuffer, given.keys.swapaxes(2, 3), given.values.swapaxes(2, 3))
        given = State(list(layers), given.valid, given.document_id)
    if not isinstance(given.layers, list):
        return given
    if _is_closed(given):
        return given._replace(layers=[each.opened(length, given.valid) for each in given.layers])
    # The layers' counts are equal. Given the same one, XLA works out the slots and the angles only once.
    return given._replace(layers=[dataclasses.replace(x, written=given.layers[0].written) for x in given.layers])


def handed_back(state: State, given: AnyState) -> AnyState:
    """Returns the state in the form in which the one before it was given."""
    if isinstance(given, Memory):
        return Memory(*state[:3])  # type: ignore[arg-type]
    if isinstance(given, Cache) or _is_closed(given):
        state = state._replace(layers=[each.closed(state.valid.shape[1]) for each in state.layers])
    return _as_a_cache(state) if isinstance(given, Cache) else state


def _is_closed(state: State) -> bool:
    return isinstance(state.layers, list) and state.layers[0].written is None


def _as_a_cache(state: State) -> Cache:
    keys, values = zip(*((each.keys, each.values) for each in state.layers), strict=True)
    return Cache(jnp.stack(keys).swapaxes(2, 3), jnp.stack(values).swapaxes(2, 3), state.valid, state.document_id)


def check_state(state: AnyState, config: ModelConfig, batch: int) -> None:
    """Refuses a state that this model would not have made."""
    if not isinstance(state, AnyState):
        raise RelposError(f"memory must be a Memory, a Cache or None, not {type(state).__name__}.")
    is_a_cache = isinstance(state, Cache) or isinstance(state[0], list)
    if isinstance(state, State) and is_a_cache and not _is_closed(state):
        return
    make = empty_cache if is_a_cache else empty_memory
    expected = jax.eval_shape(lambda: make(config, batch, config.memory_slots))
    wanted, found = (dict(jax.tree.leaves_with_path(each)) for each in (expected, state))
    if wanted.keys() != found.keys():
        advice = "model.init_cache" if is_a_cache else "model.init_memory"
        raise RelposError(f"This {type(state).__name__} is of a model with another scheme. Use {advice}.")

    slots = ("batch", "memory_length")
    axes = {"inputs": ("num_layers", *slots, "d_model"), "valid": slots, "document_id": ("batch",)}
    axes |= dict.fromkeys(("keys", "values"), ("num_layers", *slots, "num_kv_heads", "head_dim"))
    for path, like in wanted.items():
        name, array = jax.tree_util.keystr(path), found[path]
        sizes = dict(zip(axes.get(name[1:], (f"axis_{i}" for i in range(like.ndim))), like.shape, strict=True))
        kind = {"b": "boolean", "i": "integer"}.get(like.dtype.kind, "floating-point")
        check_array(f"memory{name}", array, kind, **sizes)
        if kind == "floating-point" and array.dtype != like.dtype:
            raise RelposError(f"memory{name} is {array.dtype}, but the model's dtype is {config.dtype}.")
