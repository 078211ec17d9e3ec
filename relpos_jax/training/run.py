"""Trains the run in a folder. Doing so again continues where it stopped."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable

import jax
from jax.sharding import Mesh

from relpos_jax import distributed, legacy
from relpos_jax.attention.dispatch import check_platform
from relpos_jax.config import identity, layering
from relpos_jax.config.layering import Settings, flatten, nest
from relpos_jax.config.resolve import resolve
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.dataset import Dataset, announce, default_task_length
from relpos_jax.distributed import MeshConfig, Stop, make_mesh, stop_on_signals
from relpos_jax.errors import RelposError
from relpos_jax.evaluation import run
from relpos_jax.model.invariants import check_model
from relpos_jax.runs import checkpoints, code, history, weights
from relpos_jax.runs.base_models import base_model_of, open_base_model
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.metrics_log import LogRow, MetricsLog, read_metrics
from relpos_jax.runs.progress import progress_bar
from relpos_jax.runs.trackers import open_trackers
from relpos_jax.scopes import Scope
from relpos_jax.training.causality import check_training_is_causal
from relpos_jax.training.loop import Loop
from relpos_jax.training.monitor import Monitor
from relpos_jax.training.optimizer import check_schedule
from relpos_jax.training.state import TrainState, check_size, initial_state, mesh_of_a_run, shapes_of_a_run
from relpos_jax.training.step import backend_of_a_step
from relpos_jax.training.usage import Usage
from relpos_jax.training.validation import Validator

log = logging.getLogger(__name__)


def train(folder: RunFolder, settings: Settings, *, inherit: bool) -> None:
    """Trains until `train.steps`. With `inherit`, the folder supplies the settings that are not given."""
    code.look_again()
    config = _config_for(folder, settings, inherit)
    with distributed.failing_together():
        dataset = config.in_training_order(folder.open_dataset(config))
    if len(set(distributed.gather(dataset.fingerprint))) > 1:
        raise RelposError(f"The hosts have different data at {config.data.as_set}.")
    announce(dataset)
    config = config.fitted_to(dataset)
    with distributed.failing_together():
        trained_on = history.of_run(folder, config, dataset)
    run.check_before_training(config, dataset, trained_on)
    for warning in check_model(config.model):
        log.warning("%s", warning)
    with stop_on_signals() as stop:
        state = train_run(folder, config, dataset, config.model.kind, stop)
        stop.check(saved_step=state and int(state.step))
    log.info("%s is at step %d.", folder.path, config.train.steps)


def _config_for(folder: RunFolder, settings: Settings, inherit: bool) -> RunConfig:
    is_saved, has_begun = distributed.on_leader(lambda: (folder.config.exists(), folder.newest_step() is not None))
    if not (is_saved and (has_begun or inherit)):
        return resolve(settings, open_base_model)
    saved = folder.read_config()
    if not inherit:
        defaults = legacy.OF_A_RUN if folder.rules() < 3 else None
        return resolve(settings, None, stored=_beside_a_file(saved, settings), earlier=defaults)
    if has_begun:
        return resolve(settings, None, stored=_for_these_devices(saved).to_settings())
    if "init_from" in settings and not saved.train.steps:  # The folder has only been used to measure that model.
        return resolve(settings, open_base_model)
    return resolve(settings, open_base_model, stored=_less_what_was_derived(_for_these_devices(saved), settings))


def _beside_a_file(saved: RunConfig, settings: Settings) -> Settings:
    """A file describes the whole run, but not how long its schedule is, or what its base model supplied."""
    stored = saved.to_settings()
    keys = ["train.schedule_steps"]
    if not (saved.origin and "init_from" in settings):
        return nest({key: flatten(stored)[key] for key in keys})
    keys += ["data.tokenizer", "data.prime", "data.eos", "train.segment_length", "train.learning_rate"]
    supplied = {key: stored[key] for key in ("model", "init_from", "origin")}
    return supplied | nest({key: flatten(stored)[key] for key in keys})


def _less_what_was_derived(saved: RunConfig, settings: Settings) -> Settings:
    """A run with no checkpoint starts afresh, so what only followed from other settings follows them again."""
    stored, given = saved.to_settings(), flatten(settings)
    if saved.train.schedule_steps == saved.train.steps:
        del stored["train"]["schedule_steps"]
    if saved.data.task_length == default_task_length(saved.data.source):
        del stored["data"]["task_length"]
    if not saved.origin:
        if given.get("data.tokenizer", saved.data.tokenizer) != saved.data.tokenizer:
            del stored["model"]["vocab_size"]
        layering.remove_scheme_defaults(stored["model"], saved.model.embedding_size)
    return stored


def _for_these_devices(saved: RunConfig) -> RunConfig:
    """A run's config, less its mesh if that does not fit here."""
    try:
        make_mesh(saved.mesh, saved.train.batch_size, saved.model.num_heads)
    except RelposError as error:
        log.info("The run's mesh is not kept. %s", error)
        return dataclasses.replace(saved, mesh=MeshConfig())
    return saved


