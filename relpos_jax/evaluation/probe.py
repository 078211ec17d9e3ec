"""Looks inside a trained model: its position scores and its attention, by distance."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.arrays import Params
from relpos_jax.attention.masks import make_mask
from relpos_jax.attention.reference import unskew
from relpos_jax.data.dataset import Dataset
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.transformer import Transformer
from relpos_jax.runtime import RUN_ONCE


def probe(config: ModelConfig, params: Params, dataset: Dataset, length: int, rows: int = 4) -> dict[str, Any]:
    """Means over the pairs of tokens at each distance, in `rows` held-out passages of `length` tokens.

    Returns:
        bias: [layers x heads, distances], the score terms that depend on the offset. None if there are none.
        attention: The same shape, the attention weights.
        flat_from: The distance from which the offset terms stay the same, if they do within `length`.
    """
    batch = dataset.sample(rows, length)
    model, length = Transformer(dataclasses.replace(config, memory_length=0)), batch.inputs.shape[1]
    sums = [_sums(model, params, batch.inputs[[i]], batch.document_ids[[i]]) for i in range(rows)]
    bias, attention, pairs = (np.array(each, np.float64).sum(0) for each in zip(*sums, strict=True))
    seen = int((pairs > 0).sum())
    positions: Any = jax.eval_shape(lambda p: model.apply({"params": p}, 1, length, method="_positions"), params)
    offsets = positions[0][1].offsets
    return {
        "bias": (bias[:, :seen] / pairs[:seen]).tolist() if offsets else None,
        "attention": (attention[:, :seen] / pairs[:seen]).tolist(),
        "flat_from": -offsets.start if offsets and -offsets.start < length - 1 else None,
    }


@functools.partial(jax.jit, static_argnums=0, compiler_options=RUN_ONCE)
def _sums(model: Transformer, params: Params, tokens: Any, document_ids: Any) -> tuple[Any, Any, Any]:
    length = tokens.shape[1]
    seen = make_mask(1, length, length, causal=True, window=model.config.window, document_ids=document_ids).dense()[0]
    _, found = model.apply({"params": params}, tokens, None, document_ids, mutable="intermediates")
    layers = [found["intermediates"][f"layer_{i}"]["scores"][0] for i in range(model.config.num_layers)]

    def by_distance(pairs: Any) -> Any:
        return unskew(jnp.where(seen, pairs, 0)).sum(-2)[..., length:0:-1]

    bias = jnp.concatenate([by_distance((each.position + each.position_bias)[0]) for each in layers])
    return bias, jnp.concatenate([by_distance(each.weights[0]) for each in layers]), by_distance(1.0)
