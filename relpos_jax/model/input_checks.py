"""Refuses tokens and states that do not fit a model, with a message that names the cause."""

import jax
import numpy as np

from relpos_jax.arrays import TokenMask, Tokens, check_array
from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.kv_cache import CacheWithFeatures, RingCache, State
from relpos_jax.model.memory import Memory


def check_tokens(
    config: ModelConfig, tokens: Tokens, document_ids: Tokens | None, token_mask: TokenMask | None
) -> None:
    check_array("tokens", tokens, "integer", batch=None, length=None)
    batch, length = tokens.shape
    if batch == 0 or length == 0:
        raise RelposError(f"tokens is empty: its shape is {list(tokens.shape)}.")
    if document_ids is not None:
        check_array("document_ids", document_ids, "integer", batch=batch, length=length)
        if isinstance(document_ids, np.ndarray) and (document_ids != document_ids.astype(np.int32)).any():
            raise RelposError("document_ids must fit in int32.")
    if token_mask is not None:
        check_array("token_mask", token_mask, "boolean", batch=batch, length=length)
    if is_readable(tokens) and is_readable(token_mask):
        ids = np.asarray(tokens)
        check_ids(config, ids if token_mask is None else ids[np.asarray(token_mask)])


def check_ids(config: ModelConfig, ids: np.ndarray) -> None:
    wrong = ids[(ids < 0) | (ids >= config.vocab_size)]
    if wrong.size:
        raise RelposError(f"tokens holds the id {wrong[0]}, but vocab_size is {config.vocab_size}.")


def check_state(state: State, config: ModelConfig, batch: int) -> None:
    if isinstance(state, RingCache):
        return
    if not isinstance(state, State):
        raise RelposError(f"memory must be a Memory, a Cache or None, not {type(state).__name__}.")
    if not isinstance(state, Memory) and isinstance(state, CacheWithFeatures) != bool(config.feature_width):
        raise RelposError(f"This {type(state).__name__} is of a model with another scheme. Use model.init_cache.")
    slots = {"batch": batch, "memory_length": config.memory_slots}
    heads = {"num_kv_heads": config.kv_heads, "head_dim": config.head_size}
    axes = {"inputs": {"d_model": config.d_model}, "features": {"features": config.feature_width}}
    for name, array in list(state._asdict().items())[:-2]:
        own_axes = {"num_layers": config.num_layers} | slots | axes.get(name, heads)
        check_array(f"memory.{name}", array, "floating-point", **own_axes)
        if name != "features" and array.dtype != config.dtype:
            raise RelposError(f"memory.{name} is {array.dtype}, but the model's dtype is {config.dtype}.")
    check_array("memory.valid", state.valid, "boolean", **slots)
    check_array("memory.document_id", state.document_id, "integer", batch=batch)


def is_readable(x: object) -> bool:
    """Whether its values can be checked here and now."""
    return not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)
