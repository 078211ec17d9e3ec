"""Opens whatever `data.source` names."""

import logging

from relpos_jax.data.config import DataConfig
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.prepare import Rules, prepare
from relpos_jax.data.tasks import TASKS, Task
from relpos_jax.data.tokenizers import Tokenizer, load_tokenizer
from relpos_jax.errors import RelposError, unknown

log = logging.getLogger(__name__)

Dataset = Corpus | Task


def open_dataset(config: DataConfig, tokenizer: Tokenizer | None = None, rules: Rules = "split") -> Dataset:
    """`tokenizer` stands in for the one that `config` names, as a run's own copy does."""
    if config.task is None:
        return prepare(config, tokenizer or load_tokenizer(config.tokenizer), rules)
    if config.task not in TASKS:
        raise unknown("task", config.task, TASKS, "task:")
    if config.tokenizer != "bytes":
        raise RelposError(f'Tasks are read as bytes, so data.tokenizer must be "bytes", not {config.tokenizer!r}.')
    if config.prime is not None:
        raise RelposError("A task has its own first token, so data.prime must be none.")
    if rules == "whole":
        raise RelposError(f'eval.split = "all" needs a corpus, and {config.source} never ends.')
    return Task(config.task, config.task_length)


def announce(dataset: Dataset) -> None:
    """Says how it was split, and what to beware of."""
    log.info("%s", dataset.describe())
    for warning in dataset.warnings:
        log.warning("%s", warning)
