"""Takes steps of a run that are thrown away. Their numbers show whether other code would train it the same."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
import optax

from relpos_jax import sharding
from relpos_jax.arrays import Params
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.dataset import Dataset
from relpos_jax.runtime import RUN_ONCE
from relpos_jax.training.state import TrainState, mesh_of_a_run
from relpos_jax.training.step import step_function


def replay(config: RunConfig, dataset: Dataset, state: TrainState, rates: Sequence[float]) -> list[float]:
    """Takes the real steps that follow `state`, which it uses up, with one of `rates` for each.

    Returns each step's loss and gradient norm in turn, and last the norm of the weights.
    """
    train, mesh = config.train, mesh_of_a_run(config)
    take_step, rows = step_function(config, mesh), sharding.own_rows(mesh, train.batch_size)
    numbers: list[float] = []
    for step, rate in enumerate(rates, int(state.step)):
        own = dataset.training_batch(train.seed, step, rows, train.batch_size, train.step_length)
        batch = sharding.from_own_rows(mesh, train.batch_size, own)
        with jax.set_mesh(mesh):
            state, measured = take_step(state, batch, rate)
        numbers += map(float, measured)
    return [*numbers, float(_norm(state.params))]


def agree(config: RunConfig, now: Sequence[float], stored: Sequence[float]) -> bool:
    """Whether the numbers differ by no more than another order of adding up would make them."""
    tolerance = 1e-2 if config.model.dtype == "bfloat16" else 1e-4
    return np.allclose(now, stored, rtol=tolerance, atol=0, equal_nan=True)


@functools.partial(jax.jit, compiler_options=RUN_ONCE)
def _norm(params: Params) -> jax.Array:
    return optax.tree.norm(params)
