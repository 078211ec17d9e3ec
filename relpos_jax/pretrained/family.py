"""What a family of models must say about itself."""

from collections.abc import Callable
from typing import NamedTuple

from relpos_jax.model.config import ModelConfig
from relpos_jax.pretrained.stored import Options, Tensors, Weights


class Described(NamedTuple):
    config: ModelConfig
    training_length: int


class Family(NamedTuple):
    """`prefix` starts the tensors' names, unless the model was saved without its head."""

    describe: Callable[[Options], Described]
    weights: Callable[[Tensors, ModelConfig], Weights]
    prefix: str
