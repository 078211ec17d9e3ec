"""Works out the lengths that a model's weights have seen, for evaluation, generation and the report."""

import dataclasses
from typing import Self

from relpos_jax.model.config import ModelConfig
from relpos_jax.options import Checked, Count, Natural, NonNegative


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainedLengths(Checked):
    """Training reached these lengths, in a run or in any that its weights came from.

    Attributes:
        keys: The most keys that one query saw.
        positions: The absolute positions, and so the rows of a table of them, that were trained.
        unscaled_keys: The length of plain RoPE that has the angles that were seen. A scaling stretches this.
        task_sizes: The largest problem of each task.
    """

    keys: Natural = 0
    positions: Natural = 0
    unscaled_keys: NonNegative = 0.0
    task_sizes: dict[str, Count] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_training(cls, model: ModelConfig, segment_length: int, longest_document: int | None) -> Self:
        """Returns the lengths that one run reaches. No query sees beyond its own document."""
        offered = segment_length + model.memory_length
        reached = min(offered, longest_document or offered)
        keys = model.most_keys(reached)
        longest = min(segment_length, reached) if model.scheme.restarts_in_each_document() else segment_length
        positions = model.scheme.trained_positions(longest)
        scalings = [scaling for scheme in model.schemes if (scaling := scheme.rope_scaling())]
        unscaled = min((scaling.unscaled(keys) for scaling in scalings), default=keys)
        return cls(keys=keys, positions=positions, unscaled_keys=unscaled)

    def joined(self, other: "TrainedLengths") -> "TrainedLengths":
        tasks = self.task_sizes | other.task_sizes
        return TrainedLengths(
            keys=max(self.keys, other.keys),
            positions=max(self.positions, other.positions),
            unscaled_keys=max(self.unscaled_keys, other.unscaled_keys),
            task_sizes={task: max(each.task_sizes.get(task, 0) for each in (self, other)) for task in tasks},
        )

    def within(self, model: ModelConfig) -> Self:
        """Cuts the keys to the model's table of positions, which may be newer or shorter than the other weights."""
        limit = model.longest_segment(self.positions)
        return dataclasses.replace(self, keys=min(self.keys, limit + model.memory_length)) if limit else self

    def context_length(self, model: ModelConfig) -> int:
        """Returns the keys that `model` can use: those that were trained on, or as many as its scaling reaches."""
        factors = [scaling.factor for scheme in model.schemes if (scaling := scheme.rope_scaling())]
        length = model.most_keys(max(self.keys, round(self.unscaled_keys * min(factors, default=0))))
        return min(length, model.longest_segment(self.positions) or length)
