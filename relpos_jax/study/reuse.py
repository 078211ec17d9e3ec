"""Whether a run in a study's folder is the one that today's code and settings would train.

checked.json, format 1, holds the stamp of the code that was last found to train it, and the numbers to compare:
those of its trial steps, a sample of its learning rates, and a digest of two later batches.
"""

import contextlib
import functools
import hashlib
import json
import math
import re

import jax
import numpy as np
from jaxtyping import Array

from relpos_jax import distributed, runtime, storage
from relpos_jax.arrays import Params
from relpos_jax.config.layering import Settings
from relpos_jax.config.schema import EvalConfig, RunConfig
from relpos_jax.distributed import make_mesh
from relpos_jax.errors import DamagedError, RelposError
from relpos_jax.evaluation.metrics import Mean, Missing
from relpos_jax.evaluation.results import Results
from relpos_jax.evaluation.run import make_evaluator
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.model.weights import weight_shapes
from relpos_jax.runs import code
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.metrics_log import read_metrics
from relpos_jax.scopes import NAMES_A_RUN
from relpos_jax.study.plan import Variant
from relpos_jax.tables import Row
from relpos_jax.training import trial
from relpos_jax.training.optimizer import Optimizer, learning_rate
from relpos_jax.training.step import backend_of_a_step

FORMAT_VERSION = 1

_TRIAL_STEPS = 4
_OTHER_CODE = "the code has changed what it computes"


def set_aside_if_outdated(folder: RunFolder, run: Variant) -> str | None:
    """Moves a run that other code or settings made from runs/ to outdated/, and says why. Every host calls it."""
    reason = distributed.on_leader(functools.partial(_recorded_difference, folder, run.config))
    has_begun = distributed.on_leader(folder.newest_step) is not None
    checked = distributed.on_leader(functools.partial(_read_checked, folder))
    stamp = distributed.on_leader(functools.partial(_stamp, run.config))
    if reason is None and (not run.config.train.steps or checked.get("code") == stamp):
        return None
    if (
        reason is None
        and has_begun
        and not (_trains_the_same(run, checked) if checked else _repeats_its_log(folder, run))
    ):
        reason = _OTHER_CODE

    place = reason and distributed.on_leader(functools.partial(_move_aside, folder))
    if run.config.train.steps:
        if reason or not (has_begun and checked):
            checked = {"steps": trial.first_steps(run.config, run.dataset, _trial_rates(run.config)), **_later(run)}
        text = json.dumps({**checked, "format_version": FORMAT_VERSION, "code": stamp})
        distributed.on_leader(functools.partial(storage.write, folder.path / "checked.json", text))
    return reason and f"{reason}, so it trains again. The old run is in {place}."


def _stamp(config: RunConfig) -> str:
    """With the traced update of a user's optimizer, which holds whatever that function reaches."""
    stamp, model = code.stamp_of_training(config), config.model
    if config.train.optimizer.is_built_in or not config.train.steps:
        return stamp
    optimizer = Optimizer.of(config.train)

    def update(params: Params, gradient: Params, loss: Array, rate: float) -> object:
        return optimizer.update(model, params, optimizer.init(model, params, rate), gradient, loss, rate)

    program = jax.jit(update).lower(weight_shapes(model), weight_shapes(model), 1.0, 1.0).as_text()
    return f"{stamp}-{storage.digest(program)[:12]}"


def would_diverge_again(folder: RunFolder, config: RunConfig) -> bool:
    """Only with the very same code, libraries, devices and backend, since rounding alone can decide it."""
    record = folder.read_provenance()
    backend = backend_of_a_step(config, make_mesh(config.mesh, config.train.batch_size, config.model.num_heads))
    now = code.stamp_of_training(config), runtime.describe() | {"backend": backend}
    is_our_optimizer = config.train.optimizer.is_built_in  # The record does not cover a user's.
    return is_our_optimizer and record is not None and (record.stretches[-1].code, record.stretches[-1].software) == now


def _move_aside(folder: RunFolder) -> str:
    with folder.lock():
        # A move in a bucket can be cut short. While any of the run is left, its records still show it to be outdated.
        return str(storage.move_aside(folder.path, folder.path.parent.parent / "outdated", last="*.json"))


