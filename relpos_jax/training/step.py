"""Takes one step of training."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import chex
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from relpos_jax import sharding
from relpos_jax.arrays import Params
from relpos_jax.attention.dispatch import kernels_in
from relpos_jax.config.schema import RunConfig, TrainConfig
from relpos_jax.data.batch import Batch
from relpos_jax.model.architectures import LanguageModel, language_model
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.loss import Readout
from relpos_jax.model.memory import Memory, scan
from relpos_jax.runs import code
from relpos_jax.training.optimizer import Optimizer
from relpos_jax.training.state import (
    TrainState,
    as_in,
    mesh_of_a_run,
    shapes_of_a_run,
    state_shapes,
    trace_initial_state,
)


class Totals(NamedTuple):
    """Holds the loss and its gradient over the segments so far, and the memory after them."""

    loss: Array
    gradient: Params
    memory: Memory


class Measured(NamedTuple):
    loss: Array
    gradient_norm: Array


def forward_in_training(
    model: LanguageModel, params: Params, memory: Memory, segment: Batch, key: Array
) -> tuple[Readout, Memory]:
    """Runs a segment with dropout, up to the last product, and returns the memory after it too."""
    apply: Callable[..., Any] = functools.partial(model.apply, {"params": params}, method="forward")
    return apply(segment.inputs, memory, segment.document_ids, deterministic=False, rngs={"dropout": key})


def loss_and_gradient(
    model: LanguageModel, segment_length: int, params: Params, memory: Memory, batch: Batch, key: Array
) -> Totals:
    """Returns the mean loss over the batch's scored tokens, and its gradient.

    Gradients stop at the memory, so each segment is differentiated inside the scan, and only one
    segment's activations exist at a time.
    """
    chex.assert_equal_shape(batch)
    count = jnp.maximum(batch.scored.sum(), 1)

    def segment_loss(params: Params, memory: Memory, index: Array | int, segment: Batch) -> tuple[Array, Memory]:
        readout, memory = forward_in_training(model, params, memory, segment, jax.random.fold_in(key, index))
        return readout.weighted_loss(segment.targets, segment.scored / count), memory

    def add_segment(totals: Totals, index: Array | int, segment: Batch) -> tuple[Totals, None]:
        (loss, memory), gradient = jax.value_and_grad(segment_loss, has_aux=True)(params, totals.memory, index, segment)
        return Totals(totals.loss + loss, optax.tree.add(totals.gradient, gradient), memory), None

    nothing_yet = Totals(jnp.zeros((), jnp.float32), optax.tree.zeros_like(params), memory)
    totals, _ = scan(lambda _: add_segment, nothing_yet, batch, segment_length)
    return totals


def _train_step(
    model: ModelConfig,
    optimizer: Optimizer,
    segment_length: int,
    mesh: Mesh,
    state: TrainState,
    batch: Batch,
    rate: float,
) -> tuple[TrainState, Measured]:
    key = jax.random.fold_in(jax.random.wrap_key_data(state.dropout_key), state.step)
    totals = loss_and_gradient(language_model(model), segment_length, state.params, state.memory, batch, key)
    with jax.named_scope("optimizer"):
        norm = optax.tree.norm(totals.gradient)
        params, remembered = optimizer.update(model, state.params, state.optimizer, totals.gradient, totals.loss, rate)
    state = TrainState(state.step + 1, params, remembered, totals.memory, state.dropout_key)
    return as_in(state, state_shapes(model, optimizer, len(batch.inputs), mesh)), Measured(totals.loss, norm)


_compile = functools.partial(jax.jit, _train_step, static_argnums=(0, 1, 2, 3), donate_argnums=4)
train_step = _compile()

# A GPU otherwise adds up a scatter, such as the embedding's gradient, in any order, and picks kernels by timing them.
deterministic_step = _compile(compiler_options={"xla_gpu_deterministic_ops": True})


def step_function(config: RunConfig, mesh: Mesh) -> functools.partial[tuple[TrainState, Measured]]:
    """Returns the run's step, which takes a state, a batch and a rate. Call it with the mesh set."""
    train = config.train
    compiled = deterministic_step if train.deterministic else train_step
    return functools.partial(compiled, config.model, Optimizer.of(train), train.segment_length, mesh)


def trace_step(config: RunConfig, mesh: Mesh) -> jax.stages.Traced:
    """Traces the run's step, with no data."""
    step, state, batch = step_function(config, mesh), shapes_of_a_run(config, mesh), batch_shapes(config.train, mesh)
    with jax.set_mesh(mesh):
        return cast(Any, step.func).trace(*step.args, state, batch, 0.0)


def backend_of_a_step(config: RunConfig, mesh: Mesh) -> str:
    """Names the attention backend or kernel that is in the step's program."""
    return kernels_in(trace_step(config, mesh).jaxpr.jaxpr)


def program_of_a_run(config: RunConfig) -> str:
    """Returns the digests of the real programs that draw the run's first weights and take its steps."""
    train, mesh = config.train, mesh_of_a_run(config)
    key = config.model, Optimizer.of(train), train.batch_size, train.segment_length, train.step_length, mesh
    traces = (trace_initial_state, trace_step)
    return " ".join(code.of_program((each, key), functools.partial(each, config, mesh)) for each in traces)


def batch_shapes(train: TrainConfig, mesh: Mesh) -> Batch:
    """Returns a batch's shapes, dtypes and shardings, to compile a step with no data."""
    shape, rows = (train.batch_size, train.step_length), sharding.by_row(mesh)
    return Batch._make(jax.ShapeDtypeStruct(shape, kind, sharding=rows) for kind in ("int32", "int32", "int32", bool))