def train_run(folder: RunFolder, config: RunConfig, dataset: Dataset, label: str, stop: Stop) -> TrainState | None:
    """Claims the folder, restores or starts the run, and trains it to its end or until asked to stop.

    Returns the state of its last checkpoint. A run of no steps has none.
    """
    train = config.train
    check_platform(config.model.backend, jax.default_backend())
    mesh = mesh_of_a_run(config)
    check_size(config, mesh)
    with contextlib.ExitStack() as stack:
        check_lock = _claim(folder, config, dataset, stack)
        shapes = shapes_of_a_run(config, mesh)
        start, state = checkpoints.restore_newest(folder.checkpoints, shapes, repair=True) or (0, None)
        if start > train.steps:
            raise RelposError(f"train.steps is {train.steps}, but {folder.path} is already at step {start}.")
        check_schedule(train, start)
        if start and distributed.is_leader():
            _warn_of_changes(folder, config, start)
        if not train.steps:
            distributed.on_leader(lambda: folder.write(config, dataset, 0, config.model.backend))
            return None
        with distributed.failing_together():
            trained_on = history.of_run(folder, config, dataset)
        distributed.on_leader(lambda: history.save(folder, config, trained_on))
        if start == train.steps:
            return state

        state = state or _first_state(config, mesh)
        check_training_is_causal(config, dataset, mesh, state)
        backend = backend_of_a_step(config, mesh)
        log.info("%s: attention runs on the backend %s.", label, backend)
        metrics = None
        with distributed.failing_together():
            if distributed.is_leader():
                folder.write(config, dataset, start, backend)
                metrics = MetricsLog(folder.metrics, start, open_trackers(folder, config, start, label))
                stack.push(metrics.close)

        writer = stack.enter_context(checkpoints.Writer(folder.checkpoints, train.keep_checkpoints))
        bar = stack.enter_context(progress_bar(label, train.steps, initial=start))
        monitor = Monitor(train, metrics, bar, Usage(config, mesh))
        validated = distributed.on_leader(lambda: _validated_rows(folder))
        validator = Validator(config, trained_on.left_out_of(dataset), mesh, stop, validated)
        loop = Loop(config, dataset, mesh, monitor, validator, writer, folder.path / "profile", check_lock)
        state = loop.run(state, start, stop)
    check_training_is_causal(config, dataset, mesh, state)  # A weight that starts at zero can hide a leak until now.
    return state


def _claim(folder: RunFolder, config: RunConfig, dataset: Dataset, stack: contextlib.ExitStack) -> Callable[[], None]:
    """The first host locks the folder, and refuses another run's. The result raises if that lock has been lost."""
    with distributed.failing_together():
        if not distributed.is_leader():
            return lambda: None
        folder.path.mkdir(parents=True, exist_ok=True)
        check_lock = stack.enter_context(folder.lock())
        folder.check_continues(config, dataset)
        return check_lock


def _first_state(config: RunConfig, mesh: Mesh) -> TrainState:
    """With the base model's weights, if there is one."""
    base = base_model_of(config) if config.origin else None
    if base:
        weights.announce_start(base, config.model)
    return initial_state(config, mesh, base)


def _validated_rows(folder: RunFolder) -> list[LogRow]:
    return [row for row in read_metrics(folder.metrics) if "validation_loss" in row]


def _warn_of_changes(folder: RunFolder, config: RunConfig, step: int) -> None:
    changes = identity.differences(folder.read_config(), config, {Scope.LATER_STEPS})
    changes.pop("train.steps", None)
    if folder.has_other_code(config):
        changes["code"] = "other code for its model"
    effect = "The new holds from here on, and provenance.json keeps both."
    if step == config.train.steps:
        effect = "It has no step left to take, so nothing changes."
    for change in changes.values():
        log.warning("%s was trained to step %d with %s. %s", folder.path, step, change, effect)
