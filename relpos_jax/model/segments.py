"""Runs a model over a long sequence, one segment at a time."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from relpos_jax import options
from relpos_jax.arrays import Logits, TokenMask, Tokens, Variables
from relpos_jax.model.state import State
from relpos_jax.model.transformer import Transformer, check_inputs

Carry = TypeVar("Carry")

# `model.apply` with its variables given. The state that comes back has the type of the one that went in.
Apply = Callable[..., tuple[Any, Any]]

# The body of a scan over segments: (carry, the segment's index, the segment) -> (carry, results).
Step = Callable[[Carry, Array | int, PyTree], tuple[Carry, PyTree]]


def scan_segments(
    model: Transformer,
    variables: Variables,
    tokens: Tokens,
    memory: State | None = None,
    segment_length: int = 64,
    document_ids: Tokens | None = None,
    *,
    token_mask: TokenMask | None = None,
    dropout_key: Array | None = None,
) -> tuple[Logits, Any]:
    """The logits of `tokens`, of any length, and the final memory, by a `jax.lax.scan` over segments.

    The result is that of calling `model.apply` on each segment in turn. Differentiating it keeps
    each segment's memory and logits, and recomputes the other activations.

    Args:
        dropout_key: Turns dropout on, with different masks in each segment.
    """
    check_inputs(model.config, tokens, memory, document_ids, token_mask)
    segment_length = options.convert(segment_length, options.Count, "segment_length")
    state: State = model.init_memory(len(tokens)) if memory is None else memory

    def make_step(length: int) -> Step[State]:
        apply = apply_to_segments(model, variables, length)

        @jax.checkpoint
        def step(state: State, index: Array | int, segment: PyTree) -> tuple[State, Logits]:
            tokens, document_ids, token_mask = segment
            rngs = None
            if dropout_key is not None:
                rngs = {"dropout": jax.random.fold_in(dropout_key, index)}
            logits, state = apply(tokens, state, document_ids, token_mask, deterministic=rngs is None, rngs=rngs)
            return state, logits

        return step

    state, logits = fold_segments(make_step, state, (tokens, document_ids, token_mask), segment_length)
    return logits, state


def apply_with(model: Transformer, variables: Variables) -> Apply:
    return functools.partial(model.apply, variables)


def apply_to_segments(model: Transformer, variables: Variables, length: int) -> Apply:
    """For segments of `length` after a full memory, with the offset terms built now and not in every call."""
    key_length = model.config.memory_length + length
    positions = model.apply(variables, length, key_length, method=Transformer.bind_positions)
    return functools.partial(apply_with(model, variables), _positions=positions)


def fold_segments(
    make_step: Callable[[int], Step[Carry]], carry: Carry, sequences: PyTree, segment_length: int
) -> tuple[Carry, PyTree]:
    """`jax.lax.scan` over the segments of a tree of [B, T, ...] arrays. Results are joined the same way.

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
