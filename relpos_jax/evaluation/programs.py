"""The compiled programs that score. Each runs under the mesh that it is given."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from relpos_jax import sharding
from relpos_jax.arrays import Params
from relpos_jax.data.batch import Batch
from relpos_jax.model.architectures import LanguageModel
from relpos_jax.model.loss import TokenLosses
from relpos_jax.model.memory import Step, scan
from relpos_jax.model.state import State
from relpos_jax.model.weights import are_few
from relpos_jax.runtime import untuned


def _losses(
    model: LanguageModel,
    mesh: Mesh,
    segment_length: int | None,
    params: Params,
    state: PyTree,
    batch: Batch,
    window: int | None,
) -> tuple[PyTree, TokenLosses]:
    """Scores every target of a batch: in one pass or, given `segment_length`, as the next part of a stream."""

    def score(apply: Callable[..., Any], state: PyTree, segment: Batch) -> tuple[PyTree, TokenLosses]:
        arrays = (segment.inputs, segment.targets, state, segment.document_ids)
        narrowed = {} if window is None else {"window": window}
        found, after = apply(*arrays, **narrowed, method="token_losses")
        return after, found

    def make_step(length: int) -> Step[PyTree]:
        apply = model.for_segments({"params": params}, length)
        return lambda state, _, segment: score(apply, state, segment)

    if segment_length is None:
        _, results = score(functools.partial(model.apply, {"params": params}), None, batch)
    else:
        after, results = scan(make_step, state, batch, segment_length)
        state = sharding.constrain(after, _placed_state(model, mesh, len(batch.inputs), segment_length))
    # Every host reads every result. With one host, gathering them would only make the devices wait for each other.
    placed = sharding.replicated(mesh) if mesh.is_multi_process else sharding.by_row(mesh)
    return state, jax.lax.with_sharding_constraint(results, placed)


@functools.cache
def _jitted_losses(mesh: Mesh, is_small: bool) -> Any:
    options = untuned(mesh.devices.flat[0].platform) if is_small else {}
    return jax.jit(_losses, static_argnums=(0, 1, 2), donate_argnums=4, compiler_options=options)


def losses(model: LanguageModel, mesh: Mesh, segment_length: int | None, params: Params, *rest: Any) -> Any:
    """Runs `_losses`, compiled as suits this model."""
    return _jitted_losses(mesh, are_few(params))(model, mesh, segment_length, params, *rest)


def trace_losses(model: LanguageModel, mesh: Mesh, segment_length: int | None, params: Params, *rest: Any) -> Any:
    return _jitted_losses(mesh, are_few(params)).trace(model, mesh, segment_length, params, *rest)


@functools.partial(jax.jit, static_argnums=0)
def activations(model: LanguageModel, params: Params, batch: Batch) -> Array:
    """Makes one pass up to the last product, and returns its lanes end to end."""
    apply: Any = functools.partial(model.apply, {"params": params}, method="forward")
    return apply(batch.inputs, None, batch.document_ids)[0].x.reshape(batch.inputs.size, -1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def read_out(model: LanguageModel, mesh: Mesh, params: Params, x: Array, places: Array, targets: Array) -> TokenLosses:
    """Returns the losses of targets at some places of `activations`."""
    apply: Any = functools.partial(model.apply, {"params": params}, method="forward")
    # Only the readout's weights are used, so the compiler drops the pass that finds them.
    readout = apply(np.zeros((sharding.batch_shards(mesh), 1), np.int32))[0]._replace(x=x[places][None])
    found = readout.losses(targets[None])
    return jax.lax.with_sharding_constraint(jax.tree.map(lambda each: each[0], found), sharding.replicated(mesh))


def put(mesh: Mesh, batch: Batch) -> Batch:
    return Batch._make(sharding.from_host(x, sharding.by_row(mesh)) for x in batch)


def empty_state(model: LanguageModel, mesh: Mesh, lanes: int, segment_length: int) -> PyTree:
    shapes = _placed_state(model, mesh, lanes, segment_length)
    if isinstance(shapes, State):
        return sharding.zeros(shapes)
    return jax.jit(lambda: sharding.constrain(model.init_memory(lanes), shapes))()


def _placed_state(model: LanguageModel, mesh: Mesh, lanes: int, segment_length: int) -> PyTree:
    shapes = jax.eval_shape(lambda: model.init_stream(lanes, segment_length))
    if isinstance(shapes, State):
        return sharding.placed_ring_cache(mesh, shapes)
    return sharding.placed_by_row(mesh, model.init_memory, lanes)
