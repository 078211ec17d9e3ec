"""A few steps of a run that are thrown away. Their numbers show whether other code would train it the same."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
import optax

from relpos_jax import distributed, sharding
from relpos_jax.arrays import Params, chosen_precision
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.dataset import Dataset
from relpos_jax.runtime import RUN_ONCE
from relpos_jax.training.state import initial_state
from relpos_jax.training.step import step_function

# Numbers count as the same within so many times what rounding alone does to them, and always within this share.
_TIMES_THE_NOISE, _LEAST_TOLERANCE = 10, 1e-5


def first_steps(config: RunConfig, dataset: Dataset, rates: Sequence[float], noise: float = 0.0) -> list[float]:
    """The loss and the gradient's norm at each of these learning rates in turn, and last the norm of the weights.

    Args:
        noise: Each first weight is moved by about this share of itself.
    """
    train = config.train
    mesh = distributed.make_mesh(config.mesh, train.batch_size, config.model.num_heads)
    take_step, rows = step_function(config, mesh), sharding.own_rows(mesh, train.batch_size)
    state = initial_state(config, mesh)
    numbers: list[float] = []
    if noise:
        state = state._replace(params=_perturbed(state.params, noise))
    for step, rate in enumerate(rates):
        own = dataset.training_batch(train.seed, step, rows, train.batch_size, train.step_length)
        batch = sharding.from_own_rows(mesh, train.batch_size, own)
        with jax.set_mesh(mesh):
            state, measured = take_step(state, batch, rate)
        numbers += map(float, measured)
    return [*numbers, float(_norm(state.params))]


def repeats(config: RunConfig, dataset: Dataset, rates: Sequence[float], stored: Sequence[float | None]) -> bool:
    """Whether `first_steps` gives the numbers that are stored, but for rounding. None stands for any number."""
    is_known = np.array([each is not None for each in stored])
    before, now = np.array(stored, float)[is_known], np.array(first_steps(config, dataset, rates))[is_known]
    if np.allclose(now, before, rtol=_LEAST_TOLERANCE, atol=0, equal_nan=True):
        return True
    is_coarse = config.model.dtype == "bfloat16" or chosen_precision()
    noisy = [first_steps(config, dataset, rates, sign * (2**-9 if is_coarse else 2**-21)) for sign in (1, -1)]
    rounding = np.nan_to_num(np.abs(np.array(noisy)[:, is_known] - now).max(axis=0))
    tolerance = _TIMES_THE_NOISE * rounding + _LEAST_TOLERANCE * np.abs(before)
    return bool(np.all((np.abs(now - before) <= tolerance) | (np.isnan(now) & np.isnan(before))))


def _perturbed(params: Params, noise: float) -> Params:
    def perturb(params: Params) -> Params:
        drawn = optax.tree.random_like(jax.random.key(0), params)
        return jax.tree.map(lambda x, z: x * (1 + noise * z), params, drawn)

    shardings = jax.tree.map(lambda x: x.sharding, params)
    return jax.jit(perturb, out_shardings=shardings, donate_argnums=0, compiler_options=RUN_ONCE)(params)


@functools.partial(jax.jit, compiler_options=RUN_ONCE)
def _norm(params: Params) -> jax.Array:
    return optax.tree.norm(params)
