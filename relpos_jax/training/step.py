"""Takes steps of training: one in each dispatch or, for a small run, several."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from relpos_jax import sharding
from relpos_jax.arrays import Params
from relpos_jax.attention.dispatch import kernels_in
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.batch import Batch
from relpos_jax.model.architectures import LanguageModel, language_model
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.loss import Readout
from relpos_jax.model.memory import Memory, scan
from relpos_jax.runs import code
from relpos_jax.runtime import untuned
from relpos_jax.training.optimizer import Optimizer
from relpos_jax.training.state import (
    TrainState,
    as_in,
    mesh_of_a_run,
    shapes_of_a_run,
    state_shapes,
    trace_initial_state,
)
from relpos_jax.training.usage import flops_per_token

# Either takes some milliseconds.
_MOST_FLOPS_OF_A_SMALL_STEP, _MOST_FLOPS_OF_A_SMALL_STEP_ON_A_CPU = 5e11, 2e9
_SMALL_STEPS_AT_ONCE = 16


class Totals(NamedTuple):
    """Holds the loss and its gradient over the segments so far, and the memory after them."""

    loss: Array
    gradient: Params
    memory: Memory


class Steps(NamedTuple):
    """Holds the batch and the rate of each step of a dispatch, along a first axis. Only the first `number` count."""

    batches: Batch
    rates: np.ndarray
    number: int

    @classmethod
    def of(cls, most: int, batch_size: int, mesh: Mesh, own_rows: Sequence[Batch], rates: Sequence[float]) -> Self:
        """Takes this host's rows of each batch, pads them to `most` steps, and sends them to the devices."""
        idle = most - len(rates)
        batches = Batch._make(map(np.stack, zip(*own_rows, *[own_rows[-1]] * idle, strict=True)))
        placed = sharding.from_own_rows(mesh, batch_size, batches)
        return cls(placed, np.array([*rates, *[0] * idle], np.float32), len(rates))


class Measured(NamedTuple):
    loss: Array
    gradient_norm: Array

    def by_step(self, count: int) -> list[list[float]]:
        """Waits for a dispatch, and returns the fields of each of its first `count` steps."""
        return np.transpose(jax.device_get(self))[:count].tolist()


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
    rate: Any,
) -> tuple[TrainState, Measured]:
    key = jax.random.fold_in(jax.random.wrap_key_data(state.dropout_key), state.step)
    totals = loss_and_gradient(language_model(model), segment_length, state.params, state.memory, batch, key)
    with jax.named_scope("optimizer"):
        norm = optax.tree.norm(totals.gradient)
        params, remembered = optimizer.update(model, state.params, state.optimizer, totals.gradient, totals.loss, rate)
    state = TrainState(state.step + 1, params, remembered, totals.memory, state.dropout_key)
    return as_in(state, state_shapes(model, optimizer, len(batch.inputs), mesh)), Measured(totals.loss, norm)


def _train_steps(
    model: ModelConfig,
    optimizer: Optimizer,
    segment_length: int,
    mesh: Mesh,
    state: TrainState,
    steps: Steps,
) -> tuple[TrainState, Measured]:
    """One program takes any count of steps, so no number depends on where a dispatch begins or ends."""

    def take(i: Array | int, so_far: tuple[TrainState, Measured]) -> tuple[TrainState, Measured]:
        batch = Batch._make(x[i] for x in steps.batches)
        state, measured = _train_step(model, optimizer, segment_length, mesh, so_far[0], batch, steps.rates[i])
        return state, Measured._make(each.at[i].set(x) for each, x in zip(so_far[1], measured, strict=True))

    start = state, Measured._make(jnp.zeros_like(steps.rates) for _ in Measured._fields)
    state, measured = take(0, start) if len(steps.rates) == 1 else jax.lax.fori_loop(0, steps.number, take, start)
    return as_in(state, state_shapes(model, optimizer, steps.batches.inputs.shape[1], mesh)), measured


def is_small(config: RunConfig, platform: str) -> bool:
    """Returns whether a step is so short that the host's work for it, and compiling, are much of the run's time."""
    flops = flops_per_token(config) * config.train.batch_size * config.train.step_length
    return flops <= (_MOST_FLOPS_OF_A_SMALL_STEP_ON_A_CPU if platform == "cpu" else _MOST_FLOPS_OF_A_SMALL_STEP)


def steps_at_once(config: RunConfig, mesh: Mesh) -> int:
    """Returns the most steps in one dispatch, which is as long as a signal may have to wait."""
    return _SMALL_STEPS_AT_ONCE if is_small(config, mesh.devices.flat[0].platform) else 1


def step_function(config: RunConfig, mesh: Mesh) -> functools.partial[tuple[TrainState, Measured]]:
    """Returns the run's program, which takes a state and `Steps`. Call it with the mesh set."""
    train, platform = config.train, mesh.devices.flat[0].platform
    options = untuned(platform) if is_small(config, platform) else {}
    if train.deterministic:  # A GPU otherwise adds up a scatter, such as the embedding's gradient, in any order.
        options["xla_gpu_deterministic_ops"] = True
    jitted = jax.jit(_train_steps, static_argnums=(0, 1, 2, 3), donate_argnums=4, compiler_options=options)
    return functools.partial(jitted, config.model, Optimizer.of(train), train.segment_length, mesh)


def trace_step(config: RunConfig, mesh: Mesh) -> jax.stages.Traced:
    """Traces the run's program, with no data."""
    step, most, train = step_function(config, mesh), steps_at_once(config, mesh), config.train
    shape, rows = (most, train.batch_size, train.step_length), sharding.by_step_and_row(mesh)
    batches = Batch._make(jax.ShapeDtypeStruct(shape, x.dtype, sharding=rows) for x in Batch.empty((0,)))
    steps = Steps(batches, np.zeros(most, np.float32), 1)
    with jax.set_mesh(mesh):
        return cast(Any, step.func).trace(*step.args, shapes_of_a_run(config, mesh), steps)


def backend_of_a_step(config: RunConfig, mesh: Mesh) -> str:
    """Names the attention backend or kernel that is in the step's program."""
    return kernels_in(trace_step(config, mesh).jaxpr.jaxpr)


def what_decides_the_programs(config: RunConfig) -> Hashable:
    """On one mesh, runs that agree in this share their programs, whatever their seeds, rates and data."""
    train = config.train
    return config.model, Optimizer.of(train), train.batch_size, train.segment_length, train.step_length


def program_of_a_run(config: RunConfig) -> str:
    """Returns the digests of the real programs that draw the run's first weights and take its steps."""
    mesh, traces = mesh_of_a_run(config), (trace_initial_state, trace_step)
    key = what_decides_the_programs(config), mesh
    return " ".join(code.of_program((each, key), functools.partial(each, config, mesh)) for each in traces)
