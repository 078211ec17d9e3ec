"""All that a study found out about one variant."""

import dataclasses
import statistics

import jax

from relpos_jax.evaluation.probe import Probe
from relpos_jax.evaluation.results import Results
from relpos_jax.model.weights import weight_shapes
from relpos_jax.runs.metrics_log import LogRow
from relpos_jax.runs.provenance import Provenance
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
        records: What made each seed's run.
    """

    variant: Variant
    results: Results
    metrics: dict[int, list[LogRow]]
    sweep: dict[float, float]
    failures: dict[int, str]
    probe: Probe | None
    records: dict[int, Provenance | None]

    @property
    def name(self) -> str:
        return self.variant.name

    @property
    def measured(self) -> list[Row]:
        """The headline metric's rows that are not gaps."""
        rows = self.results.where({"metric": self.variant.evaluator.metrics[0].name}).rows
        return [row for row in rows if row["value"] is not None]

    @property
    def trained_distance(self) -> int:
        return self.variant.config.trained_lengths.keys - 1

    @property
    def evaluated_distance(self) -> int:
        return max((row["longest_distance"] for row in self.measured), default=0)

    @property
    def parameters(self) -> int:
        return sum(x.size for x in jax.tree.leaves(weight_shapes(self.variant.config.model)))

    @property
    def tokens_per_second(self) -> float | None:
        """The median in training. A log's first row is left out, because it includes compiling."""
        speeds = [
            row["tokens_per_second"] for log in self.metrics.values() for row in log[1:] if "tokens_per_second" in row
        ]
        return statistics.median(speeds) if speeds else None
