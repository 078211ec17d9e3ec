"""Copies a run's metrics to TensorBoard and to Weights & Biases."""

import contextlib
import logging
import os
import queue
import threading
import uuid
from collections.abc import Iterator

from relpos_jax import storage
from relpos_jax.config.schema import RunConfig
from relpos_jax.errors import needs_extra
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.metrics_log import LogRow, MetricsLog, Tracker

log = logging.getLogger(__name__)

SECONDS_TO_FINISH = 20


@contextlib.contextmanager
def open_metrics(folder: RunFolder, config: RunConfig, step: int, label: str) -> Iterator[MetricsLog]:
    """Opens the run's log for the steps after `step`, with the trackers that the settings ask for."""
    with contextlib.ExitStack() as stack:
        trackers = [stack.enter_context(_tensorboard(folder, step))] if config.train.tensorboard else []
        trackers += [stack.enter_context(_wandb(folder, config, label))] if config.train.wandb else []
        metrics = MetricsLog(folder.metrics, step, trackers)
        stack.callback(metrics.flush)
        yield metrics


@contextlib.contextmanager
def _tensorboard(folder: RunFolder, step: int) -> Iterator[Tracker]:
    with needs_extra("tensorboard", "train.tensorboard"):
        import tensorboardX

    def add(row: LogRow) -> None:
        for name in row.keys() - {"step"}:
            writer.add_scalar(name, row[name], row["step"])

    with tensorboardX.SummaryWriter(os.fspath(folder.path / "tensorboard"), purge_step=step + 1) as writer:
        yield Tracker(add, writer.flush)


@contextlib.contextmanager
def _wandb(folder: RunFolder, config: RunConfig, label: str) -> Iterator[Tracker]:
    """Every call to the library is made in a thread of its own, so that no failure or wait there reaches training.

    wandb_id.txt names the run there. Our step is a metric, since W&B's own cannot go back as a resumed job does.
    """
    with needs_extra("wandb", "train.wandb"):
        import wandb
    if not (name := folder.path / "wandb_id.txt").exists():
        storage.write(name, uuid.uuid4().hex + "\n")
    entity, _, project = str(config.train.wandb).rpartition("/")
    rows: queue.SimpleQueue[LogRow | None] = queue.SimpleQueue()
    files, exit_code = folder.path if storage.is_local(folder.path) else storage.writable_cache_folder("wandb"), 1

    def send() -> None:
        try:
            run = wandb.init(
                entity=entity or None,
                project=project,
                id=name.read_text().strip(),
                resume="allow",
                name=f"{folder.path.name}: {label}",
                config=config.to_settings(),
                dir=os.fspath(files),
                reinit="create_new",  # A study trains several runs at once.
                settings={"console": "off", "silent": True, "x_disable_stats": True, "x_disable_meta": True},
            )
            run.define_metric("*", step_metric="step")
            try:
                for row in iter(rows.get, None):
                    run.log(row)
            finally:
                run.finish(exit_code=exit_code)
        except Exception as error:
            log.warning("Weights & Biases failed, and training goes on without it: %s", error)

    (thread := threading.Thread(target=send, daemon=True)).start()
    try:
        yield Tracker(rows.put)
        exit_code = 0
    finally:
        rows.put(None)
        thread.join(SECONDS_TO_FINISH)
        if thread.is_alive():
            log.warning("Weights & Biases has not answered, and may lack some steps. metrics.jsonl has them all.")
