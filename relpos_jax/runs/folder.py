"""Reads and writes a run's folder, and decides whether a config may continue the run in it."""

import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Callable

from etils import epath
from jax.sharding import Mesh

from relpos_jax import distributed, legacy, locks, runtime, sharding, storage
from relpos_jax.arrays import Params
from relpos_jax.config import identity
from relpos_jax.config.layering import Defaults, Settings, flatten, settings_of_a_run
from relpos_jax.config.schema import Checkpoint, RunConfig
from relpos_jax.data.config import RULES
from relpos_jax.data.dataset import Dataset, open_dataset
from relpos_jax.data.tokenizers import Tokenizer, load_tokenizer
from relpos_jax.errors import DamagedError, RelposError, printable
from relpos_jax.model.config import ModelConfig
from relpos_jax.runs import checkpoints, code
from relpos_jax.runs.metrics_log import best_validation, read_metrics
from relpos_jax.runs.provenance import Provenance, Stretch, followed_by
from relpos_jax.scopes import FIXED_ONCE_BEGUN, NAMES_A_RUN

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
_REQUIRED = {"corpus": str, "batches": str, "rules": int, "data.source": str, "data.tokenizer": str, "given": dict}


class RunFolder:
    def __init__(self, workdir: epath.PathLike) -> None:
        self.path = storage.resolve(workdir)
        if re.search("[\\ud800-\\udfff]", str(self.path)):
            raise RelposError(f"Checkpoints need a path that is UTF-8, and {printable(str(self.path))} is not.")
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.results = self.path / "results.csv"
        self.loss_by_position = self.path / "loss_by_position.csv"
        self.loss_by_document = self.path / "loss_by_document.csv"
        self.trained_on = self.path / "trained_on.npz"
        self._provenance = self.path / "provenance.json"
        self._tokenizer = self.path / "tokenizer.json"

    def lock(self) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Keeps other jobs out. It gives a function that raises if one has taken over, as can happen in a bucket."""
        return locks.lock(self.path / ".lock", f"Another job is already running in {self.path}.")

    def newest_step(self) -> int | None:
        """Returns the step of the newest checkpoint, whole or not. It is None until the run has begun."""
        return max(checkpoints.saved_steps(self.checkpoints), default=None)

    def read_config(self) -> RunConfig:
        """Reads config.json. A section or an option that is newer than the run takes its default."""
        stored = self._read()
        try:
            return dataclasses.replace(RunConfig.from_settings(settings_of_a_run(stored)), given=stored["given"])
        except RelposError as error:
            raise RelposError(f"{error} (In the saved settings, {self.config}.)") from None

    def _read(self) -> Settings:
        if not self.config.exists():
            raise RelposError(f"{self.path} is not a run folder: it has no config.json.")
        stored = storage.read_json(self.config)
        storage.check_version(stored, FORMAT_VERSION, self.config)
        stored = legacy.upgraded_config(stored)
        for key, kind in _REQUIRED.items():
            if not isinstance((stored | flatten(stored)).get(key), kind):
                raise DamagedError(f"{self.config} is damaged: it has no {key}.")
        if stored["rules"] not in range(1, RULES + 1):
            raise RelposError(f"{self.path} read its data by the rules of a later release. Upgrade relpos_jax.")
        return stored

    def fingerprint(self) -> str:
        """Returns the fingerprint of the corpus that the run trains on."""
        return self._read()["corpus"]

    def read_provenance(self) -> Provenance | None:
        return Provenance.read(self._provenance)

    def rules(self) -> int:
        """Returns the version of the rules by which the run's source became batches."""
        return self._read()["rules"]

    def defaults(self) -> Defaults:
        """Returns the defaults that the run began with."""
        return Defaults(*legacy.defaults_of_a_run(self.rules()))

    def warn_of_other_code(self, config: RunConfig) -> bool:
        """Warns, and returns true, if the code is known to compute another model than when the run last trained."""
        record = self.read_provenance()
        if has_changed := record is not None and record.stretches[-1].has_other_code(config):
            log.warning("The model's code has changed since %s trained. Its weights run with the new code.", self.path)
        return has_changed

    def write(self, config: RunConfig, dataset: Dataset, step: int, backend: str, program: str | None = None) -> None:
        """Records what the steps after `step` are made with. `program` is the digest of a model that trains."""
        record = self.read_provenance() if step else Provenance([], [], {})
        earlier = record.stretches if record else [Stretch(1, self.read_config().select(NAMES_A_RUN), "", None)]
        software = runtime.describe() | {"backend": backend}
        now = Stretch(step + 1, config.select(NAMES_A_RUN), code.package(), software, program)
        data_notes = [dataset.describe(), *dataset.warnings]
        Provenance(followed_by(earlier, now), data_notes, dataset.files).write(self._provenance)

        if dataset.tokenizer.definition is not None:
            storage.write(self._tokenizer, dataset.tokenizer.definition)
        data = {"corpus": dataset.fingerprint, "batches": dataset.training_fingerprint, "rules": dataset.rules}
        stored = {"format_version": FORMAT_VERSION, **data, **config.to_settings(), "given": config.given}
        storage.write(self.config, json.dumps(stored, indent=2) + "\n")

    def tokenizer(self, name: str) -> Tokenizer:
        """Loads the tokenizer `name`, from the run's own copy if it has one, so that a hub's update changes nothing."""
        if self._tokenizer.exists() and self._read()["data"]["tokenizer"] == name:
            return load_tokenizer(name, self._tokenizer.read_text())
        return load_tokenizer(name)

    def name_of_tokenizer(self, config: RunConfig) -> str:
        """Returns the `data.tokenizer` that gives another run the very same tokenizer."""
        return str(self._tokenizer) if self._tokenizer.exists() else config.data.tokenizer

    def open_dataset(self, config: RunConfig) -> Dataset:
        """Opens the corpus that the run began with, if the source still holds that, or else the source as it is."""
        if self.newest_step() is None:  # A BPE that was trained for an earlier try may be of another source.
            return open_dataset(config.data, None if config.data.bpe_size else self.tokenizer(config.data.tokenizer))
        if config.data.bpe_size and self._read()["data"]["tokenizer"] != config.data.tokenizer:
            return open_dataset(config.data)
        tokenizer = self.tokenizer(config.data.tokenizer)
        record = self.read_provenance()
        is_in_place = config.with_absolute_source().data.sources == self.read_config().data.sources
        files = record.files if record and is_in_place else ()
        as_begun = legacy.open_as_begun(config.data, tokenizer, self.rules(), self.fingerprint(), files)
        return as_begun or open_dataset(config.data, tokenizer)

    def training_data(self, saved: RunConfig) -> Dataset | None:
        """Opens the data that the run trained on. Returns None if that has changed or gone."""
        try:
            dataset = self.open_dataset(saved)
        except RelposError:
            return None
        return dataset if dataset.fingerprint == self.fingerprint() else None

    def with_lengths(self, saved: RunConfig) -> RunConfig:
        """Works out the trained lengths from the data, if config.json has none that can be trusted."""
        is_known = saved.recorded_lengths and not self._read().get("check_lengths")
        dataset = None if is_known else self.training_data(saved)
        return saved.with_lengths_on(dataset) if dataset else saved

    def check_continues(self, config: RunConfig, dataset: Dataset) -> None:
        """Refuses to write `config` over a run that it does not continue, or over somebody else's config.json."""
        if self.newest_step() is None:
            if self.config.exists():
                self._read()
            return
        advice, saved = "Use another workdir for a new run.", self.read_config()
        for difference in identity.differences(saved, config, FIXED_ONCE_BEGUN).values():
            raise RelposError(f"{self.path} holds a run with {difference}. {advice}")
        if self.fingerprint() != dataset.fingerprint and (was := saved.data.tokenizer) != config.data.tokenizer:
            raise RelposError(f"{self.path} holds a run with data.tokenizer = {was}. {advice}")
        self.check_corpus(config, dataset, advice)
        if self._read()["batches"] != dataset.training_fingerprint:
            raise RelposError(
                f"{self.path} holds a run with another data.shuffle, data.random_windows, data.eos or shares. {advice}"
            )

    def check_corpus(self, config: RunConfig, dataset: Dataset, advice: str) -> None:
        if self.fingerprint() != dataset.fingerprint:
            raise RelposError(
                f"The corpus has changed: {config.data.as_set} does not give the tokens that "
                f"{self.path} was trained on. {self._changed_files(dataset)}{advice}"
            )

    def _changed_files(self, dataset: Dataset) -> str:
        """Names the files that differ from the run's list or, if it has none, those that are newer than its config."""
        record, now = self.read_provenance(), dataset.files
        if record and record.files:
            changes = {
                "Gone": [name for name in record.files if name not in now],
                "Changed": [name for name in record.files if now.get(name, record.files[name]) != record.files[name]],
            }
        else:
            written = self.config.stat().mtime
            changes = {"New or changed": [name for name, (_, mtime) in now.items() if mtime // 10**9 >= written]}
        shown = {what: ", ".join(names[:5]) + ", ..." * (len(names) > 5) for what, names in changes.items() if names}
        return printable("".join(f"{what}: {names}. " for what, names in shown.items()))

    def best_step(self) -> int:
        """Returns the step with the lowest validation loss, up to the newest checkpoint. Every host calls it."""
        steps = distributed.on_leader(lambda: checkpoints.saved_steps(self.checkpoints))
        best = distributed.on_leader(lambda: best_validation(read_metrics(self.metrics, max(steps, default=0))))
        if best is None:
            raise RelposError(f"{self.path} has no validation loss yet, so no checkpoint is the best.")
        if best["step"] not in steps:
            raise RelposError(
                f"{self.path} was best at step {best['step']}, which has no checkpoint. "
                "To keep the best one, train with eval.checkpoint = best from the start."
            )
        return int(best["step"])

    def read_weights(self, model: ModelConfig, mesh: Mesh, checkpoint: Checkpoint | int) -> tuple[int, Params]:
        """Returns the step and weights of a whole checkpoint. It changes nothing, so a job may be running."""
        shapes = {"params": sharding.placed_weights(mesh, model)}
        if checkpoint != "newest":
            step = self.best_step() if checkpoint == "best" else checkpoint
            return step, checkpoints.restore(self.checkpoints, step, shapes)["params"]
        step, restored = checkpoints.restore_newest(self.checkpoints, shapes, repair=False)
        if restored is None:
            raise RelposError(f"{self.path} has no checkpoint yet.")
        return step, restored["params"]
