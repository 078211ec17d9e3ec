"""Runs a model on batches, and brings each token's loss to the host."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from relpos_jax import sharding
from relpos_jax.arrays import Params, ceil_div
from relpos_jax.data.batch import Batch
from relpos_jax.evaluation import shared_program
from relpos_jax.evaluation.causality import check_causal
from relpos_jax.model.architectures import LanguageModel, language_model
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.loss import TokenLosses
from relpos_jax.model.memory import Step, scan
from relpos_jax.model.state import State, empty_cache
from relpos_jax.model.weights import weight_shapes
from relpos_jax.runs import code
from relpos_jax.runtime import memory_of_a_device

# On a CPU, for all devices together. More only spills out of the cache.
TOKENS_PER_CALL = 4096
_STREAMS = 8

# For each accelerator. These have not been tuned.
_TOKENS_FOR_AN_ACCELERATOR = 32_768
_STREAMS_FOR_AN_ACCELERATOR = 64
_CACHE_BYTES_FOR_AN_ACCELERATOR = 1 << 30


class Scored(NamedTuple):
    """A batch, each target's loss in nats, and whether it was the model's first choice."""

    batch: Batch
    nats: np.ndarray
    correct: np.ndarray


@dataclasses.dataclass(frozen=True)
class Scorer:
    """A model's weights on a mesh.

    Attributes:
        window: Narrows the model's own, with no new program.
        rehearsal: If it is given, the model does not run. This gets each program's digest and each batch instead.
    """

    config: ModelConfig
    params: Params
    mesh: Mesh
    before_batch: Callable[[], None] = lambda: None
    window: int | None = None
    rehearsal: Callable[[bytes], object] | None = None
    _found_causal: set[Hashable] = dataclasses.field(default_factory=set)

    def changed(self, **options: Any) -> Self:
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **options))

    @property
    def is_on_cpu(self) -> bool:
        return self.mesh.devices.flat[0].platform == "cpu"

    def can_share_a_program(self, window: int) -> bool:
        return window <= shared_program.WIDEST_WINDOW and self._suits_the_shared_program

    @functools.cached_property
    def _suits_the_shared_program(self) -> bool:
        return self._splits_only_rows_on_one_cpu and shared_program.suits(self.config)

    @property
    def _splits_only_rows_on_one_cpu(self) -> bool:
        return self.is_on_cpu and self.mesh.size == self.mesh.shape["data"] and not self.mesh.is_multi_process

    def in_the_shared_program(self, window: int) -> Self:
        widest = shared_program.WIDEST_WINDOW
        return dataclasses.replace(self, config=self.config.streaming(widest, memory_length=widest), window=window)

    @property
    def tokens_per_call(self) -> int:
        """Enough to keep the devices busy."""
        if self.is_on_cpu:
            return TOKENS_PER_CALL
        return _TOKENS_FOR_AN_ACCELERATOR * sharding.batch_shards(self.mesh)

    def most_streams(self, window: int) -> int:
        """In one batch. Each has a cache of `window` slots."""
        if self.is_on_cpu:
            return _STREAMS
        one_stream = jax.eval_shape(lambda: empty_cache(self.config, 1, window))
        fit = _CACHE_BYTES_FOR_AN_ACCELERATOR // sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(one_stream))
        return min(max(fit, 1), _STREAMS_FOR_AN_ACCELERATOR) * sharding.batch_shards(self.mesh)

    def rows(self, wanted: int) -> int:
        """The least batch size from `wanted` up that the mesh can split."""
        shards = sharding.batch_shards(self.mesh)
        return ceil_div(max(wanted, 1), shards) * shards

    def for_rows(self, count: int) -> Self:
        """On a CPU, with no more devices than rows. A core that would have scored padding then helps the others."""
        if count >= self.mesh.size or not self._splits_only_rows_on_one_cpu:
            return self
        mesh = self.mesh.update(devices=self.mesh.devices[:count])
        return dataclasses.replace(self, mesh=mesh, params=jax.device_put(self.params, sharding.replicated(mesh)))

    def score(self, batches: Iterable[Batch], segment_length: int | None = None) -> Iterator[Scored]:
        """Scores each batch in one pass or, given `segment_length`, as the next part of a stream."""
        cache = None
        pending: collections.deque[Scored] = collections.deque()
        for batch in batches:
            if segment_length is None and self.can_share_a_program(batch.inputs.shape[1]):
                pending.append(self._score_as_documents(batch))
            elif self.rehearsal:
                self.rehearsal(self._describe(batch, segment_length))
                pending.append(Scored(batch, np.ones(batch.scored.shape, np.float32), batch.scored))
            else:
                self._check_causal(batch, segment_length)
                cache, (nats, correct) = self._dispatch(batch, segment_length, cache)
                pending.append(Scored(batch, nats, correct))
            if len(pending) > 1:  # The device works on this batch while the host reads the one before.
                yield jax.device_get(pending.popleft())
        yield from jax.device_get(list(pending))

    def _dispatch(self, batch: Batch, segment_length: int | None, cache: PyTree, call: Any = None) -> Any:
        self.before_batch()
        model = language_model(self.config)
        with jax.set_mesh(self.mesh):
            if segment_length is not None and cache is None:
                cache = self._empty_state(model, len(batch.inputs), segment_length)
            on_devices = Batch._make(sharding.from_host(x, sharding.by_row(self.mesh)) for x in batch)
            return (call or _score)(model, self.mesh, segment_length, self.params, cache, on_devices, self.window)

    def _program(self, batch: Batch, segment_length: int | None) -> Hashable:
        """Tells apart the programs that one model's weights are scored with."""
        return self.config, self.mesh, batch.inputs.shape, segment_length, self.window is None

    def _describe(self, batch: Batch, segment_length: int | None) -> bytes:
        """Returns all that a call would depend on, but the weights and the calls before it."""
        self.before_batch()
        trace = functools.partial(self._dispatch, batch, segment_length, None, _score.trace)
        program = code.of_program(self._program(batch, segment_length), trace)
        return f"{program} {self.window}".encode() + b"".join(x.tobytes() for x in batch)

    def _check_causal(self, batch: Batch, segment_length: int | None) -> None:
        """Tries each program that has a user's code in it on its first batch. The tests vouch for our own."""
        if not (self.config.is_built_in or (program := self._program(batch, segment_length)) in self._found_causal):
            check_causal(self.config, lambda x: np.asarray(self._dispatch(x, segment_length, None)[1].nats), batch)
            self._found_causal.add(program)

    def _score_as_documents(self, batch: Batch) -> Scored:
        streamer, calls = self.in_the_shared_program(batch.inputs.shape[1]), shared_program.pack(batch, self.mesh.size)
        _, *results = zip(*streamer.score(calls, shared_program.SEGMENT_LENGTH), strict=True)
        return Scored(batch, *(shared_program.unpack(list(each), batch) for each in results))

    def _empty_state(self, model: LanguageModel, batch_size: int, segment_length: int) -> PyTree:
        shapes = _placed_state(self.mesh, model, batch_size, segment_length)
        if isinstance(shapes, State):
            return sharding.zeros(shapes)
        return jax.jit(lambda: sharding.constrain(model.init_memory(batch_size), shapes))()


