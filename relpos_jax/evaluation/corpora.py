"""The dataset that a run is measured on, when that is not the one that it trained on."""

import dataclasses

from relpos_jax.data.dataset import Dataset, open_dataset
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.runs.config import RunConfig


def is_apart(config: RunConfig) -> bool:
    """Whether `config.eval` asks for anything but a split of `config.data`."""
    return config.eval.source is not None or config.eval.split == "all"


def open_apart(config: RunConfig, tokenizer: Tokenizer) -> Dataset:
    data = config.data
    if config.eval.source is not None:
        data = dataclasses.replace(
            data, source=config.eval.source, splits=data.splits if data.splits == "hash" else None
        )
    return open_dataset(data, tokenizer, "whole" if config.eval.split == "all" else "split")


def warnings_for(measured_on: Dataset, split: str, trained_on: Dataset | None) -> list[str]:
    """What a user could mistake about scoring this split of another corpus. `trained_on` is None if it is gone."""
    is_the_same = trained_on is not None and trained_on.fingerprint == measured_on.fingerprint
    if is_the_same or not measured_on.files:  # A task has none.
        return []
    name, scored = measured_on.name, measured_on.splits[split]
    warnings = []
    if not any(measured_on.files.values()):
        share = len(scored) / sum(map(len, measured_on.splits.values()))
        warnings.append(f"Only the {split} split of {name} is scored, {share:.0%} of it. eval.split=all scores it all.")

    if trained_on is None:
        warnings.append(f"The training corpus is not at hand, so {name} was not checked for text that was trained on.")
    elif shared := [path for path in measured_on.files if trained_on.files.get(path, "absent") in (None, "train")]:
        warnings.append(f"{name} shares {len(shared):,} files with the training source, so may hold trained text.")
    if trained_on is not None and trained_on.files and (copies := scored.count_copies_in(trained_on.splits["train"])):
        warnings.append(f"{copies:,} of the {len(scored.ends):,} documents scored in {name} were trained on.")
    return warnings
