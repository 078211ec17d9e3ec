"""Decides whether a run in a study's folder is the one that today's code and settings would train.

checked.json, format 2, holds the run's `Identity`, what `steps_past` gave, and the `failure` of a run that failed.
"""

import contextlib
import hashlib
import json
from typing import NamedTuple, Self

import numpy as np

from relpos_jax import distributed, runtime, storage
from relpos_jax.arrays import chosen_precision
from relpos_jax.attention.dispatch import ruled_out
from relpos_jax.config import identity
from relpos_jax.config.layering import Settings
from relpos_jax.config.schema import RunConfig
from relpos_jax.errors import DamagedError, RelposError
from relpos_jax.runs import code
from relpos_jax.runs.folder import RunFolder
from relpos_jax.scopes import NAMES_A_RUN
from relpos_jax.study import legacy
from relpos_jax.study.plan import Variant
from relpos_jax.training.optimizer import learning_rate
from relpos_jax.training.replay import repeats
from relpos_jax.training.state import mesh_of_a_run
from relpos_jax.training.step import program_of_a_run

FORMAT_VERSION = 2


class Identity(NamedTuple):
    """A run is known by this, beside its name.

    Attributes:
        code: A digest of all that can change the program but the user's code: this package, the libraries, the
            devices, the kernels that may run, and the settings that choose among them.
        program: A digest of the traced programs of its real training step and of its first weights.
        rates: A sample of its schedule.
        batches: A digest of its middle batch and its last.
    """

    code: str
    program: str
    rates: list[float]
    batches: str

    @classmethod
    def of(cls, run: Variant) -> Self:
        config, train = run.config, run.config.train
        program = program_of_a_run(config)  # Tracing it runs the self-tests that `ruled_out` reports.
        where = runtime.__file__  # An accelerator's compiled kernel holds the path of its source.
        mesh = mesh_of_a_run(config)
        devices = mesh.devices.shape, mesh.devices.flat[0].device_kind, chosen_precision()
        surroundings = [code.package(), where, devices, ruled_out(), identity.how_it_computes(config)]
        steps, batches = np.unique(np.linspace(0, train.steps - 1, 32).astype(int)).tolist(), hashlib.sha256()
        for step in (steps[len(steps) // 2], steps[-1]):
            rows = np.arange(train.batch_size)
            batch = run.dataset.training_batch(train.seed, step, rows, train.batch_size, train.step_length)
            for x in (batch.inputs, batch.targets, batch.scored, np.diff(batch.document_ids, axis=1) != 0):
                batches.update(x.astype("<i4").tobytes())
        rates = [learning_rate(train, step) for step in steps]
        return cls(storage.digest(surroundings)[:20], program, rates, batches.hexdigest())

    def is_in(self, record: Settings) -> bool:
        return self._asdict().items() <= record.items()


def read_record(folder: RunFolder) -> Settings:
    """Returns the run's checked.json, or nothing if that is missing or damaged."""
    with contextlib.suppress(FileNotFoundError, DamagedError):
        record = storage.read_json(folder.path / "checked.json")
        storage.check_version(record, FORMAT_VERSION, folder.path / "checked.json")
        return record if record.keys() >= {"code", "rates", "batches"} else {}
    return {}


def write_record(folder: RunFolder, record: Settings) -> Settings:
    text = json.dumps({"format_version": FORMAT_VERSION} | record)
    distributed.on_leader(lambda: storage.write(folder.path / "checked.json", text))
    return record


def why_outdated(folder: RunFolder, run: Variant, now: Identity, record: Settings) -> str | None:
    """Says why the run in the folder must train again, if it must. It changes nothing, and every host calls it."""
    if reason := distributed.on_leader(lambda: _other_settings(folder, run.config)):
        return reason
    if distributed.on_leader(folder.newest_step) is None or now.is_in(record):
        return None
    if record and (record["batches"] != now.batches or not np.allclose(record["rates"], now.rates, 1e-6, 0)):
        return "its batches or its schedule have changed"
    if record.get("code") == now.code:
        return "your code has changed what it computes"
    if "program" in record:
        is_kept = repeats(folder, run.config, run.dataset, record, is_last_step_known=record["program"] == now.program)
    else:
        is_kept = legacy.repeats_what_it_stored(folder, run.config, run.dataset, record)
    return None if is_kept else "today's code does not repeat its steps"


def _other_settings(folder: RunFolder, config: RunConfig) -> str | None:
    """Finds a difference that a run's name does not show, such as a default that an edit has changed."""
    if not folder.config.exists():
        return None
    folder.fingerprint()  # Raises if config.json is damaged, or of a later release.
    try:
        saved = folder.read_config()
    except RelposError:
        return "its saved options no longer fit its scheme"
    provenance, wanted = folder.read_provenance(), config.select(NAMES_A_RUN)
    stretches = provenance.stretches if provenance else []
    for settings in [saved.select(NAMES_A_RUN), *(each.settings for each in stretches)]:
        if differing := [key for key, value in settings.items() if wanted.get(key) != value]:
            return f"it was trained with another {differing[0]}"
    if identity.how_it_picks_the_best(config) not in ({}, identity.how_it_picks_the_best(saved)):
        return "it did not keep the checkpoint that is best by this validation"
    return None
