"""Opens whatever `data.source` names."""

from relpos_jax.data.config import DataConfig
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.prepare import prepare
from relpos_jax.data.tasks import TASKS, Task
from relpos_jax.data.tokenizers import Tokenizer, load_tokenizer
from relpos_jax.errors import RelposError, unknown

Dataset = Corpus | Task


def open_dataset(config: DataConfig, tokenizer: Tokenizer | None = None) -> Dataset:
    """`tokenizer` stands in for the one that `config` names, as a run's own copy does."""
    if config.task is None:
        tokenizer = tokenizer or load_tokenizer(config.tokenizer)
        return Corpus.open(config.source, prepare(config, tokenizer), tokenizer)
    if config.task not in TASKS:
        raise unknown("task", config.task, TASKS, "task:")
    if config.tokenizer != "bytes":
        raise RelposError(f'Tasks are read as bytes, so data.tokenizer must be "bytes", not {config.tokenizer!r}.')
    return Task(config.task, config.task_length)
