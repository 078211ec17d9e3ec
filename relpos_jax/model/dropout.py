"""The model's dropout. Random keys are passed by hand, so that remat and a scan over layers draw the same masks."""

import enum
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from relpos_jax.model.config import ModelConfig


class RandomKeys(NamedTuple):
    """There is a key for each part of the model that draws at random. None stands for no draw."""

    layers: list[Array | None]
    embeddings: Array | None
    output: Array | None
    schemes: Array | None

    @classmethod
    def split(cls, key: Array | None, config: ModelConfig) -> Self:
        """A scheme may draw, as randomized positions do, in a model that has no dropout."""
        count, dropout = config.num_layers, key if config.has_dropout else None
        layers = [fold(dropout, i) for i in range(count)]
        return cls(layers, fold(dropout, count), fold(dropout, count + 1), fold(key, count + 2))


class Site(enum.IntEnum):
    """The places where a layer applies dropout."""

    ATTENTION_WEIGHTS = 0
    ATTENTION_OUTPUT = 1
    HIDDEN = 2
    FEED_FORWARD_OUTPUT = 3


def fold(key: Array | None, number: int) -> Array | None:
    """Returns a key of its own for each number."""
    return None if key is None else jax.random.fold_in(key, int(number))


def drop(x: Array, rate: float, key: Array | None) -> Array:
    if key is None or rate == 0:
        return x
    kept = jax.random.bernoulli(key, 1 - rate, x.shape)
    return jnp.where(kept, x / (1 - rate), 0)
