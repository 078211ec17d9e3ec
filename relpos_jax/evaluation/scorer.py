"""Turns tokens into losses. A caller says which rows to score, and each row gets the scores that it has alone."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from relpos_jax import sharding
from relpos_jax.arrays import Params, ceil_div, round_length
from relpos_jax.data.batch import Batch
from relpos_jax.data.tasks.problems import Problem
from relpos_jax.distributed import splitting_rows
from relpos_jax.errors import RelposError
from relpos_jax.evaluation import batching, layout, programs, shared_program
from relpos_jax.evaluation.batching import Plan
from relpos_jax.evaluation.causality import check_causal
from relpos_jax.evaluation.layout import Call, Rows, Tape
from relpos_jax.model.architectures import adapted
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.input_checks import check_ids
from relpos_jax.model.invariants import is_tested
from relpos_jax.model.loss import TokenLosses
from relpos_jax.runs import code

_FAST_SEGMENT = _PACKED_WIDTH = 512
_READ_OUT_AT_ONCE = 128


class Scored(NamedTuple):
    """Some targets: the row and the place of each, its loss in nats, and whether it was the model's first choice."""

    rows: np.ndarray
    places: np.ndarray
    nats: np.ndarray
    correct: np.ndarray


@dataclasses.dataclass(frozen=True)
class Scorer:
    """A model and its weights, on a mesh.

    Attributes:
        rehearsal: If it is given, rows are not scored. This gets each program's digest and each batch instead.
        most_positions: No prompt is padded to more tokens, and a longer one is refused.
    """

    model: Any
    params: Params
    mesh: Mesh
    before_batch: Callable[[], None] = lambda: None
    rehearsal: Callable[[bytes], object] | None = None
    most_positions: int | None = None
    _found_causal: set[Hashable] = dataclasses.field(default_factory=set)

    @classmethod
    def on_devices(cls, devices: Sequence[jax.Device], model: Any, params: Params, most_positions: int | None) -> Self:
        """Returns a scorer that shares its rows out among these devices, each of which has all the weights."""
        mesh = splitting_rows(devices)
        return cls(model, jax.device_put(params, sharding.replicated(mesh)), mesh, most_positions=most_positions)

    @property
    def config(self) -> ModelConfig:
        return self.model.config

    def changed(self, **options: Any) -> Self:
        return self._with(dataclasses.replace(self.config, **options))

    def streaming(self, window: int) -> Self:
        """Returns a scorer whose memory holds the window. That is one slot more than is seen, for round sizes."""
        return self._with(self.config.streaming(window, memory_length=window))

    def score(self, rows: Rows, batch_size: int | None = None) -> Iterator[Scored]:
        """Scores each row in one pass, with no memory."""
        alone, widths = self.changed(memory_length=0), layout.widths(rows.lengths)
        for width in np.unique(widths[widths > 0]).tolist():
            own = rows.only(widths == width)
            if alone._can_share_a_program(width):
                yield from alone._in_the_shared_program(own, width)
            else:
                yield from alone._run(batching.in_lanes(self.mesh, alone._tape(own, width), width, batch_size))

    def score_in_segments(
        self, rows: Rows, segment_length: int, leads: np.ndarray | int, batch_size: int | None = None
    ) -> Iterator[Scored]:
        """Scores each row from an empty memory of the model's own length. A row starts after its lead of padding."""
        width = ceil_div(int((leads + rows.lengths).max()), segment_length) * segment_length
        plan = batching.in_lanes(self.mesh, Tape.in_turn(rows, width, leads), width, batch_size)
        return self._run(plan, segment_length)

    def stream(
        self, rows: Rows, window: int, segment_length: int, batch_size: int | None = None, may_recut: bool = False
    ) -> Iterator[Scored]:
        """Scores rows of any length through a memory that holds `window` keys.

        Args:
            may_recut: Whether faster segments may be used, for a model that scores the same in any.
        """
        lengths, recuts = rows.lengths, may_recut and self._scores_alike_in_any_segments
        window, segment_length = (min(each, int(lengths.max())) for each in (window, segment_length))
        if recuts and batch_size is None and self._can_share_a_program(window):
            yield from self._in_the_shared_program(rows, window)
            return

        # Rows that fit the window take one pass if they are many, or if a scaling must follow their own length.
        is_short, padded = lengths < window, np.maximum(lengths, segment_length)
        are_many = layout.is_worth_a_program(padded[is_short].sum(), padded.sum())
        is_short &= (recuts and are_many) or (self.config.follows_the_length and self.config.is_relative)
        yield from self.score(rows.only(is_short), batch_size)

        if recuts:  # Long segments read the cache less often, but each row is padded to a whole number of them.
            segment_length = max(segment_length, min(window, _FAST_SEGMENT, int(lengths[~is_short].mean()) // 8))
        plan = batching.in_streams(self.mesh, self.config, rows.only(~is_short), window, segment_length, batch_size)
        yield from self.streaming(window)._run(plan, segment_length)

    def score_answers(self, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[TokenLosses]:
        """Takes prompts with their answers, and returns the losses of each answer's tokens. Only those get logits."""
        answers = [np.array(answer, np.int32) for _, answer in pairs]
        check_ids(self.config, np.concatenate(answers))
        return self._at_the_ends([(*prompt, *answer[:-1]) for prompt, answer in pairs], answers)

    # What may be done to rows on the way.

    def _with(self, config: ModelConfig) -> Self:
        return dataclasses.replace(self, model=self.model.clone(config=config))

    @property
    def _scores_alike_in_any_segments(self) -> bool:
        return is_tested(self.model) and self.config.is_relative and self.config.allows_memory

    @property
    def _scores_alike_beside_others(self) -> bool:
        restarts = self.config.is_relative or self.config.scheme.restarts_in_each_document()
        return is_tested(self.model) and restarts and self.config.allows_memory

    def _tape(self, rows: Rows, width: int) -> Tape:
        return Tape.packed(rows, width) if self._scores_alike_beside_others else Tape.in_turn(rows, width)

    def _can_share_a_program(self, window: int) -> bool:
        fits = window <= shared_program.sizes(self.mesh).widest_window
        return fits and self._scores_alike_in_any_segments and shared_program.suits(self.config, self.mesh)

    def _in_the_shared_program(self, rows: Rows, window: int) -> Iterator[Scored]:
        widest_window, segment_length, width = shared_program.sizes(self.mesh)
        plan = batching.in_streams(self.mesh, self.config, rows, window, 1, 1, width)
        return self.streaming(widest_window)._run(plan, segment_length, window)

    def _in_round_lanes(self, rows: Rows) -> Iterator[Plan]:
        """Prompts come a few at a time and in any lengths. So their shapes are rounded up, and serve again."""
        widths, longest = rows.lengths, int(rows.lengths.max())
        if self.most_positions and longest > self.most_positions:
            raise RelposError(
                f"The text needs {longest:,} positions, and the scheme has trained {self.most_positions:,}."
            )
        if self.config.allows_memory:  # Any other scheme draws its positions for the width.
            least = min(_PACKED_WIDTH, int(widths.sum())) if self._scores_alike_beside_others else 1
            widths = np.clip([round_length(max(n, least)) for n in widths.tolist()], 1, self.most_positions)
        for width in np.unique(widths).tolist():
            yield batching.in_round_lanes(self.mesh, self._tape(rows.only(widths == width), width), width)

    # How calls are run.

    def _run(self, plan: Plan, segment_length: int | None = None, window: int | None = None) -> Iterator[Scored]:
        """Runs each call, and reads its results while the devices work on the next. `window` narrows the model's."""
        model, mesh, params = adapted(self.model), plan.mesh, self._params_on(plan.mesh)

        def dispatch(batch: Batch, state: PyTree = None, program: Any = programs.losses) -> Any:
            self.before_batch()
            with jax.set_mesh(mesh):
                if segment_length is not None and state is None:
                    state = programs.empty_state(model, mesh, len(batch.inputs), segment_length)
                return program(model, mesh, segment_length, params, state, programs.put(mesh, batch), window)

        def dispatched() -> Iterator[tuple[Call, Any]]:
            state = None
            for call in plan.calls:
                batch = call.batch
                key = self.config, mesh, batch.inputs.shape, segment_length, window is None
                if self.rehearsal:
                    self.before_batch()
                    digest = code.of_program(key, functools.partial(dispatch, batch, None, programs.trace_losses))
                    self.rehearsal(f"{digest} {window}".encode() + b"".join(x.tobytes() for x in batch))
                    losses = np.ones(batch.scored.shape, np.float32), batch.scored
                else:
                    self._check_causal(key, lambda x: np.asarray(dispatch(x)[1].nats), batch)
                    state, losses = dispatch(batch, state if call.goes_on else None)
                yield call, losses

        results, ahead = itertools.tee(dispatched())
        next(ahead, None)
        for (batch, places, _), losses in results:
            next(ahead, None)
            yield Scored._make(x[batch.scored] for x in (batch.document_ids, places, *jax.device_get(losses)))

    def _at_the_ends(self, inputs: list[tuple[int, ...]], targets: list[np.ndarray]) -> list[TokenLosses]:
        """Returns the losses of the targets that end each input.

        Equal inputs, as the options of a question may have, share one row.
        """
        askers: dict[tuple[int, ...], list[int]] = {}
        for i, each in enumerate(inputs):
            askers.setdefault(each, []).append(i)
        texts, by_row = [np.array(each, np.int32) for each in askers], list(askers.values())
        check_ids(self.config, np.concatenate(texts))
        rows = Rows.of([Problem(each, np.roll(each, -1), each >= 0) for each in texts], padding=0)

        alone, scheme = self.changed(memory_length=0), self.config.scheme
        if not scheme.is_relative() and hasattr(scheme, "per_document"):  # A row alone scores the same either way.
            alone = alone.changed(scheme=scheme.clone(per_document=True))
        counts, found = list(map(len, targets)), {}
        for plan in alone._in_round_lanes(rows):
            for batch, places, _ in plan.calls:
                ids = batch.document_ids
                ends = np.flatnonzero(batch.scored & (places == rows.lengths[ids] - 1)) + 1
                own = {i: np.arange(end - counts[i], end) for end in ends for i in by_row[ids.flat[end - 1]]}
                wanted = np.concatenate([targets[i] for i in own])
                results = alone._read_out(plan.mesh, batch, np.concatenate(list(own.values())), wanted)
                for i, stop in zip(own, itertools.accumulate(counts[i] for i in own), strict=True):
                    found[i] = _cut(results, stop - counts[i], stop)
        return [found[i] for i in range(len(inputs))]

    def _read_out(self, mesh: Mesh, batch: Batch, places: np.ndarray, targets: np.ndarray) -> TokenLosses:
        """Makes one pass, and then the logits at only these places of it, a few at a time."""
        model, params = adapted(self.model), self._params_on(mesh)

        def read_out(batch: Batch, *asked: Any) -> PyTree:
            self.before_batch()
            count = len(asked[0])
            asked = jax.tree.map(lambda y: np.pad(y, (0, -count % _READ_OUT_AT_ONCE)).astype(np.int32), asked)
            with jax.set_mesh(mesh):
                x = programs.activations(model, params, programs.put(mesh, batch))
                few = (_cut(asked, i, i + _READ_OUT_AT_ONCE) for i in range(0, count, _READ_OUT_AT_ONCE))
                parts = [programs.read_out(model, mesh, params, x, *each) for each in few]
            return jax.tree.map(lambda *each: np.concatenate(each)[:count], *jax.device_get(parts))

        def every_loss(batch: Batch) -> np.ndarray:
            losses = read_out(batch, np.arange(batch.targets.size), batch.targets.ravel())
            return losses.nats.reshape(batch.targets.shape)

        self._check_causal((self.config, mesh, batch.inputs.shape), every_loss, batch)
        return read_out(batch, places, targets)

    def _params_on(self, mesh: Mesh) -> Params:
        return self.params if mesh == self.mesh else jax.device_put(self.params, sharding.replicated(mesh))

    def _check_causal(self, program: Hashable, losses_of: Callable[[Batch], np.ndarray], batch: Batch) -> None:
        """Tries each program on its first batch."""
        if not (is_tested(self.model) or program in self._found_causal):
            check_causal(self.config, losses_of, batch)
            self._found_causal.add(program)


def _cut(arrays: PyTree, start: int, stop: int) -> PyTree:
    return jax.tree.map(lambda x: x[start:stop], arrays)
