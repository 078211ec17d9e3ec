"""A run's folder: what is in it, and whether a config may continue it."""

import contextlib
import dataclasses
import json
import re

from etils import epath
from jax.sharding import Mesh

from relpos_jax import mesh as meshes
from relpos_jax import storage
from relpos_jax.arrays import Params
from relpos_jax.data import first_rules
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.dataset import Dataset, open_dataset
from relpos_jax.data.prepare import prepare
from relpos_jax.data.tokenizers import Tokenizer, load_tokenizer
from relpos_jax.errors import DamagedError, RelposError, printable
from relpos_jax.model.config import ModelConfig
from relpos_jax.runs import checkpoints, code, hosts, identity
from relpos_jax.runs.config import RunConfig
from relpos_jax.runs.metrics_log import best_validation, read_metrics
from relpos_jax.runs.provenance import Provenance, Stretch, followed_by
from relpos_jax.runs.sections import Checkpoint
from relpos_jax.runs.settings import Settings, of_a_run

FORMAT_VERSION = 1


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
        self._provenance = self.path / "provenance.json"
        self._tokenizer = self.path / "tokenizer.json"

    def lock(self) -> contextlib.AbstractContextManager[None]:
        return storage.lock(self.path / ".lock", f"Another job is already running in {self.path}.")

    def newest_step(self) -> int | None:
        """Of the checkpoints, whole or not."""
        return max(checkpoints.saved_steps(self.checkpoints), default=None)

    def read_config(self) -> RunConfig:
        """A section or an option that is newer than the run takes its default."""
        stored = self._read()
        try:
            return RunConfig.from_settings(of_a_run(stored))
        except RelposError as error:
            raise RelposError(f"{error} (In the saved settings, {self.config}.)") from None

    def _read(self) -> Settings:
        if not self.config.exists():
            raise RelposError(f"{self.path} is not a run folder: it has no config.json.")
        stored = storage.read_json(self.config)
        storage.check_version(stored, FORMAT_VERSION, self.config)
        if not isinstance(stored.get("corpus"), str):
            raise DamagedError(f"{self.config} is damaged: it has no fingerprint of a corpus.")
        return stored

    def fingerprint(self) -> str:
        """Of the corpus that the run trains on."""
        return self._read()["corpus"]

    def read_provenance(self) -> Provenance | None:
        return Provenance.read(self._provenance)

    def began_by_first_rules(self) -> bool:
        record = self.read_provenance()
        return record is None or record.by_first_rules

    def has_other_code(self, config: RunConfig) -> bool:
        """Whether its scheme's code is known to have changed since the run last trained."""
        record = self.read_provenance()
        return record is not None and record.stretches[-1].code != code.of_model(config.model)

    def assume_code(self, saved: RunConfig) -> None:
        """Gives a run with no record today's code for its own, so that any later change is seen."""
        if code.of_model(saved.model) != code.BUILT_IN:
            Provenance([Stretch.assumed(saved)], [], by_first_rules=True).write(self._provenance)

    def write(self, config: RunConfig, dataset: Dataset, step: int, backend: str) -> None:
        """Records what the steps after `step` are made with."""
        stretches = []
        if step:
            record = self.read_provenance()
            stretches = record.stretches if record else [Stretch.assumed(self.read_config())]
        stretches = followed_by(stretches, Stretch.now(config, step + 1, backend))
        Provenance(stretches, [dataset.describe(), *dataset.warnings], dataset.by_first_rules).write(self._provenance)

        if dataset.tokenizer.definition is not None:
            storage.write(self._tokenizer, dataset.tokenizer.definition)
        stored = {"format_version": FORMAT_VERSION, "corpus": dataset.fingerprint, **config.to_settings()}
        storage.write(self.config, json.dumps(stored, indent=2) + "\n")

    def tokenizer(self, name: str) -> Tokenizer:
        """The tokenizer `name`: the run's own copy if it has that one, so that a hub's update changes nothing."""
        if self._tokenizer.exists() and self._read()["data"]["tokenizer"] == name:
            return load_tokenizer(name, self._tokenizer.read_text())
        return load_tokenizer(name)

    def name_of_tokenizer(self, config: RunConfig) -> str:
        """By which another run gets the very same one."""
        return str(self._tokenizer) if self._tokenizer.exists() else config.data.tokenizer

    def open_dataset(self, config: RunConfig) -> Dataset:
        """By the first release's rules, if those and not today's give the corpus that the run began with."""
        tokenizer = self.tokenizer(config.data.tokenizer)
        if config.data.task or config.data.splits or self.newest_step() is None or not self.began_by_first_rules():
            return open_dataset(config.data, tokenizer)
        with contextlib.suppress(RelposError):
            old = prepare(config.data, tokenizer, "first")
            if old.fingerprint == self.fingerprint():
                return _with_any_fault(old, config)
        return open_dataset(config.data, tokenizer)

    def check_continues(self, config: RunConfig, dataset: Dataset) -> None:
        """Refuses to write `config` over a run that it does not continue, or over somebody else's config.json."""
        if self.newest_step() is None:
            if self.config.exists():
                self._read()
            return
        advice = "Use another workdir for a new run."
        if difference := identity.fixed_difference(self.read_config(), config):
            raise RelposError(f"{self.path} holds a run with {difference}. {advice}")
        self.check_corpus(config, dataset, advice)

    def check_corpus(self, config: RunConfig, dataset: Dataset, advice: str) -> None:
        trained_on = self.fingerprint()
        if trained_on != dataset.fingerprint:
            raise RelposError(
                f"The corpus has changed: {self.path} was trained on data with the fingerprint {trained_on[:12]}, "
                f"and data.source = {config.data.source} now gives {dataset.fingerprint[:12]}. {advice}"
            )

    def best_step(self) -> int:
        """Of the lowest validation loss, up to the newest checkpoint."""
        steps = checkpoints.saved_steps(self.checkpoints)
        rows = [row for row in read_metrics(self.metrics) if row["step"] <= max(steps, default=0)]
        best = best_validation(rows)
        if best is None:
            raise RelposError(f"{self.path} has no validation loss yet, so no checkpoint is the best.")
        if best["step"] not in steps:
            raise RelposError(
                f"{self.path} was best at step {best['step']}, which has no checkpoint. "
                "To keep the best one, train with eval.checkpoint = best from the start."
            )
        return int(best["step"])

    def read_weights(self, model: ModelConfig, mesh: Mesh, checkpoint: Checkpoint = "newest") -> tuple[int, Params]:
        """The step and weights of a whole checkpoint. It changes nothing, so a job may be running."""
        shapes = {"params": meshes.placed_weights(mesh, model)}
        if checkpoint == "best":
            step = hosts.on_leader(self.best_step)
            return step, checkpoints.restore(self.checkpoints, step, shapes)["params"]
        found = checkpoints.restore_newest(self.checkpoints, shapes, repair=False)
        if found is None:
            raise RelposError(f"{self.path} has no checkpoint yet.")
        step, restored = found
        return step, restored["params"]


def _with_any_fault(corpus: Corpus, config: RunConfig) -> Corpus:
    fault = first_rules.fault(config.data)
    if fault is None:
        return corpus
    warning = f"The run keeps the split that it began with, in which {fault}. For right results, train a new run."
    return dataclasses.replace(corpus, warnings=(*corpus.warnings, warning))
