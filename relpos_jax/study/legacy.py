"""Goes on with a study that an earlier release began: on its splits, with its defaults, and by its records."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from etils import epath

from relpos_jax import distributed, legacy, tables
from relpos_jax.config.layering import Defaults, Settings
from relpos_jax.config.schema import EvalConfig, RunConfig
from relpos_jax.data.config import RULES, DataConfig
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.dataset import Dataset, fault_of, open_dataset
from relpos_jax.data.tasks import Task
from relpos_jax.errors import RelposError
from relpos_jax.evaluation.measuring import Measurer
from relpos_jax.evaluation.results import Key
from relpos_jax.evaluation.run import make_evaluator
from relpos_jax.runs.folder import RunFolder
from relpos_jax.training.replay import agree, repeats

Planned = TypeVar("Planned")


def plan_as_begun(
    root: epath.Path | None, plan: Callable[[Callable[[DataConfig], Dataset]], tuple[Planned, set[str]]]
) -> tuple[Planned, list[str]]:
    """Plans a study on today's corpora, unless it needs a stored run that earlier data rules prepared.

    Args:
        plan: Plans the study with a function that opens its corpora, and names the runs that it needs.

    Returns:
        The plan, and warnings about the earlier rules.
    """
    paths = sorted((root / "runs").iterdir()) if root and (root / "runs").exists() else []
    stored = {path.name: RunFolder(path) for path in paths if path.is_dir() and (path / "config.json").exists()}
    earlier = {(each.rules(), each.fingerprint()): each for each in stored.values() if each.rules() < RULES}
    warnings, kept = [], []

    def open_as_begun(config: DataConfig) -> Dataset:
        """Keeps an old release's split if the folder's runs used it and it was not wrong."""
        for key, folder in sorted(earlier.items()):
            # A fingerprint covers the tokenizer's file, and a run has that as the library then wrote it.
            then = legacy.open_as_begun(config, None if config.bpe_size else folder.tokenizer(config.tokenizer), *key)
            if then and (fault := fault_of(then)):
                warnings.append(f"Earlier results on {then.name} were wrong, and are replaced: {fault}.")
            elif then and legacy.has_same_tokens_today(then, config):
                warnings.append(f"{then.name} is read as when this study began. A new study may differ in that.")
                kept.append(then)
                return then
        return open_dataset(config)

    as_begun, needed = plan(open_as_begun)
    if kept:
        with contextlib.suppress(RelposError):  # Today's rules may refuse a source that earlier ones read.
            afresh, names = plan(open_dataset)
            if needed & stored.keys() <= names:
                return afresh, []
    return as_begun, warnings


def config_as_begun(config: RunConfig, resolve: Callable[..., RunConfig], dataset: Dataset) -> RunConfig:
    """Returns the config of a variant that trains on `dataset`, with the defaults that went with its data rules."""
    if isinstance(dataset, Corpus) and dataset.rules < 3:
        return resolve(defaults=Defaults(legacy.FIRST_DEFAULTS, without=("per_document",)))
    if isinstance(dataset, Task) and dataset.rules < RULES:
        # A single run may go on with answers cut off from their prompts, but no study.
        cut = config.train.segment_length, config.train.segments_per_step
        Task.check_segments(dataset, config.model, *cut)
    return config


def repeats_what_it_stored(folder: RunFolder, config: RunConfig, dataset: Dataset, record: Settings) -> bool:
    """Returns whether today's code repeats the first steps and a score of a run that has no record of its program.

    The score stands in for the steps past the last checkpoint. It is one that the run's saved settings gave.
    """
    if not repeats(folder, config, dataset, record, is_last_step_known=True):
        return False
    saved, wanted = folder.read_config().eval, {"corpus": dataset.fingerprint[:12], "step": folder.newest_step()}
    tokens = saved.max_tokens or legacy.FIRST_MAX_TOKENS
    unchanged: dict[str, Settings] = {
        "": {},
        f"eval.max_tokens={tokens}": {"max_tokens": tokens},
        f"eval.problems={saved.problems}": {"problems": saved.problems},
    }
    rows = distributed.on_leader(lambda: tables.read(folder.results, Key._fields))
    for row in () if config.model.follows_the_length else reversed(rows):
        is_plain = wanted.items() <= row.items() and row["changes"] in unchanged
        is_as_today = row["protocol"] == "chunked" or row.get("protocol_version") == 3
        if is_plain and is_as_today and row["metric"] in ("bits_per_byte", "token_accuracy") and row["value"]:
            then = config.replaced(eval=vars(EvalConfig(split=row["split"], **unchanged[row["changes"]])))
            found = Measurer(folder, then).results(make_evaluator(then, dataset), row["protocol"], row["length"])
            (now,) = found.where({"metric": row["metric"]}).rows
            is_of_other_text = now["tokens"] != row["tokens"]  # Then it shows nothing.
            return is_of_other_text or agree(config, [now["value"]], [row["value"]])
    return True
