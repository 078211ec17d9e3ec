"""Runs a model over a long sequence, one segment at a time."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from relpos_jax import options
from relpos_jax.arrays import Logits, TokenMask, Tokens
from relpos_jax.model.memory import Cache, Memory
from relpos_jax.model.transformer import Transformer, check_inputs


def scan_segments(
    model: Transformer,
    variables: Mapping[str, Any],
    tokens: Tokens,
    memory: Memory | Cache | None = None,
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
    memory = model.init_memory(len(tokens)) if memory is None else memory

    def make_step(length: int) -> Callable[..., Any]:
        run = make_segment_step(model, variables, length)

        @jax.checkpoint
        def step(memory: Any, index: Array, segment: tuple[Any, ...]) -> tuple[Any, Any]:
            rngs = None if dropout_key is None else {"dropout": jax.random.fold_in(dropout_key, index)}
            logits, memory = run(segment[0], memory, *segment[1:], deterministic=rngs is None, rngs=rngs)
            return memory, logits

        return step

    memory, logits = fold_segments(make_step, memory, (tokens, document_ids, token_mask), segment_length)
    return logits, memory


def make_segment_step(model: Transformer, variables: Mapping[str, Any], length: int) -> Callable[..., Any]:
    """`model.apply` for segments of `length`, with the offset terms built now and not in every call."""
    positions = model.apply(variables, length, model.config.memory_length + length, method="_positions")
    return functools.partial(model.apply, variables, _positions=positions)


def fold_segments(
    make_step: Callable[[int], Callable[..., Any]], carry: Any, sequences: Any, segment_length: int
) -> tuple[Any, Any]:
    """`jax.lax.scan` over the segments of a tree of [B, T, ...] arrays. Results are joined the same way.

    `make_step(length)` gives the body, `(carry, index, segment) -> (carry, results)`. A remainder runs
    as a shorter segment, because padding would push real tokens out of the memory.
    """
    batch, total = jax.tree.leaves(sequences)[0].shape[:2]
    count, remainder = divmod(total, segment_length)
    whole, pieces = count * segment_length, []
    if count:
        step = make_step(segment_length)
        segments = jax.tree.map(
            lambda x: x[:, :whole].reshape(batch, count, segment_length, *x.shape[2:]).swapaxes(0, 1), sequences
        )
        carry, results = jax.lax.scan(lambda carry, x: step(carry, *x), carry, (jnp.arange(count), segments))
        pieces.append(jax.tree.map(lambda y: y.swapaxes(0, 1).reshape(batch, whole, *y.shape[3:]), results))
    if remainder:
        carry, results = make_step(remainder)(carry, count, jax.tree.map(lambda x: x[:, whole:], sequences))
        pieces.append(results)
    return carry, jax.tree.map(lambda *y: jnp.concatenate(y, axis=1), *pieces)
