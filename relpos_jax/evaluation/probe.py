"""Looks inside a trained model: its position scores and its attention, by distance."""

import dataclasses
import math
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from relpos_jax.arrays import Params, Tokens
from relpos_jax.attention.masks import make_mask
from relpos_jax.attention.reference import unskew
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.tasks import Task
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.transformer import Transformer
from relpos_jax.model.weights import weight_shapes
from relpos_jax.runtime import RUN_ONCE, untuned

# The probe holds every score of a passage, so it cannot go on for ever.
MOST_TOKENS = 1024
_MOST_SCORES = 1 << 25


class Probe(TypedDict):
    """Means over the pairs of tokens at each distance.

    Attributes:
        bias: [layers x heads, distances], the score terms that a scheme adds. None if there are none.
        attention: The same shape, the attention weights.
    """

    bias: list[list[float]] | None
    attention: list[list[float]]


def longest_passage(config: ModelConfig) -> int:
    return min(MOST_TOKENS, math.isqrt(_MOST_SCORES // (config.num_layers * config.num_heads)) + 1)


def probe(config: ModelConfig, params: Params, dataset: Corpus | Task, length: int) -> Probe:
    """Looks at up to four held-out passages of `length` tokens."""
    rows = min(max(MOST_TOKENS // length, 1), 4)
    batch = dataset.sample(rows, length)
    length = batch.inputs.shape[1]
    model = Transformer(dataclasses.replace(config, memory_length=0))
    sums = jax.jit(_sums, static_argnums=0, compiler_options=RUN_ONCE | untuned(jax.default_backend()))
    by_row = [sums(model, params, batch.inputs[[i]], batch.document_ids[[i]]) for i in range(rows)]
    bias, attention, pairs = (np.array(each, np.float64).sum(0) for each in zip(*by_row, strict=True))
    distances = int((pairs > 0).sum())

    def mean(sums: np.ndarray) -> list[list[float]]:
        return (sums[:, :distances] / pairs[:distances]).tolist()

    adds_more = any(scheme.overrides(hook) for scheme in config.schemes for hook in ("bias_keys", "rewrite_scores"))
    has_terms = adds_more or bool(_table_offsets(config, length))
    return Probe(bias=mean(bias) if has_terms else None, attention=mean(attention))


def flat_from(config: ModelConfig, reach: int) -> int | None:
    """Returns the distance from which the offset terms stay the same, if they stop changing short of `reach`."""
    offsets = _table_offsets(config, reach + 1) if config.is_a_transformer else None
    return max(-offsets.start, 0) if offsets and -offsets.start < reach else None


def _table_offsets(config: ModelConfig, length: int) -> range:
    """Returns the offsets of the longest table in any layer."""
    model = Transformer(config)

    def bind(params: Params) -> PyTree:
        return model.apply({"params": params}, 1, length, method=Transformer.bind_schemes)

    layers = jax.eval_shape(bind, weight_shapes(config)).layers
    return max((each.terms.offsets for each in layers), key=len)


def _sums(model: Transformer, params: Params, tokens: Tokens, document_ids: Tokens) -> tuple[Array, Array, Array]:
    """Sums the position scores and the weights at each distance in one passage, and counts the pairs there."""
    length = tokens.shape[1]
    mask = make_mask(1, length, length, causal=True, window=model.config.widest_window, document_ids=document_ids)
    seen = mask.dense()[0]
    _, found = model.apply({"params": params}, tokens, None, document_ids, mutable="intermediates")
    layers = [found["intermediates"][f"layer_{i}"]["scores"][0] for i in range(model.config.num_layers)]

    def by_distance(pairs: Float[Array, "... T T"] | float) -> Float[Array, "... T"]:
        by_offset = unskew(jnp.where(seen, pairs, 0)).sum(-2)
        return by_offset[..., length:0:-1]  # Column `length` is offset 0, and earlier ones are further back.

    bias = jnp.concatenate([by_distance((each.position + each.position_bias)[0]) for each in layers])
    weights = jnp.concatenate([by_distance(each.weights[0]) for each in layers])
    return bias, weights, by_distance(1.0)
