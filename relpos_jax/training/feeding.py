"""Draws a run's batches ahead of the devices, and only once for all the runs of a study that have the same ones."""

import collections
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jax.sharding import Mesh

from relpos_jax import sharding
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.batch import Batch
from relpos_jax.data.dataset import Dataset
from relpos_jax.pools import map_ahead
from relpos_jax.training.step import Steps, steps_at_once

# This is a dataset's `training_batch`: (seed, step, rows, batch size, length) -> those rows.
Draw = Callable[[int, int, np.ndarray, int, int], Batch]

_DISPATCHES_AHEAD = 3
_MOST_BYTES_KEPT = 2**30


def dispatches(
    config: RunConfig,
    draw: Draw,
    mesh: Mesh,
    steps: range,
    rate: Callable[[int], float],
    pauses: Callable[[int], bool] = lambda _: False,
) -> Iterator[Steps]:
    """Yields the steps in groups, each read and sent to the devices a little ahead.

    Args:
        pauses: A group ends wherever this is true of the number of steps that are then done.
    """
    train, most = config.train, steps_at_once(config, mesh)
    rows = sharding.own_rows(mesh, train.batch_size)

    def load(group: range) -> Steps:
        batches = [draw(train.seed, step, rows, train.batch_size, train.step_length) for step in group]
        return Steps.of(most, train.batch_size, mesh, batches, list(map(rate, group)))

    def groups() -> Iterator[range]:
        start = steps.start
        for done in range(steps.start + 1, steps.stop + 1):
            if done in (start + most, steps.stop) or pauses(done):
                yield range(start, done)
                start = done

    return map_ahead(ThreadPoolExecutor(1), load, groups(), _DISPATCHES_AHEAD)


class SharedBatches:
    """Keeps the batches that several runs need, in their narrowest types. Past its limit, each run draws its own."""

    def __init__(self, runs: Iterable[tuple[RunConfig, Dataset]]) -> None:
        counts = collections.Counter(_what_decides_the_batches(*run) for run in runs)
        self._locks = {key: threading.Lock() for key, count in counts.items() if count > 1}
        self._kept: dict[Hashable, Batch] = {}
        self._bytes = 0

    def for_a_run(self, config: RunConfig, dataset: Dataset) -> Draw:
        if (key := _what_decides_the_batches(config, dataset)) not in self._locks:
            return dataset.training_batch

        def draw(seed: int, step: int, rows: np.ndarray, batch_size: int, length: int) -> Batch:
            with self._locks[key]:  # A run that is level with another waits for its draw.
                kept = self._kept.get(place := (key, step, rows.tobytes()))
                if kept is None and self._bytes < _MOST_BYTES_KEPT:
                    batch = dataset.training_batch(seed, step, rows, batch_size, length)
                    kept = self._kept[place] = Batch._make(map(_narrowed, batch))
                    self._bytes += sum(x.nbytes for x in kept)
            if kept is None:
                return dataset.training_batch(seed, step, rows, batch_size, length)
            return Batch._make(x.astype(like.dtype) for x, like in zip(kept, Batch.empty((0,)), strict=True))

        return draw


def _narrowed(x: np.ndarray) -> np.ndarray:
    return x.astype(np.promote_types(np.min_scalar_type(x.min()), np.min_scalar_type(x.max())))


def _what_decides_the_batches(config: RunConfig, dataset: Dataset) -> Hashable:
    train = config.train
    return config.data, dataset.rules, dataset.training_fingerprint, train.seed, train.batch_size, train.step_length
