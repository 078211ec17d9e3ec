"""Makes the state that a run carries from step to step, and checks that it fits the devices."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from relpos_jax import sharding
from relpos_jax.arrays import Params
from relpos_jax.attention.dispatch import check_platform
from relpos_jax.config.schema import RunConfig
from relpos_jax.distributed import make_mesh
from relpos_jax.errors import RelposError
from relpos_jax.model.architectures import language_model
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.weights import initial_weights, run_keys, weight_shapes
from relpos_jax.runs.base_models import base_model_of
from relpos_jax.runs.subjects import subject_of
from relpos_jax.runs.weights import weights_to_train
from relpos_jax.runtime import RUN_ONCE, memory_of_a_device
from relpos_jax.training.optimizer import Optimizer


class TrainState(NamedTuple):
    """A step reads and writes just this. Checkpoints use the names of its fields."""

    step: Array
    params: Params
    optimizer: optax.OptState
    memory: PyTree
    dropout_key: Array


def state_shapes(model: ModelConfig, optimizer: Optimizer, batch_size: int, mesh: Mesh) -> TrainState:
    """Returns the state's shapes, dtypes and shardings."""

    def whole(shape: tuple[int, ...], dtype: str) -> PyTree:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding.replicated(mesh))

    weights = sharding.placed_weights(mesh, model)
    remembered = jax.eval_shape(functools.partial(optimizer.init, model), weight_shapes(model), 1.0)
    return TrainState(
        step=whole((), "int32"),
        params=weights,
        optimizer=sharding.placed_like_weights(mesh, remembered, weights),
        memory=sharding.placed_by_row(mesh, language_model(model).init_memory, batch_size),
        dropout_key=whole((2,), "uint32"),
    )


def mesh_of_a_run(config: RunConfig) -> Mesh:
    return make_mesh(config.mesh, config.train.batch_size, config.model.num_heads)


def shapes_of_a_run(config: RunConfig, mesh: Mesh) -> TrainState:
    return state_shapes(config.model, Optimizer.of(config.train), config.train.batch_size, mesh)


def initial_state(config: RunConfig, mesh: Mesh) -> TrainState:
    """Makes the state before the first step."""
    train = config.train
    params = weights_to_train(base_model_of(config), config.model, mesh, train.seed) if config.origin else None
    static = config.model, Optimizer.of(train), train.batch_size, mesh
    return _initial_state(*static, params, train.seed, train.learning_rate)


def trace_initial_state(config: RunConfig, mesh: Mesh) -> jax.stages.Traced:
    """Traces the program that draws every first weight, even those that a base model would supply."""
    train = config.train
    static = config.model, Optimizer.of(train), train.batch_size, mesh
    return _initial_state.trace(*static, None, train.seed, train.learning_rate)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), donate_argnums=4, compiler_options=RUN_ONCE)
def _initial_state(
    model: ModelConfig, optimizer: Optimizer, batch_size: int, mesh: Mesh, params: Params | None, seed: int, rate: float
) -> TrainState:
    weights_key, dropout_key = run_keys(seed)
    params = initial_weights(model, weights_key) if params is None else params
    state = TrainState(
        step=jnp.int32(0),
        params=params,
        optimizer=optimizer.init(model, params, rate),
        memory=language_model(model).init_memory(batch_size),
        dropout_key=jax.random.key_data(dropout_key),
    )
    return as_in(state, state_shapes(model, optimizer, batch_size, mesh))


def as_in(state: TrainState, shapes: TrainState) -> TrainState:
    """Casts and places a state as `shapes` says, so that one program serves every step and a resume."""
    return sharding.constrain(jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), state, shapes), shapes)


MOST_TOKENS_IN_A_STEP = 2**28


def check_devices(config: RunConfig) -> None:
    """Refuses a run whose backend, mesh, batches or state these devices cannot take."""
    check_platform(config.model.backend, jax.default_backend())
    mesh, tokens = mesh_of_a_run(config), config.train.batch_size * config.train.step_length
    if tokens > MOST_TOKENS_IN_A_STEP:
        raise RelposError(f"A step would read {tokens:,} tokens, and the limit is {MOST_TOKENS_IN_A_STEP:,}.")

    state = shapes_of_a_run(config, mesh)
    held = subject_of(config).held(state)
    needed = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(held))
    room = memory_of_a_device(mesh.local_devices)
    if needed > room:
        parameters = sum(x.size for x in jax.tree.leaves(state.params))
        raise RelposError(
            f"The model is too large: its {parameters:,} parameters, the optimizer's state and the memory need "
            f"{needed / 1e9:,.1f} GB on each device, and the limit is the {room / 1e9:,.1f} GB that one has. "
            "Make it smaller, or share it out with mesh.fsdp."
        )
