"""Opens each of a study's corpora once, by earlier rules where runs that are there began so, and rightly."""

import contextlib
import functools

import numpy as np
from etils import epath

from relpos_jax.data.config import DataConfig
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.dataset import Dataset, open_by_earlier_rules, open_dataset
from relpos_jax.errors import RelposError
from relpos_jax.evaluation import corpora
from relpos_jax.runs.config import RunConfig
from relpos_jax.runs.folder import RunFolder


class Corpora:
    def __init__(self, root: epath.Path | None) -> None:
        self._runs = root / "runs" if root else None
        self._opened: dict[DataConfig, Dataset] = {}
        self._apart: dict[tuple[DataConfig, str | None, str], Dataset] = {}
        self.warnings: list[str] = []

    def open(self, config: DataConfig) -> Dataset:
        if config not in self._opened:
            self._opened[config] = self._as_begun(config) or open_dataset(config)
        return self._opened[config]

    def measured_by(self, config: RunConfig) -> Dataset:
        if not corpora.is_apart(config):
            return self.open(config.data)
        key = (config.data, config.eval.source, config.eval.split)
        if key not in self._apart:
            tokenizer = self.open(config.data).tokenizer if config.train.steps else None
            self._apart[key] = corpora.open_apart(config, tokenizer)
        return self._apart[key]

    @functools.cached_property
    def _earlier_runs(self) -> dict[str, RunFolder]:
        """One for each corpus that was prepared by earlier rules, by its fingerprint."""
        paths = sorted(self._runs.iterdir()) if self._runs and self._runs.exists() else []
        folders = [RunFolder(path) for path in paths if path.is_dir() and (path / "config.json").exists()]
        return {each.fingerprint(): each for each in folders if each.began_by_earlier_rules()}

    def _as_begun(self, config: DataConfig) -> Dataset | None:
        """A fingerprint covers the tokenizer's file, and a run has that as the library then wrote it."""
        for fingerprint, folder in self._earlier_runs.items():
            then = open_by_earlier_rules(config, folder.tokenizer(config.tokenizer), [fingerprint])
            if then and then.fault:
                self.warnings.append(f"Earlier results on {then.name} were wrong, and are replaced: {then.fault}.")
            elif then and _has_todays_tokens(then, config):
                self.warnings.append(f"{then.name} is read as when this study began. A new study may differ in that.")
                return then
        return None


def _has_todays_tokens(then: Dataset, config: DataConfig) -> bool:
    with contextlib.suppress(RelposError):
        now = open_dataset(config, rules=then.rules)
        if isinstance(then, Corpus) and isinstance(now, Corpus):
            return all(np.array_equal(then.splits[name].tokens, now.splits[name].tokens) for name in then.splits)
        return True
    return False
