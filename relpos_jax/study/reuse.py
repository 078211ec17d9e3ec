"""Decides whether a run in a study's folder is the one that today's code and settings would train.

checked.json, format 2, holds the run's `Identity`, and in `steps` what `replay` gave from the checkpoint `from_step`.
Format 1 has no `program`, and its `steps` start from the first weights.
"""

import contextlib
import functools
import hashlib
import json
import re
from typing import NamedTuple, Self

import numpy as np

from relpos_jax import distributed, runtime, storage, tables
from relpos_jax.attention.kernels import results_in_force
from relpos_jax.config import identity
from relpos_jax.config.layering import Settings
from relpos_jax.config.schema import EvalConfig, RunConfig
from relpos_jax.errors import DamagedError, RelposError
from relpos_jax.evaluation.measuring import Measurer
from relpos_jax.evaluation.results import Key
from relpos_jax.evaluation.run import make_evaluator
from relpos_jax.runs import checkpoints, code
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.metrics_log import read_metrics
from relpos_jax.scopes import NAMES_A_RUN
from relpos_jax.study.plan import Variant
from relpos_jax.training.optimizer import learning_rate
from relpos_jax.training.replay import agree, replay
from relpos_jax.training.state import TrainState, initial_state, mesh_of_a_run, shapes_of_a_run
from relpos_jax.training.step import program_of_a_run

FORMAT_VERSION = 2

# The log is replayed this far, or to its first row if that comes later.
_FIRST_STEPS = 20

# The second step shows what the optimizer did in the first.
_STEPS_PAST_A_CHECKPOINT = 2


class Identity(NamedTuple):
    """What a run is known by, beside its name.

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
        if not train.steps:
            return cls("", "", [], "")
        kernels = {name: result and (result.fault, result.cases) for name, result in results_in_force().items()}
        where = runtime.__file__  # An accelerator's compiled kernel holds the path of its source.
        surroundings = [code.package(), where, runtime.describe(), kernels, identity.how_it_computes(config)]
        steps, batches = np.unique(np.linspace(0, train.steps - 1, 32).astype(int)).tolist(), hashlib.sha256()
        for step in (steps[len(steps) // 2], steps[-1]):
            rows = np.arange(train.batch_size)
            batch = run.dataset.training_batch(train.seed, step, rows, train.batch_size, train.step_length)
            for x in (batch.inputs, batch.targets, batch.scored, np.diff(batch.document_ids, axis=1) != 0):
                batches.update(x.astype("<i4").tobytes())
        rates = [learning_rate(train, step) for step in steps]
        return cls(storage.digest(surroundings)[:20], program_of_a_run(config), rates, batches.hexdigest())

    def is_in(self, record: Settings) -> bool:
        return self._asdict().items() <= record.items()


def read_record(folder: RunFolder) -> Settings:
    """Returns the run's checked.json, or nothing if that is missing or damaged."""
    with contextlib.suppress(FileNotFoundError, DamagedError):
        record = storage.read_json(folder.path / "checked.json")
        storage.check_version(record, FORMAT_VERSION, folder.path / "checked.json")
        return record if record.keys() >= {"code", "rates", "batches"} else {}
    return {}


def write_record(folder: RunFolder, run: Variant, now: Identity, state: TrainState | None = None) -> Settings:
    """Records that today's code trains this run. Given the last checkpoint's `state`, it adds the steps past that."""
    record = {"format_version": FORMAT_VERSION, **now._asdict()}
    if state is not None:
        rates = [run.config.train.learning_rate] * _STEPS_PAST_A_CHECKPOINT  # A schedule may end at 0.
        record |= {"from_step": int(state.step), "steps": replay(run.config, run.dataset, state, rates)}
    distributed.on_leader(functools.partial(storage.write, folder.path / "checked.json", json.dumps(record)))
    return record


