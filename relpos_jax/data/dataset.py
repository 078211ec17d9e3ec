"""Opens whatever `data.source` names."""

import dataclasses
import logging
from collections.abc import Collection

from relpos_jax.data.bpe import train_bpe
from relpos_jax.data.config import SPLITS, DataConfig, task_in
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.mixture import Mixture, Part
from relpos_jax.data.prepare import TODAYS_RULES, Rules, prepare
from relpos_jax.data.shards.source import find_shards, open_shards
from relpos_jax.data.sources import NAMED, find_source
from relpos_jax.data.tasks import TASKS, Task
from relpos_jax.data.tasks.haystack import InHaystack
from relpos_jax.data.tasks.registry import is_in_haystack
from relpos_jax.data.tokenizers import Tokenizer, load_tokenizer
from relpos_jax.errors import RelposError, unknown

log = logging.getLogger(__name__)

Dataset = Corpus | Task | Mixture


def open_dataset(
    config: DataConfig,
    tokenizer: Tokenizer | None = None,
    rules: Rules = TODAYS_RULES,
    whole: bool = False,
    only: Collection[str] | None = None,
) -> Dataset:
    """`tokenizer` stands in for the one that `config` names, as a run's own copy does. The rest are `prepare`'s."""

    def open_corpus(config: DataConfig, tokenizer: Tokenizer | None, only: Collection[str] | None) -> Corpus:
        shards = find_shards(config, whole, only) if rules.reads_shards else []
        tokenizer = tokenizer or tokenizer_for(config)
        corpus = open_shards(config, shards, tokenizer) if shards else prepare(config, tokenizer, rules, whole, only)
        return dataclasses.replace(corpus, random_windows=config.random_windows)

    if config.mixture:
        shared, total, parts = tokenizer or tokenizer_for(config), sum(share for _, share in config.mixture), []
        for i, (source, share) in enumerate(config.mixture):
            own = only and [name.partition("/")[2] for name in only if name.startswith(f"{i}/")]
            parts.append(Part(source, round(share / total, 12), open_corpus(config.of_source(source), shared, own)))
        return Mixture(tuple(parts))
    if config.task is None:
        return open_corpus(config, tokenizer, only)
    if whole:
        raise RelposError(f'eval.split = "all" needs a corpus, and {config.source} never ends.')
    if config.task not in TASKS:
        advice = "For a task of your own, import its module first, or name that in the setting `imports`."
        raise RelposError(f"{unknown('task', config.task, TASKS, 'task:')} {advice}")
    if is_in_haystack(config.task):
        haystack = open_corpus(dataclasses.replace(config, source=config.haystack), tokenizer, only)
        if "test" not in haystack.splits:
            raise RelposError(f"data.haystack needs a test split, and {haystack.name} has none.")
        return InHaystack(config.task, config.task_length, haystack, rules=rules.version)
    if config.tokenizer != "bytes":
        raise RelposError(f'{config.source} is in bytes, so data.tokenizer must be "bytes", not {config.tokenizer!r}.')
    if config.eos:
        raise RelposError("A newline ends each problem of a task, so data.eos must be empty.")
    return Task(config.task, config.task_length, rules=rules.version, prime=config.prime)


def tokenizer_for(config: DataConfig) -> Tokenizer:
    if config.bpe_size is None:
        return load_tokenizer(config.tokenizer)
    sources = [config.of_source(each) for each in config.sources] if config.mixture else [config]
    if any(map(find_shards, sources)):
        raise RelposError(f"{config.tokenizer} trains on text. For token files, name the tokenizer that made them.")
    in_bytes = [prepare(dataclasses.replace(x, tokenizer="bytes", prime=None, eos=()), Tokenizer()) for x in sources]
    return load_tokenizer(config.tokenizer, train_bpe(in_bytes, config.bpe_size))


def given_splits(config: DataConfig) -> set[str]:
    """Those that the source comes with, as a task, a corpus that we know by name, or by its files' names."""
    if config.source in NAMED or config.task:
        return set(SPLITS)
    try:
        return {file.split for file in find_shards(config) or find_source(config).files if file.split}
    except RelposError:
        return set()


def parts_of(dataset: Dataset) -> list[tuple[str | None, float, Corpus | Task]]:
    """What is validated and scored on its own: the source in `data.mixture`, its share, and its data."""
    return list(dataset.parts) if isinstance(dataset, Mixture) else [(None, 1.0, dataset)]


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
