"""All that a study found out about one variant."""

import dataclasses
import statistics
from typing import Any

import jax

from relpos_jax.model.transformer import weight_shapes
from relpos_jax.study.plan import Variant
from relpos_jax.tables import Row


@dataclasses.dataclass(frozen=True)
class Outcome:
    """
    Attributes:
        variant: At the learning rate that is reported.
        metrics: Each seed's training log.
        sweep: Each learning rate's mean score on validation, NaN if a seed diverged.
        failures: Why each diverged seed did.
        probe: What `evaluation.probe` saw in the first seed that trained.
    """

    variant: Variant
    rows: list[Row]
    by_position: list[Row]
    metrics: dict[int, list[dict[str, Any]]]
    sweep: dict[float, float]
    failures: dict[int, str]
    probe: dict[str, Any] | None

    @property
    def name(self) -> str:
        return self.variant.name

    @property
    def parameters(self) -> int:
        return sum(x.size for x in jax.tree.leaves(weight_shapes(self.variant.config.model)))

    @property
    def tokens_per_second(self) -> float | None:
        """The median in training. A log's first row is left out, because it includes compiling."""
        speeds = [row["tokens_per_second"] for log in self.metrics.values() for row in log[1:]]
        return statistics.median(speeds) if speeds else None
