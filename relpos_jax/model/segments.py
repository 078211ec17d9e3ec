"""Runs any model over a sequence of any length, one segment at a time."""

import functools
from typing import Any

import jax
from jaxtyping import Array, PyTree

from relpos_jax import options
from relpos_jax.arrays import Logits, TokenMask, Tokens, Variables
from relpos_jax.attention.callers_mesh import with_auto_axes
from relpos_jax.attention.sharding import varying_alike
from relpos_jax.model.architectures import adapted
from relpos_jax.model.memory import Step, scan
from relpos_jax.model.transformer import specs_of_results


def scan_segments(
    model: Any,
    variables: Variables,
    tokens: Tokens,
    memory: PyTree = None,
    segment_length: int = 64,
    document_ids: Tokens | None = None,
    *,
    token_mask: TokenMask | None = None,
    dropout_key: Array | None = None,
) -> tuple[Logits, PyTree]:
    """Returns the logits of `tokens`, of any length, and the final memory.

    The result is that of calling `model.apply` on each segment in turn. Differentiating it keeps
    each segment's memory and logits, and recomputes the other activations.

    Args:
        dropout_key: Turns dropout on, with different masks in each segment.
    """
    model = adapted(model)
    model.check_inputs(tokens, memory, document_ids, token_mask)
    segment_length = options.convert(segment_length, options.Count, "segment_length")

    def make_step(variables: Variables, dropout_key: Array | None, length: int) -> Step[PyTree]:
        apply = model.for_segments(variables, length)

        @jax.checkpoint
        def step(memory: PyTree, index: Array | int, segment: PyTree) -> tuple[PyTree, Logits]:
            tokens, document_ids, token_mask = segment
            rngs = None if dropout_key is None else {"dropout": jax.random.fold_in(dropout_key, index)}
            logits, memory = apply(tokens, memory, document_ids, token_mask, deterministic=rngs is None, rngs=rngs)
            return memory, logits

        return step

    def run(variables: Variables, dropout_key: Array | None, memory: PyTree, sequences: PyTree) -> PyTree:
        memory = model.init_memory(len(tokens)) if memory is None else memory
        memory, sequences = varying_alike((memory, sequences))
        return scan(functools.partial(make_step, variables, dropout_key), memory, sequences, segment_length)[::-1]

    arguments = variables, dropout_key, memory, (tokens, document_ids, token_mask)
    return with_auto_axes(run, tokens, specs_of_results(tokens, memory), *arguments)
