"""What a study's folder already holds, and whether it may be used again."""

import functools
import logging

import numpy as np
from etils import epath

from relpos_jax import storage
from relpos_jax.bearings import NAMES_A_RUN
from relpos_jax.data import first_rules
from relpos_jax.data.config import DataConfig
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.dataset import Dataset, open_dataset
from relpos_jax.data.prepare import prepare
from relpos_jax.data.tokenizers import load_tokenizer
from relpos_jax.errors import RelposError
from relpos_jax.evaluation import corpora
from relpos_jax.runs import code
from relpos_jax.runs.config import RunConfig
from relpos_jax.runs.folder import RunFolder

log = logging.getLogger(__name__)


def set_aside_if_outdated(folder: RunFolder, config: RunConfig) -> str | None:
    """Moves a run that other code or settings made from runs/ to outdated/, and says why."""
    reason = _why_outdated(folder, config)
    if reason is None:
        return None
    with folder.lock():
        # A move in a bucket can be cut short. While any of the run is left, its records still show it to be outdated.
        place = storage.move_aside(folder.path, folder.path.parent.parent / "outdated", last="*.json")
    return f"{reason}, so it trains again. The old run is in {place}."


def _why_outdated(folder: RunFolder, config: RunConfig) -> str | None:
    """A run's name leaves out the code, and any default, which a user's scheme may have changed."""
    if not folder.config.exists():
        return None
    folder.fingerprint()  # Raises if config.json is damaged, or of a later release.
    try:
        saved = folder.read_config()
    except RelposError:
        return "its saved options no longer fit its scheme"
    record = folder.read_provenance()
    wanted = config.select(NAMES_A_RUN)
    for settings in [saved.select(NAMES_A_RUN), *(each.settings for each in (record.stretches if record else ()))]:
        if differing := [key for key, value in settings.items() if wanted.get(key) != value]:
            return f"it was trained with another {differing[0]}"
    if record is None:
        folder.assume_code(saved)
    elif not record.is_all_by(code.of_model(config.model)):
        return "its scheme's code has changed, or the version of Python that compiles it"
    return None


class Corpora:
    """Opens a study's corpora, by the first release's rules where runs that are there began so, and rightly."""

    def __init__(self, root: epath.Path | None) -> None:
        self._runs = root / "runs" if root else None
        self._opened: dict[DataConfig, Dataset] = {}
        self._apart: dict[tuple[DataConfig, str | None, str], Dataset] = {}
        self.warnings: list[str] = []

    def open(self, config: DataConfig) -> Dataset:
        if config not in self._opened:
            self._opened[config] = self._open(config)
        return self._opened[config]

    def measured_by(self, config: RunConfig) -> Dataset:
        trained_on = self.open(config.data)
        if not corpora.is_apart(config):
            return trained_on
        key = (config.data, config.eval.source, config.eval.split)
        if key not in self._apart:
            self._apart[key] = corpora.open_apart(config, trained_on.tokenizer)
        return self._apart[key]

    @functools.cached_property
    def _old_runs(self) -> dict[str, RunFolder]:
        """One for each corpus that was prepared by the first rules, by its fingerprint."""
        paths = sorted(self._runs.iterdir()) if self._runs and self._runs.exists() else []
        folders = [RunFolder(path) for path in paths if path.is_dir() and (path / "config.json").exists()]
        return {each.fingerprint(): each for each in folders if each.began_by_first_rules()}

    def _open(self, config: DataConfig) -> Dataset:
        may_be_old = self._old_runs and not (config.task or config.splits)
        old = self._as_begun(config) if may_be_old else None
        if old is None:
            return open_dataset(config)
        if fault := first_rules.fault(config):
            self.warnings.append(f"Earlier results on {old.name} were wrong, and are replaced: {fault}.")
            return open_dataset(config)
        current = open_dataset(config)
        if current.fingerprint == old.fingerprint:
            return current
        self.warnings.append(f"{old.name} is prepared as when this study began. A new study would differ in that.")
        return old

    def _as_begun(self, config: DataConfig) -> Corpus | None:
        """The corpus by the first rules, if a run that is here trained on just that."""
        try:
            now = prepare(config, load_tokenizer(config.tokenizer), "first")
            for fingerprint, folder in self._old_runs.items():
                # A fingerprint covers the tokenizer's file, and the run has that as the library then wrote it.
                then = prepare(config, folder.tokenizer(config.tokenizer), "first")
                if then.fingerprint == fingerprint and _same_tokens(then, now):
                    return then
        except RelposError as error:
            log.debug("The first rules do not open %s: %s", config.source, error)
        return None


def _same_tokens(a: Corpus, b: Corpus) -> bool:
    return all(np.array_equal(a.splits[name].tokens, b.splits[name].tokens) for name in a.splits)