def _recorded_difference(folder: RunFolder, config: RunConfig) -> str | None:
    """A run's name leaves out the code, and any default, which an edit may have changed."""
    if not folder.config.exists():
        return None
    folder.fingerprint()  # Raises if config.json is damaged, or of a later release.
    try:
        saved = folder.read_config()
    except RelposError:
        return "its saved options no longer fit its scheme"
    record = folder.read_provenance()
    stretches, wanted = record.stretches if record else [], config.select(NAMES_A_RUN)
    for settings in [saved.select(NAMES_A_RUN), *(each.settings for each in stretches)]:
        if differing := [key for key, value in settings.items() if wanted.get(key) != value]:
            return f"it was trained with another {differing[0]}"
    return _OTHER_CODE if any(each.has_other_code(config) for each in stretches) else None


def _read_checked(folder: RunFolder) -> Settings:
    with contextlib.suppress(FileNotFoundError, DamagedError):
        checked = storage.read_json(folder.path / "checked.json")
        storage.check_version(checked, FORMAT_VERSION, folder.path / "checked.json")
        return checked
    return {}


def _trial_rates(config: RunConfig) -> list[float]:
    """The peak, since a warm-up's first steps are too small to show a change to the optimizer."""
    return [config.train.learning_rate] * min(_TRIAL_STEPS, config.train.steps)


def _later(run: Variant) -> Settings:
    """What the first steps do not show."""
    train = run.config.train
    steps = np.unique(np.linspace(0, train.steps - 1, 32).astype(int)).tolist()
    digest = hashlib.sha256()
    for step in (steps[len(steps) // 2], steps[-1]):
        rows = np.arange(train.batch_size)
        batch = run.dataset.training_batch(train.seed, step, rows, train.batch_size, train.step_length)
        starts = np.diff(batch.document_ids, axis=1) != 0
        digest.update(b"".join(x.astype("<i4").tobytes() for x in (batch.inputs, batch.targets, batch.scored, starts)))
    return {"rates": [learning_rate(train, step) for step in steps], "batches": digest.hexdigest()}


def _trains_the_same(run: Variant, checked: Settings) -> bool:
    now = _later(run)
    if now["batches"] != checked["batches"] or not np.allclose(now["rates"], checked["rates"], rtol=1e-6, atol=0):
        return False
    return trial.repeats(run.config, run.dataset, _trial_rates(run.config), checked["steps"])


def _repeats_its_log(folder: RunFolder, run: Variant) -> bool:
    """For a run with no checked.json, as in format 1: its first logged step, and a score of its last weights."""
    for row in distributed.on_leader(lambda: read_metrics(folder.metrics)[:1]):
        rates = [learning_rate(run.config.train, step) for step in range(int(row["step"]))]
        logged = [*[None] * (2 * len(rates) - 2), row["loss"], row["gradient_norm"], None]
        if not trial.repeats(run.config, run.dataset, rates, logged):
            return False
    return all(
        _scores_the_same(folder, run, row) for row in distributed.on_leader(lambda: _plain_scores(folder, run)[-1:])
    )


def _plain_scores(folder: RunFolder, run: Variant) -> list[Row]:
    """The stored rows of a protocol that has not changed, made with the model as it was trained."""
    wanted = {"protocol": "chunked", "corpus": run.dataset.fingerprint[:12], "step": folder.newest_step()}
    rows = [] if run.config.model.follows_the_length else Results.read(folder).where(wanted).rows
    rows = [row for row in rows if re.fullmatch(r"(eval\.(max_tokens|problems)=\d+)?", row["changes"])]
    return [row for row in rows if row["metric"] in ("bits_per_byte", "token_accuracy") and row["value"] is not None]


def _scores_the_same(folder: RunFolder, run: Variant, row: Row) -> bool:
    options: Settings = {name: int(count) for name, count in re.findall(r"eval\.(\w+)=(\d+)", row["changes"])}
    config = run.config.replaced(eval=vars(EvalConfig(split=row["split"], **options)))
    mesh = make_mesh(config.mesh, None, config.model.num_heads)
    scorer = Scorer(config.model, folder.read_weights(config.model, mesh)[1], mesh)
    score = make_evaluator(config, run.dataset).measure(scorer, "chunked", row["length"])
    now = (
        []
        if isinstance(score, Missing)
        else [each for metric, each in score.means.items() if metric.name == row["metric"]]
    )
    tolerance = 2e-2 if config.model.dtype == "bfloat16" else 1e-3
    return all(math.isclose(each.value, row["value"], abs_tol=tolerance) for each in now if isinstance(each, Mean))
