"""All that a run carries from step to step, and whether it fits."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from relpos_jax import sharding
from relpos_jax.arrays import Params
from relpos_jax.config.schema import RunConfig
from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.memory import Memory
from relpos_jax.model.transformer import Transformer
from relpos_jax.model.weights import initial_weights, run_keys
from relpos_jax.runs.base_models import BaseModel, base_model_of
from relpos_jax.runs.weights import fitting_weights
from relpos_jax.runtime import RUN_ONCE, memory_of_a_device


class TrainState(NamedTuple):
    """Its field names are those in a checkpoint, so they owe nothing to optax."""

    step: Array
    params: Params
    first_moment: Params
    second_moment: Params
    memory: Memory
    dropout_key: Array


def state_shapes(model: ModelConfig, batch_size: int, mesh: Mesh) -> TrainState:
    """The state's shapes, dtypes and shardings."""

    def whole(shape: tuple[int, ...], dtype: str) -> PyTree:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding.replicated(mesh))

    weights = sharding.placed_weights(mesh, model)
    memory = jax.eval_shape(lambda: Transformer(model).init_memory(batch_size))
    return TrainState(
        step=whole((), "int32"),
        params=weights,
        first_moment=weights,
        second_moment=weights,
        memory=sharding.placed_memory(mesh, memory),
        dropout_key=whole((2,), "uint32"),
    )


def initial_state(config: RunConfig, mesh: Mesh, base: BaseModel | None = None) -> TrainState:
    """`base` is the config's, if it is open already."""
    from_scratch = config.origin is None
    state = _initial_state(config.model, config.train.batch_size, mesh, from_scratch, config.train.seed)
    if from_scratch:
        return state
    return state._replace(params=fitting_weights(base or base_model_of(config), config.model, mesh, config.train.seed))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), compiler_options=RUN_ONCE)
def _initial_state(model: ModelConfig, batch_size: int, mesh: Mesh, draw_weights: bool, seed: int) -> TrainState:
    weights_key, dropout_key = run_keys(seed)
    shapes = state_shapes(model, batch_size, mesh)
    state = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    state = state._replace(dropout_key=jax.random.key_data(dropout_key))
    if draw_weights:
        state = state._replace(params=initial_weights(model, weights_key))
    return sharding.constrain(state, shapes)


MOST_TOKENS_IN_A_STEP = 2**28


def check_size(config: RunConfig, mesh: Mesh) -> None:
    tokens = config.train.batch_size * config.train.step_length
    if tokens > MOST_TOKENS_IN_A_STEP:
        raise RelposError(f"A step would read {tokens:,} tokens, and the limit is {MOST_TOKENS_IN_A_STEP:,}.")

    state = state_shapes(config.model, config.train.batch_size, mesh)
    held = state if config.train.steps else state.params
    needed = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(held))
    room = memory_of_a_device(mesh.local_devices)
    if needed > room:
        parameters = sum(x.size for x in jax.tree.leaves(state.params))
        raise RelposError(
            f"The model is too large: its {parameters:,} parameters, Adam's moments and the memory need "
            f"{needed / 1e9:,.1f} GB on each device, and the limit is the {room / 1e9:,.1f} GB that one has. "
            "Make it smaller, or share it out with mesh.fsdp."
        )
