"""Trains the run in a folder. Doing so again continues where it stopped."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable

from relpos_jax import distributed
from relpos_jax.config import identity
from relpos_jax.config.layering import Settings, flatten, merge, nest
from relpos_jax.config.resolve import refuse_idle_data_settings, resolve
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.dataset import Dataset, announce
from relpos_jax.distributed import MeshConfig, Stop, make_mesh, stop_on_signals
from relpos_jax.errors import RelposError, SeesTargetsError
from relpos_jax.evaluation import run
from relpos_jax.model.invariants import check_model
from relpos_jax.runs import base_files, checkpoints, code, history
from relpos_jax.runs.base_models import open_base_model
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.metrics_log import read_metrics
from relpos_jax.runs.progress import progress_bar
from relpos_jax.runs.subjects import is_only_measured, subject_of
from relpos_jax.runs.trackers import open_metrics
from relpos_jax.scopes import Scope
from relpos_jax.training.causality import check_training_is_causal
from relpos_jax.training.feeding import Draw
from relpos_jax.training.loop import Loop
from relpos_jax.training.monitor import Monitor
from relpos_jax.training.optimizer import check_schedule
from relpos_jax.training.replay import steps_past
from relpos_jax.training.state import TrainState, check_devices, initial_state, mesh_of_a_run, shapes_of_a_run
from relpos_jax.training.step import backend_of_a_step
from relpos_jax.training.usage import Usage
from relpos_jax.training.validation import Validator

log = logging.getLogger(__name__)

_PATHS = ("init_from", "data.source", "data.mixture", "data.haystack", "eval.source")
_FROM_A_BASE_MODEL = ("data.tokenizer", "data.prime", "data.eos", "train.segment_length", "train.learning_rate")


def train(folder: RunFolder, settings: Settings, *, inherit: bool) -> None:
    """Trains until `train.steps`. With `inherit`, the folder supplies the settings that are not given."""
    is_saved, has_begun = distributed.on_leader(lambda: (folder.config.exists(), folder.newest_step() is not None))
    saved = folder.read_config() if is_saved and (has_begun or inherit) else None
    if saved is None:
        config = resolve(settings, open_base_model)
    elif not inherit:
        config = resolve(settings, None, stored=_beside_a_file(saved, settings), defaults=folder.defaults())
    elif has_begun:
        saved = _for_these_devices(saved)
        config = resolve(settings, None, stored=saved.to_settings(), given_before=saved.given)
    else:
        config = _started_again(_for_these_devices(saved), settings)

    with distributed.failing_together():
        dataset = folder.open_dataset(config)
        refuse_idle_data_settings(config, saved if has_begun else None)
    if len(set(distributed.gather(dataset.fingerprint))) > 1:
        raise RelposError(f"The hosts have different data at {config.data.as_set}.")
    config, dataset = subject_of(config).fitted_to(dataset)
    announce(dataset)
    with distributed.failing_together():
        trained_on = subject_of(config).history(folder, dataset)
    run.check_before_training(config, dataset, trained_on)
    for warning in check_model(config.model):
        log.warning("%s", warning)
    with stop_on_signals() as stop:
        state = train_run(folder, config, dataset, config.model.kind, stop)
        stop.check(saved_step=state and int(state.step))
    log.info("%s is at step %d.", folder.path, config.train.steps)


def _beside_a_file(saved: RunConfig, settings: Settings) -> Settings:
    """Returns what a file does not describe of a run: the length of its schedule, and what its base model supplied."""
    kept = {"train.schedule_steps": saved.train.schedule_steps}
    if not (saved.origin and "init_from" in settings):
        return nest(kept)
    stored = saved.to_settings()
    kept |= {key: flatten(stored)[key] for key in _FROM_A_BASE_MODEL}
    return nest(kept) | {key: stored[key] for key in ("model", "init_from", "origin")}


def _started_again(saved: RunConfig, settings: Settings) -> RunConfig:
    """Resolves a run with no checkpoint afresh, from all that its user has set. Its paths lead where they did."""
    if "init_from" in settings and is_only_measured(saved):
        return resolve(settings, open_base_model)
    stored = saved.to_settings()
    paths = nest({key: flatten(stored)[key] for key in _PATHS if key in flatten(saved.given)})
    base = {key: stored[key] for key in ("init_from", "origin")}
    return resolve(merge(merge(saved.given, paths), settings), open_base_model, stored=base)


def _for_these_devices(saved: RunConfig) -> RunConfig:
    """Returns a run's config, without its mesh if that does not fit here."""
    try:
        make_mesh(saved.mesh, saved.train.batch_size, saved.model.num_heads)
    except RelposError as error:
        log.info("The run's mesh is not kept. %s", error)
        return dataclasses.replace(saved, mesh=MeshConfig(), given=saved.given | {"mesh": {}})
    return saved


