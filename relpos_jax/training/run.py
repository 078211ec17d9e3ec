"""Trains the run in a folder. Doing so again continues where it stopped."""

import contextlib
import dataclasses
import logging

import jax

from relpos_jax.attention.backends import check_platform
from relpos_jax.bearings import Bearing
from relpos_jax.data.dataset import Dataset, announce
from relpos_jax.errors import RelposError
from relpos_jax.evaluation import corpora
from relpos_jax.evaluation.evaluators import make_evaluator
from relpos_jax.mesh import MeshConfig, make_mesh
from relpos_jax.model.config import ModelConfig
from relpos_jax.runs import checkpoints, code, hosts, identity, kernel_checks, origins
from relpos_jax.runs.config import RunConfig
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.metrics_log import LogRow, MetricsLog, read_metrics
from relpos_jax.runs.progress import progress_bar
from relpos_jax.runs.settings import Settings, flatten, merge
from relpos_jax.runs.stopping import Stop, stop_on_signals
from relpos_jax.training.limits import check_size
from relpos_jax.training.loop import Loop
from relpos_jax.training.monitor import Monitor
from relpos_jax.training.state import initial_state, state_shapes
from relpos_jax.training.step import backend_of_a_step
from relpos_jax.training.usage import Usage
from relpos_jax.training.validation import Validator

log = logging.getLogger(__name__)


def train(folder: RunFolder, settings: Settings, *, inherit: bool) -> None:
    """Trains until `train.steps`. With `inherit`, the folder supplies the settings that are not given."""
    config = _config_for(folder, settings, inherit)
    with hosts.failing_together():
        dataset = folder.open_dataset(config)
    if len(set(hosts.gather(dataset.fingerprint))) > 1:
        raise RelposError(f"The hosts have different data at data.source = {config.data.source}.")
    announce(dataset)
    config = config.fitted_to(dataset)
    measured_on = corpora.open_apart(config, dataset.tokenizer) if corpora.is_apart(config) else dataset
    make_evaluator(config, measured_on).check()
    kernel_checks.settle(check=True)
    with stop_on_signals() as stop:
        train_run(folder, config, dataset, config.model.kind, stop)
    log.info("%s is at step %d.", folder.path, config.train.steps)


def _config_for(folder: RunFolder, settings: Settings, inherit: bool) -> RunConfig:
    is_saved, has_begun = hosts.on_leader(lambda: (folder.config.exists(), folder.newest_step() is not None))
    if is_saved and has_begun:
        saved = folder.read_config()
        return _continuing(_for_these_devices(saved) if inherit else saved, settings, inherit)
    if is_saved and inherit and "init_from" not in settings:
        return _as_given(_for_these_devices(folder.read_config()), settings).updated(settings)
    return origins.configure(settings)


def _continuing(saved: RunConfig, settings: Settings, inherit: bool) -> RunConfig:
    """A run that has begun has no more need of its origin, which may have changed or gone. It has a record."""
    own = saved.to_settings()
    if saved.origin and origins.is_named(saved.origin, settings.get("init_from")):
        settings = settings | {"init_from": saved.init_from, "origin": own["origin"]}
        if not inherit:
            supplied = {"data": ("tokenizer", "prime"), "train": ("segment_length", "learning_rate")}
            base = {section: {key: own[section][key] for key in keys} for section, keys in supplied.items()}
            settings = merge(base | {"model": own["model"]}, settings)
    if inherit:
        return saved.updated(settings)
    return RunConfig.from_settings(merge({"train": {"schedule_steps": saved.train.schedule_steps}}, settings))


def _as_given(saved: RunConfig, settings: Settings) -> RunConfig:
    """Of a run with no checkpoint, which starts afresh: what was only derived from other settings follows them."""
    if saved.train.schedule_steps == saved.train.steps:
        saved = saved.replaced(train={"schedule_steps": None})
    if flatten(settings).get("data.tokenizer", saved.data.tokenizer) != saved.data.tokenizer:
        if saved.origin:
            raise RelposError(f"The weights of {saved.origin.source} are for its own tokenizer.")
        saved = saved.replaced(model={"vocab_size": ModelConfig.vocab_size})
    return saved


def _for_these_devices(saved: RunConfig) -> RunConfig:
    """A run's config, less its mesh if that does not fit here."""
    try:
        make_mesh(saved.mesh, saved.train.batch_size, saved.model.num_heads)
    except RelposError as error:
        log.info("The run's mesh is not kept. %s", error)
        return dataclasses.replace(saved, mesh=MeshConfig())
    return saved


def train_run(folder: RunFolder, config: RunConfig, dataset: Dataset, label: str, stop: Stop) -> None:
    """Claims the folder, restores or starts the run, and trains it. If asked to stop, it saves and then raises."""
    train = config.train
    check_platform(config.model.backend, jax.default_backend())
    mesh = make_mesh(config.mesh, train.batch_size, config.model.num_heads)
    check_size(config, mesh)
    code.of_model(config.model)  # Before anything is compiled, so that no program of older code is used.
    with contextlib.ExitStack() as stack:
        with hosts.failing_together():
            if hosts.is_leader():
                folder.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(folder.lock())
                folder.check_continues(config, dataset)

        shapes = state_shapes(config.model, train.batch_size, mesh)
        start, state = checkpoints.restore_newest(folder.checkpoints, shapes, repair=True) or (0, None)
        if start > train.steps:
            raise RelposError(f"train.steps is {train.steps}, but {folder.path} is already at step {start}.")
        if start and hosts.is_leader():
            _warn_of_changes(folder, config, start)
        if not train.steps:
            hosts.on_leader(lambda: folder.write(config, dataset, 0, config.model.backend))
        if start == train.steps:
            return

        backend = backend_of_a_step(config, mesh)
        log.info("%s: attention runs on the backend %s.", label, backend)
        metrics = None
        with hosts.failing_together():
            if hosts.is_leader():
                folder.write(config, dataset, start, backend)
                metrics = MetricsLog(folder.metrics, start, train.tensorboard)
                stack.callback(metrics.close)

        writer = stack.enter_context(checkpoints.Writer(folder.checkpoints, train.keep_checkpoints))
        bar = stack.enter_context(progress_bar(label, train.steps, initial=start))
        monitor = Monitor(train, metrics, bar, Usage(config, mesh))
        validator = Validator(config, dataset, mesh, stop, hosts.on_leader(lambda: _validated_rows(folder)))
        loop = Loop(config, dataset, mesh, monitor, validator, writer, folder.path / "profile")
        if state is None:
            state = initial_state(config, mesh)
        last_step = loop.run(state, start, stop)
    stop.check(saved_step=last_step)


def _validated_rows(folder: RunFolder) -> list[LogRow]:
    return [row for row in read_metrics(folder.metrics) if "validation_loss" in row]


def _warn_of_changes(folder: RunFolder, config: RunConfig, step: int) -> None:
    changes = identity.differences(folder.read_config(), config, {Bearing.LATER_STEPS})
    changes.pop("train.steps", None)
    if folder.has_other_code(config):
        changes["code"] = "other code for its scheme"
    effect = "The new holds from here on, and provenance.json keeps both."
    if step == config.train.steps:
        effect = "It has no step left to take, so nothing changes."
    for change in changes.values():
        log.warning("%s was trained to step %d with %s. %s", folder.path, step, change, effect)
