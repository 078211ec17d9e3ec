"""Copies of a run's metrics, for TensorBoard and for Weights & Biases."""

import functools
import logging
import os
import queue
import threading
import uuid
from typing import Any

from relpos_jax import storage
from relpos_jax.config.schema import RunConfig
from relpos_jax.errors import needs_extra
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.metrics_log import LogRow, Tracker

log = logging.getLogger(__name__)

SECONDS_TO_FINISH = 20


def open_trackers(folder: RunFolder, config: RunConfig, step: int, label: str) -> list[Tracker]:
    """Opens the trackers that the settings ask for, to take the steps after `step`."""
    trackers: list[Tracker] = [_TensorBoard(folder, step)] if config.train.tensorboard else []
    return [*trackers, _WeightsAndBiases(folder, config, label)] if config.train.wandb else trackers


class _TensorBoard:
    def __init__(self, folder: RunFolder, step: int) -> None:
        with needs_extra("tensorboard", "train.tensorboard"):
            import tensorboardX
        self._writer = tensorboardX.SummaryWriter(os.fspath(folder.path / "tensorboard"), purge_step=step + 1)

    def add(self, row: LogRow) -> None:
        for name in row.keys() - {"step"}:
            self._writer.add_scalar(name, row[name], row["step"])

    def flush(self) -> None:
        self._writer.flush()

    def close(self, has_failed: bool) -> None:
        self._writer.close()


class _WeightsAndBiases:
    """Every call to the library is made in a thread of its own, so that no failure or wait there reaches training.

    wandb_id.txt names the run there. Our step is a metric, since W&B's own cannot go back as a resumed job does.
    """

    def __init__(self, folder: RunFolder, config: RunConfig, label: str) -> None:
        with needs_extra("wandb", "train.wandb"):
            import wandb
        if not (name := folder.path / "wandb_id.txt").exists():
            storage.write(name, uuid.uuid4().hex + "\n")
        entity, _, project = str(config.train.wandb).rpartition("/")
        start = functools.partial(
            wandb.init,
            entity=entity or None,
            project=project,
            id=name.read_text().strip(),
            resume="allow",
            name=f"{folder.path.name}: {label}",
            config=config.to_settings(),
            dir=os.fspath(folder.path if storage.is_local(folder.path) else storage.writable_cache_folder("wandb")),
            reinit="create_new",  # A study trains several runs at once.
            settings={"console": "off", "silent": True, "x_disable_stats": True, "x_disable_meta": True},
        )
        self._rows: queue.SimpleQueue[LogRow | None] = queue.SimpleQueue()
        self._has_failed = False
        self._thread = threading.Thread(target=self._send, args=(start,), daemon=True)
        self._thread.start()

    def _send(self, start: Any) -> None:
        try:
            (run := start()).define_metric("*", step_metric="step")
            try:
                for row in iter(self._rows.get, None):
                    run.log(row)
            finally:
                run.finish(exit_code=int(self._has_failed))
        except Exception as error:
            log.warning("Weights & Biases failed, and training goes on without it: %s", error)

    def add(self, row: LogRow) -> None:
        if self._thread.is_alive():
            self._rows.put(row)

    def flush(self) -> None:
        pass

    def close(self, has_failed: bool) -> None:
        self._has_failed = has_failed
        self._rows.put(None)
        self._thread.join(SECONDS_TO_FINISH)
        if self._thread.is_alive():
            log.warning("Weights & Biases has not answered, and may lack some steps. metrics.jsonl has them all.")