def _placed_state(mesh: Mesh, model: LanguageModel, batch_size: int, segment_length: int) -> PyTree:
    shapes = jax.eval_shape(lambda: model.init_stream(batch_size, segment_length))
    if isinstance(shapes, State):
        return sharding.placed_ring_cache(mesh, shapes)
    return sharding.placed_by_row(mesh, model.init_memory, batch_size)


def longest_that_fits(model: ModelConfig, devices: Sequence[jax.Device], shards: int) -> int:
    """Roughly, the tokens of one row whose activations and cache leave half of a device's free memory to spare."""
    weights = 4 * sum(x.size for x in jax.tree.leaves(weight_shapes(model))) / shards
    in_a_layer = 8 * model.d_model + 3 * model.ff_width
    in_the_cache = 4 * model.num_layers * model.kv_heads * model.head_size
    room = (memory_of_a_device(devices) - weights) / 2
    return int(np.clip(room / (4 * (in_a_layer + in_the_cache)), 1024, 2**31))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def _score(
    model: LanguageModel,
    mesh: Mesh,
    segment_length: int | None,
    params: Params,
    cache: PyTree,
    batch: Batch,
    window: int | None,
) -> tuple[PyTree, TokenLosses]:
    def score(apply: Callable[..., Any], cache: PyTree, segment: Batch) -> tuple[PyTree, TokenLosses]:
        arrays = (segment.inputs, segment.targets, cache, segment.document_ids)
        narrowed = {} if window is None else {"window": window}
        losses, after = apply(*arrays, **narrowed, method="token_losses")
        return after, losses

    def make_step(length: int) -> Step[PyTree]:
        apply = model.for_segments({"params": params}, length)
        return lambda cache, _, segment: score(apply, cache, segment)

    if segment_length is None:
        _, results = score(functools.partial(model.apply, {"params": params}), None, batch)
    else:
        after, results = scan(make_step, cache, batch, segment_length)
        cache = sharding.constrain(after, _placed_state(mesh, model, len(batch.inputs), segment_length))
    # Every host reads every result. With one host, gathering them would only make the devices wait for each other.
    placed = sharding.replicated(mesh) if mesh.is_multi_process else sharding.by_row(mesh)
    return cache, jax.lax.with_sharding_constraint(results, placed)
