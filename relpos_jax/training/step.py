"""The training state, and one step of the optimizer."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from relpos_jax import mesh as meshes
from relpos_jax.arrays import Params
from relpos_jax.data.batch import Batch
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.loss import token_losses
from relpos_jax.model.memory import Memory
from relpos_jax.model.segments import fold_segments
from relpos_jax.model.transformer import Transformer, initial_weights, weight_shapes
from relpos_jax.runtime import RUN_ONCE
from relpos_jax.training.config import RunConfig, TrainConfig


class TrainState(NamedTuple):
    """All that a run carries. Its field names are those in a checkpoint, so they owe nothing to optax."""

    step: Array
    params: Params
    first_moment: Params
    second_moment: Params
    memory: Memory
    dropout_key: Array


class Optimizer(NamedTuple):
    """What is compiled into a step. The learning rate is an argument, so that a sweep compiles once."""

    beta1: float
    beta2: float
    weight_decay: float
    clip_norm: float | None

    @classmethod
    def of(cls, config: TrainConfig) -> "Optimizer":
        return cls(*(getattr(config, name) for name in cls._fields))


def learning_rate(config: TrainConfig, step: int) -> float:
    """The rate of the update that follows `step` finished ones."""
    total = config.schedule_steps or config.steps
    warmup = round(config.warmup * total)
    if step < warmup:
        return config.learning_rate * (step + 1) / warmup
    if config.schedule == "constant":
        return config.learning_rate
    cosine = (1 + math.cos(math.pi * min((step - warmup) / max(total - warmup, 1), 1))) / 2
    return config.learning_rate * (config.final_rate + (1 - config.final_rate) * cosine)


def state_shapes(model: ModelConfig, batch_size: int, mesh: Mesh) -> TrainState:
    """The state's shapes, dtypes and shardings."""
    weights, memory = weight_shapes(model), jax.eval_shape(lambda: Transformer(model).init_memory(batch_size))
    step, key = jax.ShapeDtypeStruct((), jnp.int32), jax.ShapeDtypeStruct((2,), jnp.uint32)
    shapes: Any = (step, weights, weights, weights, memory, key)
    whole, split = meshes.replicated(mesh), meshes.weight_shardings(mesh, weights)
    shardings = (whole, split, split, split, meshes.memory_shardings(mesh, memory), whole)
    return TrainState(*jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings))


def batch_shapes(train: TrainConfig, mesh: Mesh) -> Batch:
    """The same for a batch, to compile a step with no data."""
    shape, lanes = (train.batch_size, train.step_length), meshes.by_lane(mesh)
    return Batch._make(jax.ShapeDtypeStruct(shape, kind, sharding=lanes) for kind in ("int32", "int32", "int32", bool))


def initial_state(config: RunConfig, mesh: Mesh) -> TrainState:
    return _initial_state(config.model, config.train.batch_size, mesh, config.train.seed)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), compiler_options=RUN_ONCE)
def _initial_state(model: ModelConfig, batch_size: int, mesh: Mesh, seed: int) -> TrainState:
    weights_key, dropout_key = jax.random.split(jax.random.key(seed))
    shapes = state_shapes(model, batch_size, mesh)
    state = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    state = state._replace(params=initial_weights(model, weights_key), dropout_key=jax.random.key_data(dropout_key))
    return _place(state, shapes)


def _place(state: TrainState, shapes: TrainState) -> TrainState:
    return jax.lax.with_sharding_constraint(state, jax.tree.map(lambda x: x.sharding, shapes))


def loss_and_gradient(
    model: Transformer, segment_length: int, params: Params, memory: Memory, batch: Batch, key: Array
) -> tuple[Array, Params, Memory]:
    """The mean loss over the batch's scored tokens, its gradient, and the memory after the batch.

    Gradients stop at the memory, so each segment is differentiated inside the scan, and only one
    segment's activations exist at a time.
    """
    count = jnp.maximum(batch.scored.sum(), 1)

    def segment_loss(params: Params, memory: Memory, index: Array, segment: Batch) -> tuple[Array, Memory]:
        rngs = {"dropout": jax.random.fold_in(key, index)}
        output: Any = model.apply(
            {"params": params}, segment.inputs, memory, segment.document_ids, None, False, rngs=rngs
        )
        return jnp.where(segment.scored, token_losses(output[0], segment.targets), 0).sum() / count, output[1]

    def step(carry: Any, index: Array, segment: Batch) -> tuple[Any, None]:
        (loss, memory), gradient = jax.value_and_grad(segment_loss, has_aux=True)(params, carry[2], index, segment)
        return (carry[0] + loss, jax.tree.map(jnp.add, carry[1], gradient), memory), None

    start = (jnp.zeros((), jnp.float32), jax.tree.map(jnp.zeros_like, params), memory)
    return fold_segments(lambda _: step, start, batch, segment_length)[0]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), donate_argnums=4)
def train_step(
    model: ModelConfig,
    optimizer: Optimizer,
    segment_length: int,
    mesh: Mesh,
    state: TrainState,
    batch: Batch,
    rate: float,
) -> tuple[TrainState, dict[str, Array]]:
    key = jax.random.fold_in(jax.random.wrap_key_data(state.dropout_key), state.step)
    loss, gradient, memory = loss_and_gradient(
        Transformer(model), segment_length, state.params, state.memory, batch, key
    )
    with jax.named_scope("optimizer"):
        norm = optax.tree.norm(gradient)
        if optimizer.clip_norm is not None:
            gradient = optax.tree.scale(jnp.minimum(1, optimizer.clip_norm / norm), gradient)
        adam = optax.ScaleByAdamState(state.step, state.first_moment, state.second_moment)
        update, adam = optax.scale_by_adam(optimizer.beta1, optimizer.beta2).update(gradient, adam)

        def descend(path: tuple[Any, ...], weight: Array, update: Array) -> Array:
            decays = path[0].key.startswith("layer_") and weight.ndim > 1
            return weight - rate * (update + optimizer.weight_decay * weight if decays else update)

        params = jax.tree.map_with_path(descend, state.params, update)
    state = TrainState(adam.count, params, adam.mu, adam.nu, memory, state.dropout_key)
    return _place(state, state_shapes(model, len(batch.inputs), mesh)), {"loss": loss, "gradient_norm": norm}
