"""The dataset that a run is measured on, when that is not the one that it trained on."""

import dataclasses

from relpos_jax.data.dataset import Dataset, open_dataset
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.runs.config import RunConfig


def is_apart(config: RunConfig) -> bool:
    """Whether `config.eval` asks for anything but a split of `config.data`."""
    return config.eval.source is not None or config.eval.split == "all"


def open_apart(config: RunConfig, tokenizer: Tokenizer | None) -> Dataset:
    data = config.data
    if config.eval.source is not None:
        splits = data.splits if data.splits == "hash" else None
        data = dataclasses.replace(data, source=config.eval.source, splits=splits)
    return open_dataset(data, tokenizer, whole=config.eval.split == "all")
