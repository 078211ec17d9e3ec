"""Runs the training loop, which takes steps, validates and saves."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable

import jax
from etils import epath
from jax.sharding import Mesh

from relpos_jax import distributed
from relpos_jax.config.schema import RunConfig
from relpos_jax.distributed import Stop
from relpos_jax.runs import checkpoints
from relpos_jax.training.feeding import Draw, dispatches
from relpos_jax.training.monitor import Monitor
from relpos_jax.training.optimizer import learning_rate
from relpos_jax.training.state import TrainState
from relpos_jax.training.step import step_function
from relpos_jax.training.validation import Validator


@dataclasses.dataclass(frozen=True)
class Loop:
    config: RunConfig
    draw: Draw
    mesh: Mesh
    monitor: Monitor
    validator: Validator
    writer: checkpoints.Writer
    profile_folder: epath.Path
    check_lock: Callable[[], None]

    def run(self, state: TrainState, start: int, stop: Stop) -> TrainState:
        """Trains from step `start` until the end or until asked to stop. Returns the last state, which is saved."""
        train, take_steps = self.config.train, step_function(self.config, self.mesh)
        if self.validator.was_cut_short(start):
            scores = self.validator.score(start, state.params)
            distributed.on_leader(functools.partial(self.monitor.amend, start, scores))
            if stop.is_requested():
                return state

        first_traced, last_traced = train.profile_steps or (0, 0)
        rate = functools.partial(learning_rate, train)
        step = start
        with contextlib.ExitStack() as trace:
            for steps in dispatches(self.config, self.draw, self.mesh, range(start, train.steps), rate, self._pauses):
                if step + 1 == max(first_traced, start + 1) <= last_traced:
                    trace.enter_context(jax.profiler.trace(os.fspath(self.profile_folder)))

                with jax.set_mesh(self.mesh):
                    state, measured = take_steps(state, steps)
                step += steps.number
                self.monitor.watch(step, steps.number, rate(step - 1), measured)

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

    def _pauses(self, step: int) -> bool:
        """Returns whether there is something to do between this step and the next."""
        train = self.config.train
        first_traced, last_traced = train.profile_steps or (0, 0)
        is_due = step % train.log_every == 0 or step % train.checkpoint_every == 0 or self.validator.is_due(step)
        return is_due or step in (first_traced - 1, last_traced)

    def _save(self, step: int, state: TrainState) -> None:
        self.monitor.catch_up()
        distributed.on_leader(self.check_lock)
        distributed.on_leader(self.monitor.flush)
        self.writer.save(step, state, also_keep=self.validator.step_to_keep)
