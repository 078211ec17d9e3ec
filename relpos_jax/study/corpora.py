"""The data of a study's variants."""

from relpos_jax.config.resolve import refuse_idle_data_settings
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.config import DataConfig
from relpos_jax.data.dataset import Dataset, open_dataset
from relpos_jax.evaluation import run
from relpos_jax.study.variants import Study


class Corpora:
    """Opens each corpus once. study/legacy.py overrides its methods for a study that an earlier release began."""

    def __init__(self) -> None:
        self._opened: dict[DataConfig, Dataset] = {}
        self._apart: dict[tuple[DataConfig, str | None, str], Dataset] = {}
        self.warnings: list[str] = []

    def config(self, study: Study, name: str) -> RunConfig:
        return study.config(name)

    def check(self, config: RunConfig, dataset: Dataset) -> None:
        refuse_idle_data_settings(config, None)

    def open(self, config: DataConfig) -> Dataset:
        if config not in self._opened:
            self._opened[config] = self._open(config)
        return self._opened[config]

    def measured_by(self, config: RunConfig, own: Dataset | None) -> Dataset:
        """Opens the data that `config.eval` asks for. `own` is the training data, whose tokenizer it takes."""
        if not run.is_apart(config):
            return self.open(config.data)
        key = (config.data, config.eval.source, config.eval.split)
        if key not in self._apart:
            self._apart[key] = self._open_apart(config, own)
        return self._apart[key]

    def _open(self, config: DataConfig) -> Dataset:
        return open_dataset(config)

    def _open_apart(self, config: RunConfig, own: Dataset | None) -> Dataset:
        return run.open_apart(config, own.tokenizer if own else None)
