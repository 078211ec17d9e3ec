"""Replays steps of a stored run, to find out whether today's code would train it the same."""

import math
from collections.abc import Sequence

import jax
import numpy as np
import optax

from relpos_jax import distributed
from relpos_jax.config.layering import Settings
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.dataset import Dataset
from relpos_jax.errors import RelposError
from relpos_jax.runs import checkpoints
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.metrics_log import read_metrics
from relpos_jax.runtime import RUN_ONCE
from relpos_jax.training.feeding import dispatches
from relpos_jax.training.optimizer import learning_rate
from relpos_jax.training.state import TrainState, initial_state, mesh_of_a_run, shapes_of_a_run
from relpos_jax.training.step import step_function

# The log is replayed this far, or to its first row if that comes later.
_FIRST_STEPS = 20

# The second step shows what the optimizer did in the first.
_STEPS_PAST_A_CHECKPOINT = 2


def steps_past(config: RunConfig, dataset: Dataset, state: TrainState) -> Settings:
    """Returns a record of the steps that follow a checkpoint. It uses the peak rate, as a schedule may end at 0."""
    rates = [config.train.learning_rate] * _STEPS_PAST_A_CHECKPOINT
    return {"from_step": int(state.step), "steps": _take_steps(config, dataset, state, rates)}


def repeats(
    folder: RunFolder, config: RunConfig, dataset: Dataset, record: Settings, *, is_last_step_known: bool
) -> bool:
    """Returns whether today's code repeats the run's first steps, and those known past its last checkpoint.

    Args:
        record: It has what `steps_past` gave, unless the job was killed.
        is_last_step_known: Something else vouches for the last checkpoint, so the steps past it need no record.
    """
    newest, log = distributed.on_leader(lambda: (folder.newest_step() or 0, read_metrics(folder.metrics)))

    def replay(start: int, rates: list[float]) -> list[float]:
        mesh = mesh_of_a_run(config)
        if not start:
            return _take_steps(config, dataset, initial_state(config, mesh), rates)
        try:
            state = checkpoints.restore(folder.checkpoints, start, shapes_of_a_run(config, mesh))
        except RelposError:  # It is damaged, or no longer fits.
            return [math.inf] * (2 * len(rates) + 1)
        return _take_steps(config, dataset, state, rates)

    def repeats_the_log(start: int, steps: int) -> bool:
        later = [row for row in log if row["step"] > start]
        if not (rows := [row for row in later if row["step"] <= start + steps] or later[:1]):
            return False
        numbers = replay(start, [learning_rate(config.train, step) for step in range(start, int(rows[-1]["step"]))])
        by_step = dict(enumerate(zip(numbers[::2], numbers[1::2], strict=False), start + 1))
        return all(agree(config, by_step[int(row["step"])], (row["loss"], row["gradient_norm"])) for row in rows)

    if not repeats_the_log(0, _FIRST_STEPS):
        return False
    start, stored = record.get("from_step", 0), record.get("steps")
    if stored and start in (0, newest):
        rates = [config.train.learning_rate] * (len(stored) // 2)
        if not agree(config, replay(start, rates), stored):
            return False
    return start == newest or is_last_step_known or repeats_the_log(newest, 1)


def _take_steps(config: RunConfig, dataset: Dataset, state: TrainState, rates: Sequence[float]) -> list[float]:
    """Uses up `state`, and returns each step's loss and gradient norm in turn, and last the norm of the weights."""
    mesh, start = mesh_of_a_run(config), int(state.step)
    numbers: list[float] = []
    wanted = range(start, start + len(rates))
    for steps in dispatches(config, dataset.training_batch, mesh, wanted, lambda step: rates[step - start]):
        with jax.set_mesh(mesh):
            state, measured = step_function(config, mesh)(state, steps)
        numbers += [value for of_a_step in measured.by_step(steps.number) for value in of_a_step]
    return [*numbers, float(jax.jit(optax.tree.norm, compiler_options=RUN_ONCE)(state.params))]


def agree(config: RunConfig, now: Sequence[float], stored: Sequence[float]) -> bool:
    """Returns whether the numbers differ by no more than another order of adding up would make them."""
    tolerance = 1e-2 if config.model.dtype == "bfloat16" else 1e-4
    return np.allclose(now, stored, rtol=tolerance, atol=0, equal_nan=True)
