"""Opens whatever `data.source` names."""

import dataclasses
import logging
from collections.abc import Collection

from relpos_jax.data.bpe import train_bpe
from relpos_jax.data.config import DataConfig, task_in
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.prepare import TODAYS_RULES, Rules, prepare
from relpos_jax.data.tasks import TASKS, Task
from relpos_jax.data.tasks.haystack import InHaystack
from relpos_jax.data.tasks.registry import is_in_haystack
from relpos_jax.data.tokenizers import Tokenizer, load_tokenizer
from relpos_jax.errors import RelposError, unknown

log = logging.getLogger(__name__)

Dataset = Corpus | Task


def open_dataset(
    config: DataConfig,
    tokenizer: Tokenizer | None = None,
    rules: Rules = TODAYS_RULES,
    whole: bool = False,
    only: Collection[str] | None = None,
) -> Dataset:
    """`tokenizer` stands in for the one that `config` names, as a run's own copy does. The rest are `prepare`'s."""

    def open_corpus(config: DataConfig) -> Corpus:
        return prepare(config, tokenizer or _tokenizer_for(config), rules, whole, only)

    if config.task is None:
        return open_corpus(config)
    if whole:
        raise RelposError(f'eval.split = "all" needs a corpus, and {config.source} never ends.')
    if config.task not in TASKS:
        advice = "For a task of your own, import its module first, or name that in the setting `imports`."
        raise RelposError(f"{unknown('task', config.task, TASKS, 'task:')} {advice}")
    if is_in_haystack(config.task):
        haystack = open_corpus(dataclasses.replace(config, source=config.haystack))
        return InHaystack(config.task, config.task_length, haystack, rules=rules.version)
    if config.tokenizer != "bytes":
        raise RelposError(f'{config.source} is in bytes, so data.tokenizer must be "bytes", not {config.tokenizer!r}.')
    if config.prime is not None or config.eos:
        raise RelposError("A task has its own first and last token, so data.prime must be none, and data.eos empty.")
    return Task(config.task, config.task_length, rules=rules.version)


def _tokenizer_for(config: DataConfig) -> Tokenizer:
    if config.bpe_size is None:
        return load_tokenizer(config.tokenizer)
    in_bytes = prepare(dataclasses.replace(config, tokenizer="bytes", prime=None, eos=()), Tokenizer())
    return load_tokenizer(config.tokenizer, train_bpe(in_bytes, config.bpe_size))


def default_task_length(source: object) -> int:
    task = task_in(source)
    return (task in TASKS and TASKS[task].size) or DataConfig.task_length


def announce(dataset: Dataset) -> None:
    """Says how it was split, and what to beware of."""
    log.info("%s", dataset.describe())
    if dataset.fault:
        log.warning("The run keeps the split that it began with, in which %s.", dataset.fault)
    for warning in dataset.warnings:
        log.warning("%s", warning)
