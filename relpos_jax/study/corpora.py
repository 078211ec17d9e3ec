"""The data of a study's variants."""

import functools

from etils import epath

from relpos_jax import legacy
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.config import RULES, DataConfig
from relpos_jax.data.dataset import Dataset, fault_of, open_dataset
from relpos_jax.evaluation import run
from relpos_jax.runs.folder import RunFolder


class Corpora:
    """Opens each corpus once. Keeps an old release's rules if the folder's runs used them and they were not wrong."""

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
        if not run.is_apart(config):
            return self.open(config.data)
        key = (config.data, config.eval.source, config.eval.split)
        if key not in self._apart:
            own = self.open(config.data) if config.train.steps else None
            self._apart[key] = run.open_apart(config, own.tokenizer if own else None, own.rules if own else RULES)
        return self._apart[key]

    @functools.cached_property
    def _earlier_runs(self) -> dict[tuple[int, str], RunFolder]:
        """Holds one run for each corpus that earlier rules prepared, by their version and its fingerprint."""
        paths = sorted(self._runs.iterdir()) if self._runs and self._runs.exists() else []
        folders = [RunFolder(path) for path in paths if path.is_dir() and (path / "config.json").exists()]
        return {(each.rules(), each.fingerprint()): each for each in folders if each.rules() < RULES}

    def _as_begun(self, config: DataConfig) -> Dataset | None:
        """A fingerprint covers the tokenizer's file, and a run has that as the library then wrote it."""
        for key, folder in sorted(self._earlier_runs.items()):
            then = legacy.open_as_begun(config, None if config.bpe_size else folder.tokenizer(config.tokenizer), *key)
            if then and (fault := fault_of(then)):
                self.warnings.append(f"Earlier results on {then.name} were wrong, and are replaced: {fault}.")
            elif then and legacy.has_same_tokens_today(then, config):
                self.warnings.append(f"{then.name} is read as when this study began. A new study may differ in that.")
                return then
        return None
