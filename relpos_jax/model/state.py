"""The state that a Transformer carries from one segment to the next."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from relpos_jax.arrays import Activations, TokenMask, Tokens, check_array
from relpos_jax.attention.masks import Mask, make_mask
from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig

Normalize = Callable[[Activations], Activations]
Remember = Callable[[Array], Array]
Project = Callable[[Activations], "PastHeads"]


class PastInputs(NamedTuple):
    """What a layer remembers in a `Memory`."""

    inputs: Float[Array, "B M E"]

    def followed_by(self, h: Activations, normalize: Normalize, project: Project) -> "PastHeads":
        """The heads of the past and then of the segment, whose normalised inputs are `h`."""
        return project(jnp.concatenate([normalize(self.inputs), h], axis=1))

    def after(self, x: Activations, heads: "PastHeads", remember: Remember) -> "PastInputs":
        """The past of the next segment, given this one's inputs and all the heads."""
        return PastInputs(remember(jnp.concatenate([self.inputs, x], axis=1)))


class PastHeads(NamedTuple):
    """What a layer remembers in a cache. Its methods are those of `PastInputs`."""

    keys: Float[Array, "B M H D"]
    values: Float[Array, "B M H D"]
    features: Float[Array, "B M F"] | None = None

    def followed_by(self, h: Activations, normalize: Normalize, project: Project) -> "PastHeads":
        return jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), self, project(h))

    def after(self, x: Activations, heads: "PastHeads", remember: Remember) -> "PastHeads":
        return jax.tree.map(remember, heads)


Past = PastInputs | PastHeads


class Memory(NamedTuple):
    """Each layer's last inputs, oldest first. Training uses it, so W_k and W_v learn from them.

    With sinks, the first slots hold those once the document has outgrown the memory.

    Attributes:
        inputs: With gradients stopped.
        valid: Which slots hold a token of the current document that may yet be seen. No other is attended to.
        document_id: The current document's id.
    """

    inputs: Float[Array, "L B M E"]
    valid: Bool[Array, "B M"]
    document_id: Int[Array, "B"]

    @property
    def past(self) -> PastInputs:
        """Every layer's, stacked."""
        return PastInputs(self.inputs)


class Cache(NamedTuple):
    """Each layer's last keys and values, before any rotation, and otherwise as `Memory`.

    At fixed weights it gives the same logits for less work, so evaluation and generation use it.
    Grouped keys and values are held once, so H is `num_kv_heads` here.
    """

    keys: Float[Array, "L B M H D"]
    values: Float[Array, "L B M H D"]
    valid: Bool[Array, "B M"]
    document_id: Int[Array, "B"]

    @property
    def past(self) -> PastHeads:
        """Every layer's, stacked."""
        return PastHeads(self.keys, self.values)


class CacheWithFeatures(NamedTuple):
    """The `Cache` of a model with a scheme that reads the layer's input. `features` are float32."""

    keys: Float[Array, "L B M H D"]
    values: Float[Array, "L B M H D"]
    features: Float[Array, "L B M F"]
    valid: Bool[Array, "B M"]
    document_id: Int[Array, "B"]

    @property
    def past(self) -> PastHeads:
        """Every layer's, stacked."""
        return PastHeads(self.keys, self.values, self.features)


AnyCache = Cache | CacheWithFeatures
State = Memory | AnyCache


def empty_memory(config: ModelConfig, batch: int, length: int) -> Memory:
    inputs = jnp.zeros((config.num_layers, batch, length, config.d_model), config.dtype)
    return Memory(inputs, valid=jnp.zeros((batch, length), bool), document_id=jnp.zeros(batch, jnp.int32))


def empty_cache(config: ModelConfig, batch: int, length: int) -> AnyCache:
    slots = (config.num_layers, batch, length)
    keys, values = (jnp.zeros((*slots, config.kv_heads, config.head_size), config.dtype) for _ in range(2))
    valid, document_id = jnp.zeros((batch, length), bool), jnp.zeros(batch, jnp.int32)
    if not config.feature_width:
        return Cache(keys, values, valid, document_id)
    return CacheWithFeatures(keys, values, jnp.zeros((*slots, config.feature_width), jnp.float32), valid, document_id)


def check(state: State, config: ModelConfig, batch: int) -> None:
    if not isinstance(state, State):
        raise RelposError(f"memory must be a Memory, a Cache or None, not {type(state).__name__}.")
    if not isinstance(state, Memory) and isinstance(state, CacheWithFeatures) != bool(config.feature_width):
        raise RelposError(f"This {type(state).__name__} is of a model with another scheme. Use model.init_cache.")
    slots = {"batch": batch, "memory_length": config.memory_length}
    heads = {"num_kv_heads": config.kv_heads, "head_dim": config.head_size}
    axes = {"inputs": {"d_model": config.d_model}, "features": {"features": config.feature_width}}
    for name, array in _arrays(state.past).items():
        own_axes = {"num_layers": config.num_layers} | slots | axes.get(name, heads)
        check_array(f"memory.{name}", array, "floating-point", **own_axes)
        if name != "features" and array.dtype != config.dtype:
            raise RelposError(f"memory.{name} is {array.dtype}, but the model's dtype is {config.dtype}.")
    check_array("memory.valid", state.valid, "boolean", **slots)
    check_array("memory.document_id", state.document_id, "integer", batch=batch)


def _arrays(past: Past) -> dict[str, Array]:
    return {name: array for name, array in past._asdict().items() if array is not None}


def segment_mask(
    config: ModelConfig, state: State, length: int, token_mask: TokenMask | None, document_ids: Tokens | None
) -> Mask:
    """The mask over the remembered tokens followed by a segment of `length`: all that any layer may see."""
    window = None if config.sinks else config.widest_window
    batch, remembered = state.valid.shape
    key_mask = token_mask
    if remembered:
        real = jnp.ones((batch, length), bool) if token_mask is None else token_mask
        key_mask = jnp.concatenate([state.valid, real], axis=1)
    if remembered and document_ids is not None:
        document_ids = jnp.concatenate([state.document_id[:, None], document_ids], axis=1)
    return make_mask(
        batch, length, remembered + length, causal=True, window=window, key_mask=key_mask, document_ids=document_ids
    )


def advance(config: ModelConfig, state: State, past: Past, mask: Mask, document_ids: Tokens | None) -> State:
    """The state after a segment that had this mask."""
    # A key that the last query cannot see, no later one can.
    still_seen = mask.key_mask & (jnp.arange(mask.key_length) >= mask.first[:, -1:])
    document_id = state.document_id if document_ids is None else document_ids[:, -1]
    return state._replace(
        **_arrays(past), valid=remember(config, mask, still_seen), document_id=jnp.asarray(document_id, jnp.int32)
    )


def remember(config: ModelConfig, mask: Mask, x: Float[Array, "B S ..."]) -> Float[Array, "B M ..."]:
    """The last `memory_length` positions, after empty ones if there are too few, with gradients stopped."""
    x, surplus = jax.lax.stop_gradient(x), x.shape[1] - config.memory_length
    if surplus <= 0:
        return jnp.pad(x, [(0, 0), (-surplus, 0)] + [(0, 0)] * (x.ndim - 2))
    count = min(config.sinks, config.memory_length)
    if not count:
        return x[:, surplus:]
    # The first slots go to the sinks, if those would otherwise fall out.
    places = jnp.minimum(mask.first_real_key()[:, -1:], surplus) + jnp.arange(count)
    return jnp.concatenate([x[jnp.arange(len(x))[:, None], places], x[:, surplus + count :]], axis=1)
