"""The state that a Transformer carries from one segment to the next."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from relpos_jax.arrays import TokenMask, check_array
from relpos_jax.attention.masks import Mask, make_mask
from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig


class Memory(NamedTuple):
    """Each layer's last inputs, oldest first. Training uses it, so W_k and W_v learn from them.

    Attributes:
        inputs: With gradients stopped.
        valid: Which slots hold a token of the current document, within the window. No other slot is attended to.
        document_id: The current document's id.
    """

    inputs: Float[Array, "L B M E"]
    valid: Bool[Array, "B M"]
    document_id: Int[Array, "B"]


class Cache(NamedTuple):
    """Each layer's last keys and values, before any rotation, and otherwise as `Memory`.

    At fixed weights it gives the same logits for less work, so evaluation and generation use it.
    """

    keys: Float[Array, "L B M H D"]
    values: Float[Array, "L B M H D"]
    valid: Bool[Array, "B M"]
    document_id: Int[Array, "B"]


State = TypeVar("State", Memory, Cache)


def _slot_axes(kind: type, config: ModelConfig, batch: int, length: int) -> dict[str, int]:
    width = {"d_model": config.d_model}
    features = width if kind is Memory else {"num_heads": config.num_heads, "head_dim": config.head_size}
    return {"num_layers": config.num_layers, "batch": batch, "memory_length": length} | features


def empty(kind: type[State], config: ModelConfig, batch: int, length: int) -> State:
    shape = tuple(_slot_axes(kind, config, batch, length).values())
    arrays: list[Array] = [jnp.zeros(shape, config.dtype) for _ in kind._fields[:-2]]
    return kind._make([*arrays, jnp.zeros((batch, length), bool), jnp.zeros(batch, jnp.int32)])


def check(state: Memory | Cache, config: ModelConfig, batch: int) -> None:
    if not isinstance(state, Memory | Cache):
        raise RelposError(f"memory must be a Memory, a Cache or None, not {type(state).__name__}.")
    axes = _slot_axes(type(state), config, batch, config.memory_length)
    for name, array in zip(state._fields[:-2], state, strict=False):
        check_array(f"memory.{name}", array, "floating-point", **axes)
        if array.dtype != config.dtype:
            raise RelposError(f"memory.{name} is {array.dtype}, but the model's dtype is {config.dtype}.")
    check_array("memory.valid", state.valid, "boolean", batch=batch, memory_length=config.memory_length)
    check_array("memory.document_id", state.document_id, "integer", batch=batch)


def segment_mask(state: Memory | Cache, token_mask: TokenMask, document_ids: Array, window: int | None) -> Mask:
    """The mask over the remembered tokens followed by the segment's."""
    real = jnp.concatenate([state.valid, token_mask], axis=1)
    if state.valid.shape[1]:
        document_ids = jnp.concatenate([state.document_id[:, None], document_ids], axis=1)
    (batch, queries), keys = token_mask.shape, real.shape[1]
    return make_mask(batch, queries, keys, causal=True, window=window, key_mask=real, document_ids=document_ids)


def still_valid(mask: Mask, length: int) -> Bool[Array, "B M"]:
    """The slots worth remembering: a key that the last query cannot see, no later one can."""
    return newest(mask.keys & (jnp.arange(mask.keys.shape[1]) >= mask.first[:, -1:]), length)


def newest(x: Float[Array, "B S ..."], length: int) -> Float[Array, "B M ..."]:
    """The last `length` positions, after empty ones if there are too few, with gradients stopped."""
    padding = [(0, 0), (max(length - x.shape[1], 0), 0)] + [(0, 0)] * (x.ndim - 2)
    return jnp.pad(jax.lax.stop_gradient(x)[:, max(x.shape[1] - length, 0) :], padding)
