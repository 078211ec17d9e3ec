"""Opens whatever `data.source` names."""

import dataclasses
import logging
from collections.abc import Collection

from relpos_jax.data.bpe import train_bpe
from relpos_jax.data.config import SPLITS, DataConfig, SplitFiles, task_in
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.documents import settings_read
from relpos_jax.data.mixture import Ingredient, Mixture
from relpos_jax.data.prepared import prepare
from relpos_jax.data.rules import TODAYS_RULES, Rules
from relpos_jax.data.sources import NAMED, find_source
from relpos_jax.data.tasks import TASKS, Task
from relpos_jax.data.tasks.haystack import InHaystack
from relpos_jax.data.tasks.registry import is_in_haystack
from relpos_jax.data.text_source import TextSource
from relpos_jax.data.tokenizers import Tokenizer, load_tokenizer
from relpos_jax.errors import RelposError, printable, unknown

log = logging.getLogger(__name__)

Dataset = Corpus | Task | Mixture

_FILES_OF_A_SETTING = {
    "text_field": "JSON Lines, Parquet, and CSV or TSV that is not read raw",
    "encoding": "plain text, CSV, TSV and, unless it is raw, JSON Lines",
    "dtype": "token files",
}


def open_dataset(
    config: DataConfig,
    tokenizer: Tokenizer | None = None,
    rules: Rules = TODAYS_RULES,
    whole: bool = False,
    only: Collection[str] | None = None,
) -> Dataset:
    """Opens a corpus, a mixture or a task.

    Args:
        tokenizer: It stands in for the one that `config` names, as a run's own copy does.
        whole: Whether to make the one split "all" of the source.
        only: The names of the files to read, where a source has others too.
    """

    def open_corpus(config: DataConfig, tokenizer: Tokenizer | None, only: Collection[str] | None) -> Corpus:
        tokenizer = rules.tokenizer(config, tokenizer or tokenizer_for(config))
        if outside := [each for each in tokenizer.ends.stops if each >= tokenizer.vocab_size]:
            raise RelposError(f"data.eos has {outside[0]}, but the tokenizer has {tokenizer.vocab_size} ids.")
        if (found := rules.find(config, whole, only)).has_tokens:
            corpus = rules.open_shards(config, found, tokenizer)
        else:
            corpus = prepare(TextSource(config, found, tokenizer, rules))
        return dataclasses.replace(
            corpus,
            warnings=tuple(printable(f"{corpus.name}: {each}") for each in corpus.warnings),
            rules=rules.version,
            shuffles=config.shuffle and len(next(iter(corpus.splits.values())).ends) > 1,
            random_windows=config.random_windows,
        )

    if config.mixture:
        shared, total, parts = tokenizer or tokenizer_for(config), sum(share for _, share in config.mixture), []
        for i, (source, share) in enumerate(config.mixture):
            own = only and [name.partition("/")[2] for name in only if name.startswith(f"{i}/")]
            parts.append(
                Ingredient(source, round(share / total, 12), open_corpus(config.of_source(source), shared, own))
            )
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
        return rules.task(InHaystack(config.task, config.task_length, haystack))
    if config.tokenizer != "bytes":
        raise RelposError(f'{config.source} is in bytes, so data.tokenizer must be "bytes", not {config.tokenizer!r}.')
    if config.eos:
        raise RelposError("A newline ends each problem of a task, so data.eos must be empty.")
    return rules.task(Task(config.task, config.task_length, prime=config.prime))


def tokenizer_for(config: DataConfig) -> Tokenizer:
    if config.bpe_size is None:
        return load_tokenizer(config.tokenizer)
    sources = {dataclasses.replace(each, prime=None): TODAYS_RULES.find(each) for each in config.by_source}
    if any(found.has_tokens for found in sources.values()):
        raise RelposError(f"{config.tokenizer} trains on text. For token files, name the tokenizer that made them.")
    in_bytes = [prepare(TextSource(each, found, Tokenizer())) for each, found in sources.items()]
    return load_tokenizer(config.tokenizer, train_bpe(in_bytes, config.bpe_size))


def refuse_idle_settings(config: DataConfig, also: str | None = None) -> None:
    """Refuses a setting about files that has no say in any file of the config's sources, or of `also`."""
    idle = [name for name in _FILES_OF_A_SETTING if getattr(config, name) != getattr(DataConfig, name)]
    if isinstance(config.splits, SplitFiles) and config.task and not is_in_haystack(config.task):
        raise RelposError(f"data.splits has no effect on {config.source}, which has no files.")
    for each in [*config.by_source, *([config.of_source(also)] if also else [])]:
        if each.task and is_in_haystack(each.task):
            each = dataclasses.replace(each, source=each.haystack)
        if idle and not each.task:
            found = find_source(each, whole=True)
            used = {"dtype"} if found.has_tokens else {x for file in found.files for x in settings_read(file, each)}
            idle = [name for name in idle if name not in used]
    if idle:
        names = " or ".join(filter(None, [*config.sources, also]))
        raise RelposError(
            f"data.{idle[0]} = {getattr(config, idle[0])} has no effect on {names}. "
            f"It is for {_FILES_OF_A_SETTING[idle[0]]}. The ending of a file's name gives its format."
        )


def check_vocabulary(dataset: Dataset, vocab_size: int) -> None:
    """Refuses data that has an id for which the model has no row. A tokenizer may have added tokens beyond those."""
    tokenizer = dataset.tokenizer
    if vocab_size >= tokenizer.vocab_size:
        return
    if vocab_size < tokenizer.ordinary_size or max(tokenizer.ends.start, tokenizer.ends.end or 0) >= vocab_size:
        raise RelposError(f"model.vocab_size is {vocab_size}, but the tokenizer has {tokenizer.vocab_size} ids.")
    for *_, part in parts_of(dataset):
        corpus = part.haystack if isinstance(part, InHaystack) else part
        for split in corpus.splits.values() if isinstance(corpus, Corpus) else ():
            if (highest := split.highest_id()) >= vocab_size:
                raise RelposError(
                    f"{corpus.name} has the token {tokenizer.decode([highest])!r}, whose id is {highest}, but "
                    f"model.vocab_size is {vocab_size}. Remove that token from the data."
                )


def given_splits(config: DataConfig) -> set[str]:
    """Returns the splits that the source comes with: as a task, as a corpus that we know, or by its files' names."""
    if config.source in NAMED or config.task:
        return set(SPLITS)
    try:
        return {file.split for file in find_source(config).files if file.split}
    except RelposError:
        return set()


def parts_of(dataset: Dataset) -> list[tuple[str | None, float, Corpus | Task]]:
    """Returns each part that is validated and scored on its own, as its name in `data.mixture`, its share and data."""
    return list(dataset.parts) if isinstance(dataset, Mixture) else [(None, 1.0, dataset)]


def fault_of(dataset: Dataset) -> str | None:
    """Says what was wrong with the earlier rules by which the data was opened, if anything was."""
    return next((part.fault for *_, part in parts_of(dataset) if part.fault), None)


def default_task_length(source: object) -> int:
    task = task_in(source)
    return (task in TASKS and TASKS[task].size) or DataConfig.task_length


def announce(dataset: Dataset) -> None:
    """Logs how the data was split, and what to beware of."""
    log.info("%s", dataset.describe())
    if fault := fault_of(dataset):
        log.warning("The run keeps the batches that it began with, in which %s.", fault)
    for warning in dataset.warnings:
        log.warning("%s", warning)