def train_run(
    folder: RunFolder, config: RunConfig, dataset: Dataset, label: str, stop: Stop, draw: Draw | None = None
) -> TrainState | None:
    """Claims the folder, restores or starts the run, and trains it to its end or until asked to stop.

    Returns the state of its last checkpoint. A model that is only measured has none.

    Args:
        draw: It gives the dataset's batches in its place.
    """
    check_devices(config)
    _warn_of_whole_rows(config)
    train, mesh = config.train, mesh_of_a_run(config)
    with contextlib.ExitStack() as stack:
        check_lock = _claim(folder, config, dataset, stack)
        shapes = shapes_of_a_run(config, mesh)
        start, state = checkpoints.restore_newest(folder.checkpoints, shapes, repair=True)
        if start > train.steps:
            raise RelposError(f"train.steps is {train.steps}, but {folder.path} is already at step {start}.")
        check_schedule(train, start)
        if start and distributed.is_leader():
            _warn_of_changes(folder, config, start)
        if is_only_measured(config):
            distributed.on_leader(lambda: folder.write(config, dataset, 0, config.model.backend))
            return None
        with distributed.failing_together():
            trained_on = history.of_run(folder, config, dataset)
        distributed.on_leader(lambda: history.save(folder, config, trained_on))
        if start == train.steps:
            return state

        with distributed.failing_together():  # One host may lack a kernel that the others have.
            backend = backend_of_a_step(config, mesh)
        state = state or initial_state(config, mesh)
        check_training_is_causal(config, dataset, mesh, state)
        log.info("%s: attention runs on the backend %s.", label, backend)
        metrics = None
        with distributed.failing_together():
            if distributed.is_leader():
                base_files.keep(folder.path, config.origin)
                folder.write(config, dataset, start, backend, code.of_model(config.model, train.segment_length))
                metrics = stack.enter_context(open_metrics(folder, config, start, label))

        writer = stack.enter_context(checkpoints.Writer(folder.checkpoints, train.keep_checkpoints, shapes))
        bar = stack.enter_context(progress_bar(label, train.steps, initial=start))
        monitor = Monitor(train, metrics, bar, Usage(config, mesh))
        validated = distributed.on_leader(lambda: [x for x in read_metrics(folder.metrics) if "validation_loss" in x])
        validator = Validator(config, trained_on.left_out_of(dataset), mesh, stop, validated)
        draw = draw or dataset.training_batch
        loop = Loop(config, draw, mesh, monitor, validator, writer, folder.path / "profile", check_lock)
        state = loop.run(state, start, stop)
    check_training_is_causal(config, dataset, mesh, state)  # A weight that starts at zero can hide a leak until now.
    return state


def compile_ahead(config: RunConfig, dataset: Dataset, stop: Stop) -> None:
    """Compiles what training needs, by taking the first steps and validating, and keeps no result."""
    mesh = mesh_of_a_run(config)
    state = initial_state(config, mesh)
    if config.train.validate_every:
        with contextlib.suppress(SeesTargetsError):  # Training says so.
            Validator(config, dataset, mesh, stop, []).score(0, state.params)
    steps_past(config, dataset, state)


def _warn_of_whole_rows(config: RunConfig) -> None:
    for scheme in config.model.schemes:
        if config.mesh.context > 1 and scheme.overrides("rewrite_scores"):
            log.warning(
                f"{scheme.kind} rewrites whole rows of scores, so under mesh.context each device holds all of a "
                "layer's queries, keys and values. The devices share attention's work, but save none of its memory."
            )


def _claim(folder: RunFolder, config: RunConfig, dataset: Dataset, stack: contextlib.ExitStack) -> Callable[[], None]:
    """Locks the folder on the first host, and refuses another run's. Returns a check that the lock still holds."""
    with distributed.failing_together():
        if not distributed.is_leader():
            return lambda: None
        folder.path.mkdir(parents=True, exist_ok=True)
        check_lock = stack.enter_context(folder.lock())
        folder.check_continues(config, dataset)
        return check_lock


def _warn_of_changes(folder: RunFolder, config: RunConfig, step: int) -> None:
    changes = identity.differences(folder.read_config(), config, {Scope.LATER_STEPS})
    changes.pop("train.steps", None)
    folder.warn_of_other_code(config)
    effect = "The new setting holds from here on, and provenance.json keeps both."
    if step == config.train.steps:
        effect = "It has no step left to take, so nothing changes."
    for change in changes.values():
        log.warning("%s was trained to step %d with %s. %s", folder.path, step, change, effect)