def why_outdated(folder: RunFolder, run: Variant, now: Identity, record: Settings) -> str | None:
    """Says why the run in the folder must train again, if it must. It changes nothing, and every host calls it."""
    if reason := distributed.on_leader(functools.partial(_other_settings, folder, run.config)):
        return reason
    newest = distributed.on_leader(folder.newest_step)
    if newest is None or now.is_in(record):
        return None
    if record and (record["batches"] != now.batches or not np.allclose(record["rates"], now.rates, 1e-6, 0)):
        return "its batches or its schedule have changed"
    if record.get("code") == now.code:
        return "your code has changed what it computes"
    if not _replays(folder, run, now, record, newest):
        return "today's code does not repeat its steps"
    return None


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
    if config.train.steps and identity.how_it_picks_the_best(config) not in ({}, identity.how_it_picks_the_best(saved)):
        return "it did not keep the checkpoint that is best by this validation"
    return None


def _replays(folder: RunFolder, run: Variant, now: Identity, record: Settings, newest: int) -> bool:
    """Whether today's code repeats the run's first steps, and what is known of the steps past its last checkpoint."""
    config, mesh = run.config, mesh_of_a_run(run.config)
    log = distributed.on_leader(lambda: read_metrics(folder.metrics))

    def from_checkpoint(step: int, rates: list[float]) -> list[float]:
        shapes = shapes_of_a_run(config, mesh)
        try:
            state = checkpoints.restore(folder.checkpoints, step, shapes) if step else initial_state(config, mesh)
        except RelposError:
            return [np.inf] * (2 * len(rates) + 1)
        return replay(config, run.dataset, state, rates)

    def repeats_the_log(start: int, steps: int) -> bool:
        later = [row for row in log if row["step"] > start]
        rows = [row for row in later if row["step"] <= start + steps] or later[:1]
        if not rows:
            return False
        numbers = from_checkpoint(start, [learning_rate(config.train, i) for i in range(start, int(rows[-1]["step"]))])
        by_step = dict(enumerate(zip(numbers[::2], numbers[1::2], strict=False), start + 1))
        return all(agree(config, by_step[int(row["step"])], (row["loss"], row["gradient_norm"])) for row in rows)

    if not repeats_the_log(0, _FIRST_STEPS):
        return False
    start, stored = record.get("from_step", 0), record.get("steps")
    if stored and start in (0, newest):
        rates = [config.train.learning_rate] * (len(stored) // 2)
        if not agree(config, from_checkpoint(start, rates), stored):
            return False
    if "program" not in record:
        return _repeats_a_score(folder, run, newest)
    # A job that was killed took no steps past its checkpoint for the record, but may have logged some.
    return start == newest or record["program"] == now.program or repeats_the_log(newest, 1)


def _repeats_a_score(folder: RunFolder, run: Variant, newest: int) -> bool:
    """An earlier release stored no steps past the last checkpoint, so one of its scores stands in for those."""
    wanted = {"corpus": run.dataset.fingerprint[:12], "step": newest}
    rows = distributed.on_leader(lambda: tables.read(folder.results, Key._fields))
    for row in () if run.config.model.follows_the_length else reversed(rows):
        is_plain = wanted.items() <= row.items() and re.fullmatch(r"(eval\.(max_tokens|problems)=\d+)?", row["changes"])
        is_as_today = row["protocol"] == "chunked" or row.get("protocol_version") == 3
        if is_plain and is_as_today and row["metric"] in ("bits_per_byte", "token_accuracy") and row["value"]:
            options: Settings = {name: int(count) for name, count in re.findall(r"eval\.(\w+)=(\d+)", row["changes"])}
            config = run.config.replaced(eval=vars(EvalConfig(split=row["split"], **options)))
            evaluator = make_evaluator(config, run.dataset)
            found = Measurer(folder, config).results(evaluator, row["protocol"], row["length"])
            (now,) = found.where({"metric": row["metric"]}).rows
            return now["tokens"] != row["tokens"] or agree(config, [now["value"]], [row["value"]])
    return True
