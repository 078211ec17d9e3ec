"""Transformer-XL's memory (Dai et al. 2019), as explicit state that `jax.lax.scan` carries from segment to segment.

Each layer remembers its last M inputs, m. For a segment x, with SG for "stop the gradient":

    joined = [SG(m), x]
    out    = attention(queries of x, keys and values of joined)
    next m = SG(the last M of joined)

`attend_with_memory` is those three lines, and `scan` is the loop over segments. Training, scoring and `scan_segments`
all run through that loop. kv_cache.py has the state that evaluation and generation carry in place of a `Memory`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from relpos_jax import options
from relpos_jax.arrays import Activations, Logits, TokenMask, Tokens, Variables
from relpos_jax.attention.masks import Mask, make_mask
from relpos_jax.model.config import ModelConfig

if TYPE_CHECKING:
    from relpos_jax.model.kv_cache import State

Carry = TypeVar("Carry")

# The body of a scan over segments: (carry, the segment's index, the segment) -> (carry, results).
Step = Callable[[Carry, Array | int, PyTree], tuple[Carry, PyTree]]


class Memory(NamedTuple):
    """Each layer's last inputs, oldest first. Training uses it, so that W_k and W_v learn from remembered tokens.

    Attributes:
        valid: Which slots hold a token of the current document. No other is attended to.
        document_id: The current document's id.
    """

    inputs: Float[Array, "L B M E"]
    valid: Bool[Array, "B M"]
    document_id: Int[Array, "B"]

    @classmethod
    def empty(cls, config: ModelConfig, batch: int, length: int) -> Self:
        inputs = jnp.zeros((config.num_layers, batch, length, config.d_model), config.dtype)
        return cls(inputs, valid=jnp.zeros((batch, length), bool), document_id=jnp.zeros(batch, jnp.int32))

    @property
    def layers(self) -> Float[Array, "L B M E"]:
        return self.inputs

    def with_layers(self, layers: Float[Array, "L B M E"]) -> Self:
        return self._replace(inputs=layers)


class AttentionSteps(NamedTuple):
    """One layer's self-attention, cut at the places where earlier tokens come in."""

    normalize: Callable[[Activations], Activations]
    keys_and_values: Callable[[Activations], PyTree]
    attend: Callable[[Activations, PyTree], Activations]


def attend_with_memory(
    layer: AttentionSteps, memory: Float[Array, "B M E"], x: Activations, config: ModelConfig, mask: Mask
) -> tuple[Activations, Float[Array, "B M E"]]:
    """The recurrence: a layer's output for the segment `x`, and its memory for the next segment."""
    memory = jax.lax.stop_gradient(memory)
    h = layer.normalize(x)
    joined = jnp.concatenate([layer.normalize(memory), h], axis=1)
    out = layer.attend(h, layer.keys_and_values(joined))
    return out, keep_last(jnp.concatenate([memory, x], axis=1), config, mask)


def keep_last(x: Float[Array, "B S ..."], config: ModelConfig, mask: Mask) -> Float[Array, "B M ..."]:
    """The last `memory_length` positions, with gradients stopped. If there are too few, empty ones go first.

    With attention sinks, the first `sinks` slots keep the document's first tokens, and the rest keep the newest.
    Under `key_shift`, an extra slot in front keeps the token before those newest.
    """
    x, sinks = jax.lax.stop_gradient(x[:, -mask.key_length :]), config.sink_slots
    if (missing := config.memory_slots - mask.key_length) > 0:
        x = jnp.pad(x, [(0, 0), (missing, 0)] + [(0, 0)] * (x.ndim - 2))
    kept = x[:, x.shape[1] - config.memory_length :]
    if sinks and mask.key_length > config.memory_length:
        first_tokens = x[jnp.arange(len(x))[:, None], sink_positions(config, mask)]
        kept = jnp.concatenate([first_tokens, kept[:, sinks:]], axis=1)
    if config.memory_slots > config.memory_length:
        kept = jnp.concatenate([x[:, sinks - config.memory_slots, None], kept], axis=1)
    return kept


