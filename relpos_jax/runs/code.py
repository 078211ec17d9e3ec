"""Whether the code has changed what a model computes, whoever's file was edited.

A `stamp` only raises the question, since a comment or an upgrade changes it too. Numbers answer it: `sample_logits`
here, and for a study also the first steps of training.
"""

import dataclasses
import functools
import inspect
import sys
import zlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import path_aware_map
from jaxtyping import Array

from relpos_jax import runtime, storage
from relpos_jax.arrays import Params
from relpos_jax.config.schema import RunConfig
from relpos_jax.model.architectures import language_model
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.weights import forget_shapes, initial_weights, weight_shapes
from relpos_jax.runtime import RUN_ONCE

_VOCABULARY, _LEAST_LAYERS = 32, 2
_MOST_TOKENS_RUN, _MOST_TOKENS_TRACED = 512, 2**16
_ROUNDING = 1e-4


def look_again(configs: Iterable[RunConfig]) -> None:
    """Call it as a job starts. JAX knows a program by its config, and would go on with one from before an edit."""
    before = _of_the_package()
    _of_the_package.cache_clear()
    parts = [part for each in configs for part in (each.model, each.eval_model, each.train.optimizer)]
    if before != _of_the_package() or not all(each.is_built_in for each in parts):
        forget_shapes()
        _traced.cache_clear()
        _sample_logits.cache_clear()
        jax.clear_caches()


def stamp(model: ModelConfig, length: int) -> str:
    """It changes whenever the code might compute something else on so many tokens."""
    users = None if model.is_built_in else _traced(_miniature(model), min(length, _MOST_TOKENS_TRACED))
    return "code-" + storage.digest([_of_the_package(), users])[:12]


def stamp_of_training(config: RunConfig) -> str:
    return stamp(config.model, _tokens_in_view(config))


def sample_logits(config: RunConfig) -> list[float]:
    """A few, from a small model of the same design with made-up weights, at the distances that the run trains on."""
    return _sample_logits(_miniature(config.model), min(_tokens_in_view(config), _MOST_TOKENS_RUN))


def gives_logits(config: RunConfig, stored: list[float]) -> bool:
    now = sample_logits(config)
    return len(now) == len(stored) and np.allclose(now, stored, rtol=0, atol=_ROUNDING, equal_nan=True)


def source(module: str) -> str | None:
    """The text of a module as it is now, if it is in a file."""
    try:
        return inspect.getsource(sys.modules[module])
    except (OSError, TypeError, KeyError):
        return None


@functools.cache
def _of_the_package() -> str:
    """After an edit, a process runs neither the old code nor surely the new. So both count."""
    return storage.digest([runtime.SOURCES_AT_IMPORT, runtime.digest_of_sources(), runtime.software()])


def _tokens_in_view(config: RunConfig) -> int:
    length = config.train.segment_length + config.model.memory_length
    return min(length, config.model.longest_segment(config.train.segment_length) or length)


def _miniature(model: ModelConfig) -> ModelConfig:
    """With each kind of layer, and the sizes that a scheme can see. A user's model may treat every layer apart."""
    layers = model.layers and tuple(dict.fromkeys(model.layers))
    depth = min(model.num_layers, max(len(layers or ()), _LEAST_LAYERS))
    plain: Any = {"dtype": "float32", "backend": "reference", "remat": False, "scan_layers": False, "memory_length": 0}
    if model.is_a_users_model:
        depth, plain["memory_length"] = model.num_layers, model.memory_length
    return dataclasses.replace(model, vocab_size=_VOCABULARY, d_ff=16, num_layers=depth, layers=layers, **plain)


@functools.cache
def _traced(model: ModelConfig, length: int) -> str:
    """A digest of the programs that draw the weights, score and train. It holds whatever a user's code reaches."""

    def programs(key: Array, tokens: Array) -> object:
        def total(params: Params, training: bool) -> tuple[Array, object]:
            apply: Any = functools.partial(language_model(model).apply, {"params": params})
            logits, memory = apply(tokens, None, tokens, deterministic=not training, rngs={"dropout": key})
            return logits.sum(), memory

        params = initial_weights(model, key)
        return total(params, False), jax.value_and_grad(total, has_aux=True)(params, True)

    tokens = jax.ShapeDtypeStruct((1, length), jnp.int32)
    return storage.digest(jax.jit(programs).lower(jax.eval_shape(jax.random.key, 0), tokens).as_text())


@functools.cache
def _sample_logits(model: ModelConfig, length: int) -> list[float]:
    def made_up(path: tuple[Any, ...], like: jax.ShapeDtypeStruct) -> np.ndarray:
        values = _uniform("/".join(path), like.size).reshape(like.shape)
        if path[0].startswith("positions_") or like.ndim < 2:
            return 0.1 + 0.9 * values  # A scheme may take a logarithm of its own.
        return (2 * values - 1) * (3 / like.shape[0 if path[-1] == "kernel" else 1]) ** 0.5

    params = path_aware_map(made_up, weight_shapes(model))
    tokens = (_uniform("tokens", length) * _VOCABULARY).astype(np.int32)[None]
    apply = jax.jit(lambda params: language_model(model).apply({"params": params}, tokens), compiler_options=RUN_ONCE)
    with jax.default_matmul_precision("highest"):
        logits = np.asarray(apply(params)[0])[0]
    places = np.unique(np.linspace(0, length - 1, 12).round().astype(int))
    return [round(x, 6) for x in logits[places, :2].ravel().tolist()]


def _uniform(name: str, count: int) -> np.ndarray:
    """NumPy promises the same raw bits in every version, but not the same distributions."""
    return (np.random.PCG64(zlib.crc32(name.encode())).random_raw(count) >> np.uint64(40)).astype(np.float32) / 2**24
