"""The training loop. Running it again on the same folder continues where it stopped."""

import collections
import contextlib
import functools
import logging
import math
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from etils import epath
from jax.sharding import Mesh
from tqdm.auto import tqdm

from relpos_jax import mesh as meshes
from relpos_jax import storage
from relpos_jax.attention.backends import check_platform
from relpos_jax.data.batch import Batch
from relpos_jax.data.dataset import Dataset, open_dataset
from relpos_jax.errors import RelposError
from relpos_jax.evaluation import protocols
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.training import checkpoints, hosts
from relpos_jax.training.config import RunConfig, TrainConfig
from relpos_jax.training.evaluate import at_training_length
from relpos_jax.training.folder import RunFolder
from relpos_jax.training.metrics import MetricsLog
from relpos_jax.training.monitor import Monitor, bar_options
from relpos_jax.training.settings import Settings, merge
from relpos_jax.training.signals import Stopped, catching_signals
from relpos_jax.training.step import Optimizer, TrainState, initial_state, learning_rate, state_shapes, train_step

log = logging.getLogger(__name__)


def train(workdir: epath.PathLike, settings: Settings, inherit: bool = False) -> None:
    """Trains until `train.steps`. With `inherit`, a run that has begun supplies the settings that are not given."""
    folder = RunFolder(workdir)
    if hosts.on_leader(lambda: folder.config.exists() and bool(checkpoints.saved_steps(folder.checkpoints))):
        saved, _ = folder.read()
        kept = _for_these_devices(saved) if inherit else {"train": {"schedule_steps": saved["train"]["schedule_steps"]}}
        settings = merge(kept, settings)
    config = RunConfig.from_settings(settings)
    opened: list[Dataset] = []

    def open_data() -> str:
        opened.append(open_dataset(config.data, folder.tokenizer(config.data.tokenizer)))
        return opened[0].fingerprint

    if len(set(hosts.on_every_host(open_data))) > 1:
        raise RelposError(f"The hosts have different data at data.source = {config.data.source}.")
    log.info("%s", opened[0].describe())
    step = train_run(folder, config.fitted_to(opened[0]), opened[0], config.model.scheme.kind)
    log.info("%s is at step %d.", folder.path, step)


def _for_these_devices(saved: Settings) -> Settings:
    """A run's settings, less its mesh if that does not fit here."""
    try:
        meshes.make_mesh(meshes.MeshConfig(**saved["mesh"]), saved["train"]["batch_size"], saved["model"]["num_heads"])
    except RelposError as error:
        log.info("The run's mesh is not kept. %s", error)
        return saved | {"mesh": {}}
    return saved


def train_run(folder: RunFolder, config: RunConfig, dataset: Dataset, label: str) -> int:
    """Claims the folder, restores or starts the run, and trains it. Returns the final step."""
    check_platform(config.model.backend, jax.default_backend())
    mesh = meshes.make_mesh(config.mesh, config.train.batch_size, config.model.num_heads)
    with contextlib.ExitStack() as stack:

        def claim() -> None:
            folder.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(
                storage.lock(folder.path / ".lock", f"Another job is already running in {folder.path}.")
            )
            if checkpoints.saved_steps(folder.checkpoints):
                folder.check_continues(config, dataset)
            elif folder.config.exists():
                folder.read()  # Refuses to overwrite a config.json that is somebody else's.

        hosts.on_leader(claim)
        shapes = state_shapes(config.model, config.train.batch_size, mesh)
        start, state = checkpoints.restore_newest(folder.checkpoints, shapes, repair=True) or (0, None)
        if start > config.train.steps:
            raise RelposError(f"train.steps is {config.train.steps}, but {folder.path} is already at step {start}.")
        if start == config.train.steps:
            return start
        opened: list[MetricsLog] = []

        def begin() -> None:
            folder.write(config, dataset)
            opened.append(MetricsLog(folder.metrics, start, config.train.tensorboard))
            stack.callback(opened[0].close)

        hosts.on_leader(begin)
        signals = stack.enter_context(catching_signals())
        writer = stack.enter_context(checkpoints.Writer(folder.checkpoints, config.train.keep_checkpoints))
        bar = stack.enter_context(tqdm(desc=label, total=config.train.steps, initial=start, **bar_options()))
        monitor = Monitor(config.train, opened[0] if opened else None, bar)
        state = initial_state(config, mesh) if state is None else state
        step = _run_steps(folder, config, dataset, mesh, state, start, monitor, writer, signals)
    if step < config.train.steps or signals:
        raise Stopped(signals[0] if signals else signal.SIGTERM, step)
    return step


def _run_steps(
    folder: RunFolder,
    config: RunConfig,
    dataset: Dataset,
    mesh: Mesh,
    state: TrainState,
    start: int,
    monitor: Monitor,
    writer: checkpoints.Writer,
    signals: list[int],
) -> int:
    train, optimizer = config.train, Optimizer.of(config.train)
    first_traced, last_traced = train.profile_steps or (0, 0)
    with contextlib.ExitStack() as trace:
        for step, batch in enumerate(_prefetched(train, dataset, mesh, start), start + 1):
            if step == max(first_traced, start + 1) and step <= last_traced:
                trace.enter_context(jax.profiler.trace(os.fspath(folder.path / "profile")))
            rate = learning_rate(train, step - 1)
            with jax.set_mesh(mesh):
                state, measured = train_step(config.model, optimizer, train.segment_length, mesh, state, batch, rate)
            monitor.settle()  # The step before, so that the device has this one to work on meanwhile.
            monitor.pending = {"step": step, "learning_rate": rate, **measured}
            if step == last_traced:
                jax.block_until_ready(state)
                trace.close()
            if train.validate_every and step % train.validate_every == 0:
                monitor.settle(functools.partial(_validate, config, dataset, Scorer(config.model, state.params, mesh)))
            writer.check()
            stopping = writer.reached_preemption(step) or bool(signals) or step == train.steps
            if stopping or step % train.checkpoint_every == 0:
                monitor.settle()
                hosts.on_leader(monitor.flush)
                writer.save(step, state)
            if stopping:
                break
    return step


def _validate(config: RunConfig, dataset: Dataset, scorer: Scorer) -> dict[str, float]:
    wanted = at_training_length(config, max_tokens=config.train.validate_tokens).eval
    protocol, length = wanted.protocols[0], config.training_length
    score = protocols.measure(scorer, dataset, wanted, protocol, length, config.train.segment_length)
    if isinstance(score, protocols.Gap) or not math.isfinite(score.loss):
        return {}
    return {f"validation_{name}": value for name, value in ({"loss": score.loss} | score.metrics()).items()}


def _prefetched(train: TrainConfig, dataset: Dataset, mesh: Mesh, start: int) -> Iterator[Batch]:
    """This host's lanes of each batch, read and sent to the devices a few steps ahead."""
    lanes = meshes.own_lanes(mesh, train.batch_size)

    def load(step: int) -> Batch:
        rows = dataset.training_batch(train.seed, step, lanes, train.batch_size, train.step_length)
        return meshes.from_own_lanes(mesh, train.batch_size, rows)

    with ThreadPoolExecutor(1) as pool:
        ahead: collections.deque[Any] = collections.deque()
        for step in range(start, train.steps):
            ahead.append(pool.submit(load, step))
            if len(ahead) > 3:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)