def scan(
    make_step: Callable[[int], Step[Carry]], carry: Carry, sequences: PyTree, segment_length: int
) -> tuple[Carry, PyTree]:
    """`jax.lax.scan` over the segments of a tree of [B, T, ...] arrays. The results are joined along T again.

    `make_step(length)` gives the body. A remainder runs as a shorter segment, because padding would
    push real tokens out of the memory.
    """
    batch, total = jax.tree.leaves(sequences)[0].shape[:2]
    count, remainder = divmod(total, segment_length)
    whole = count * segment_length

    def cut(x: Array) -> Array:
        return x[:, :whole].reshape(batch, count, segment_length, *x.shape[2:]).swapaxes(0, 1)

    def join(y: Array) -> Array:
        return y.swapaxes(0, 1).reshape(batch, whole, *y.shape[3:])

    pieces = []
    if count:
        step = make_step(segment_length)
        numbered = (jnp.arange(count), jax.tree.map(cut, sequences))
        carry, results = jax.lax.scan(lambda carry, each: step(carry, *each), carry, numbered)
        pieces.append(jax.tree.map(join, results))
    if remainder:
        rest = jax.tree.map(lambda x: x[:, whole:], sequences)
        carry, results = make_step(remainder)(carry, count, rest)
        pieces.append(results)
    return carry, jax.tree.map(lambda *y: jnp.concatenate(y, axis=1), *pieces)


def scan_segments(
    model: Any,
    variables: Variables,
    tokens: Tokens,
    memory: "State | None" = None,
    segment_length: int = 64,
    document_ids: Tokens | None = None,
    *,
    token_mask: TokenMask | None = None,
    dropout_key: Array | None = None,
) -> tuple[Logits, Any]:
    """The logits of `tokens`, of any length, and the final memory.

    The result is that of calling `model.apply` on each segment in turn. Differentiating it keeps
    each segment's memory and logits, and recomputes the other activations.

    Args:
        dropout_key: Turns dropout on, with different masks in each segment.
    """
    from relpos_jax.model.architectures import adapted  # That builds on this file.

    model = adapted(model)
    model.check_inputs(tokens, memory, document_ids, token_mask)
    segment_length = options.convert(segment_length, options.Count, "segment_length")

    def make_step(length: int) -> Step["State"]:
        apply = model.for_segments(variables, length)

        @jax.checkpoint
        def step(memory: "State", index: Array | int, segment: PyTree) -> tuple["State", Logits]:
            tokens, document_ids, token_mask = segment
            rngs = None if dropout_key is None else {"dropout": jax.random.fold_in(dropout_key, index)}
            logits, memory = apply(tokens, memory, document_ids, token_mask, deterministic=rngs is None, rngs=rngs)
            return memory, logits

        return step

    memory = model.init_memory(len(tokens)) if memory is None else memory
    memory, logits = scan(make_step, memory, (tokens, document_ids, token_mask), segment_length)
    return logits, memory


def segment_mask(
    config: ModelConfig, memory: "State", length: int, token_mask: TokenMask | None, document_ids: Tokens | None
) -> Mask:
    """The mask over the remembered tokens followed by a segment of `length`: all that any layer may see."""
    window = None if config.sinks else config.widest_window
    valid = memory.valid[:, -config.memory_length :]
    batch, remembered = valid.shape
    key_mask = token_mask
    if remembered:
        real = jnp.ones((batch, length), bool) if token_mask is None else token_mask
        key_mask = jnp.concatenate([valid, real], axis=1)
    if remembered and document_ids is not None:
        document_ids = jnp.concatenate([memory.document_id[:, None], document_ids], axis=1)
    return make_mask(
        batch, length, remembered + length, causal=True, window=window, key_mask=key_mask, document_ids=document_ids
    )


def after_segment(
    config: ModelConfig, memory: "State", layers: PyTree, mask: Mask, document_ids: Tokens | None
) -> "State":
    """The state for the next segment, from what the `layers` kept. A key that the last query cannot see is dropped."""
    still_seen = mask.key_mask & (jnp.arange(mask.key_length) >= mask.first[:, -1:])
    document_id = memory.document_id if document_ids is None else document_ids[:, -1]
    valid = keep_last(still_seen, config, mask)
    return memory.with_layers(layers)._replace(valid=valid, document_id=jnp.asarray(document_id, jnp.int32))


def sink_positions(config: ModelConfig, mask: Mask) -> Int[Array, "B n"]:
    """The keys that the first slots keep: the sinks, once those would otherwise fall out of the memory."""
    surplus = mask.key_length - config.memory_length
    return jnp.minimum(mask.first_real_key()[:, -1:], surplus) + jnp.arange(config.sink_slots)
