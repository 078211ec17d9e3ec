"""Runs a model on batches, and brings each token's loss to the host."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from relpos_jax import mesh as meshes
from relpos_jax.arrays import Params
from relpos_jax.data.batch import Batch
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.loss import token_losses
from relpos_jax.model.segments import fold_segments, make_segment_step
from relpos_jax.model.transformer import Transformer


class Scored(NamedTuple):
    """A batch, each target's loss in nats, and whether it was the model's first choice."""

    batch: Batch
    nats: np.ndarray
    correct: np.ndarray


@dataclasses.dataclass(frozen=True)
class Scorer:
    """A model's weights on a mesh."""

    config: ModelConfig
    params: Params
    mesh: Mesh
    before_batch: Callable[[], None] = lambda: None

    def changed(self, **options: Any) -> "Scorer":
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **options))

    def rows(self, wanted: int) -> int:
        """The least batch size from `wanted` up that the mesh can split."""
        lanes = meshes.lane_count(self.mesh)
        return -(-max(wanted, 1) // lanes) * lanes

    def score(self, batches: Iterable[Batch], segment_length: int | None = None) -> Iterator[Scored]:
        """Scores each batch in one pass or, given `segment_length`, as the next part of a stream."""
        model, cache, pending = Transformer(self.config), None, []
        for batch in batches:
            self.before_batch()
            with jax.set_mesh(self.mesh):
                if segment_length is not None and cache is None:
                    shapes = jax.eval_shape(functools.partial(model.init_cache, len(batch.inputs)))
                    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
                    cache = meshes.from_host(meshes.memory_shardings(self.mesh, shapes), zeros)
                arrays = meshes.from_host((meshes.by_lane(self.mesh),) * 3, tuple(batch[:3]))
                cache, results = _score(model, self.mesh, segment_length, self.params, cache, arrays)
            pending.append((batch, *results))
            if len(pending) > 1:  # The device works on this batch while the host reads the one before.
                yield Scored(*jax.device_get(pending.pop(0)))
        yield from (Scored(*jax.device_get(each)) for each in pending)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def _score(model: Transformer, mesh: Mesh, segment_length: int | None, params: Params, cache: Any, arrays: Any) -> Any:
    def score_with(run: Any, cache: Any, _: Any, segment: Any) -> Any:
        inputs, targets, document_ids = segment
        logits, cache = run(inputs, cache, document_ids)
        return cache, (token_losses(logits, targets), logits.argmax(-1) == targets)

    def make_step(length: int) -> Any:
        return functools.partial(score_with, make_segment_step(model, {"params": params}, length))

    if segment_length is None:
        _, results = score_with(functools.partial(model.apply, {"params": params}), None, 0, arrays)
    else:
        cache, results = fold_segments(make_step, cache, arrays, segment_length)
        cache = jax.lax.with_sharding_constraint(cache, meshes.memory_shardings(mesh, cache))
    # Every host reads every result. With one host, gathering them would only make the devices wait for each other.
    placed = meshes.replicated(mesh) if mesh.is_multi_process else meshes.by_lane(mesh)
    return cache, jax.lax.with_sharding_constraint(results, placed)
