"""Runs the training loop, which takes steps, validates and saves."""

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
from etils import epath
from jax.sharding import Mesh

from relpos_jax import distributed, sharding
from relpos_jax.config.schema import RunConfig, TrainConfig
from relpos_jax.data.batch import Batch
from relpos_jax.data.dataset import Dataset
from relpos_jax.distributed import Stop
from relpos_jax.runs import checkpoints
from relpos_jax.training.monitor import Monitor
from relpos_jax.training.optimizer import learning_rate
from relpos_jax.training.state import TrainState
from relpos_jax.training.step import step_function
from relpos_jax.training.validation import Validator

_BATCHES_AHEAD = 3


@dataclasses.dataclass(frozen=True)
class Loop:
    config: RunConfig
    dataset: Dataset
    mesh: Mesh
    monitor: Monitor
    validator: Validator
    writer: checkpoints.Writer
    profile_folder: epath.Path
    check_lock: Callable[[], None]

    def run(self, state: TrainState, start: int, stop: Stop) -> TrainState:
        """Trains from step `start` until the end or until asked to stop. Returns the last state, which is saved."""
        train, take_step = self.config.train, step_function(self.config, self.mesh)
        if self.validator.was_cut_short(start):
            scores = self.validator.score(start, state.params)
            distributed.on_leader(functools.partial(self.monitor.amend, start, scores))
            if stop.is_requested():
                return state

        first_traced, last_traced = train.profile_steps or (0, 0)
        with contextlib.ExitStack() as trace:
            for step, batch in enumerate(batches(train, self.dataset, self.mesh, start, train.steps), start + 1):
                if step == max(first_traced, start + 1) and step <= last_traced:
                    trace.enter_context(jax.profiler.trace(os.fspath(self.profile_folder)))

                rate = learning_rate(train, step - 1)
                with jax.set_mesh(self.mesh):
                    state, measured = take_step(state, batch, rate)
                self.monitor.watch(step, rate, measured)

                if step == last_traced:
                    jax.block_until_ready(state)
                    trace.close()
                if self.validator.is_due(step):
                    self.monitor.catch_up(functools.partial(self.validator.score, step, state.params))

                self.writer.check()
                is_last = stop.is_requested() or step == train.steps
                if is_last or step % train.checkpoint_every == 0 or step == self.validator.step_to_keep:
                    self._save(step, state)
                if is_last:
                    break
        return state

    def _save(self, step: int, state: TrainState) -> None:
        self.monitor.catch_up()
        distributed.on_leader(self.check_lock)
        distributed.on_leader(self.monitor.flush)
        self.writer.save(step, state, also_keep=self.validator.step_to_keep)


def batches(train: TrainConfig, dataset: Dataset, mesh: Mesh, start: int, end: int) -> Iterator[Batch]:
    """Yields this host's rows of each step's batch, read and sent to the devices a few steps ahead."""
    rows = sharding.own_rows(mesh, train.batch_size)

    def load(step: int) -> Batch:
        own = dataset.training_batch(train.seed, step, rows, train.batch_size, train.step_length)
        return sharding.from_own_rows(mesh, train.batch_size, own)

    with ThreadPoolExecutor(1) as pool:
        ahead: collections.deque[Future[Batch]] = collections.deque()
        for step in range(start, end):
            ahead.append(pool.submit(load, step))
            if len(ahead) > _BATCHES_AHEAD:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)
