"""Sorts a study's results into tables of variants by lengths, with their intervals."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from scipy import special

from relpos_jax.evaluation.copying import Copying
from relpos_jax.evaluation.harness.measuring import PROTOCOL as HARNESS
from relpos_jax.evaluation.intervals import ByUnit
from relpos_jax.evaluation.metrics import OF_CONTEXT, TABULATED, Metric
from relpos_jax.evaluation.probe import Probe
from relpos_jax.evaluation.results import Results
from relpos_jax.model.weights import weight_shapes
from relpos_jax.runs.metrics_log import LogRow
from relpos_jax.runs.provenance import Provenance
from relpos_jax.study.plan import Variant
from relpos_jax.study.text_tables import TextTable
from relpos_jax.tables import Row


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Holds all that a study measured of one variant.

    Attributes:
        variant: The variant, at the learning rate that is reported.
        metrics: Each seed's training log.
        sweep: Each learning rate's mean score on validation, NaN if a seed diverged.
        failures: The reason for each seed that diverged.
        probe: What `evaluation.probe` saw in the first seed that trained.
        records: What made each seed's run.
        copying: What the copying probe found in each seed, on text.
    """

    variant: Variant
    results: Results
    metrics: dict[int, list[LogRow]]
    sweep: dict[float, float]
    failures: dict[int, str]
    probe: Probe | None
    records: dict[int, Provenance | None]
    copying: dict[int, Copying] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.variant.name

    @property
    def measured(self) -> list[Row]:
        """Returns the headline metric's rows that have a value."""
        rows = self.results.where({"metric": self.variant.evaluator.metrics[0].name}).rows
        return [row for row in rows if row["value"] is not None]

    @property
    def corpus(self) -> str:
        return self.variant.measured_on.fingerprint[:12]

    @property
    def has_values(self) -> bool:
        return any(row["value"] is not None for row in self.results.rows)

    @property
    def training_length(self) -> int:
        return self.variant.config.training_length

    @property
    def memory(self) -> int:
        return self.variant.config.model.memory_length

    @property
    def trained_tokens(self) -> int:
        train = self.variant.config.train
        return train.steps * train.batch_size * train.step_length

    @property
    def trained_keys(self) -> int:
        """Returns the most keys that a query saw in this run's own steps or, if it has none, in its base model's."""
        config, ever = self.variant.config, self.variant.config.trained_lengths.keys
        own = config.model.most_keys(config.train.segment_length + self.memory)
        return min(own, ever) if self.trained_tokens else ever

    def seen(self, length: int) -> int:
        """Returns how much of this length any query saw. A window may cut a text short, but not a task's problem."""
        rows = [row for row in self.results.rows if row["length"] == length and row.get("longest_distance") is not None]
        keys = max((row["longest_distance"] + 1 for row in rows), default=length)
        return length if self.variant.config.measured_task else min(keys, length)

    @property
    def parameters(self) -> int:
        return sum(x.size for x in jax.tree.leaves(weight_shapes(self.variant.config.model)))

    @property
    def tokens_per_second(self) -> float | None:
        """Returns the median speed in training. A log's first row is left out, because it includes compiling."""
        speeds = [speed for log in self.metrics.values() for row in log[1:] if (speed := row.get("tokens_per_second"))]
        return statistics.median(speeds) if speeds else None


BySeed = Mapping[int, float]
Name = TypeVar("Name")
Item = TypeVar("Item")
LEVEL = 0.05
MOST_NAMES = 5  # A sentence lists no more variants than this.


def grouped(pairs: Iterable[tuple[Name, Item]]) -> dict[Name, list[Item]]:
    groups: dict[Name, list[Item]] = {}
    for name, item in pairs:
        groups.setdefault(name, []).append(item)
    return groups


def if_unequal(amounts: Iterable[tuple[int, str]]) -> str | None:
    """Lists each amount with the variants that have it, unless all have the same."""
    groups = grouped(dict.fromkeys(amounts))
    if len(most := max(groups.values(), key=len, default=[])) > MOST_NAMES:
        most[:] = ["the rest"]
    return "; ".join(f"{n:,} for {', '.join(groups[n])}" for n in sorted(groups)) if len(groups) > 1 else None


class Estimate(NamedTuple):
    """Holds a mean, and the half-width of its 95% Student-t interval. A single value has no interval.

    Attributes:
        documents: The number of documents, if the interval is over those and not over seeds.
        leaves_out_the_seed: The interval is over documents, and another seed would have trained other weights.
    """

    mean: float
    margin: float | None
    seeds: int
    documents: int = 0
    leaves_out_the_seed: bool = False

    @property
    def separated(self) -> bool:
        """Says whether the interval leaves out zero."""
        return self.margin is not None and abs(self.mean) > self.margin

    @property
    def p_value(self) -> float | None:
        """Returns the p-value of the two-sided t-test that the mean is zero."""
        degrees = (self.documents or self.seeds) - 1
        if self.margin is None or degrees < 1:
            return None
        if self.margin == 0:
            return float(self.mean == 0)
        t = abs(self.mean) / self.margin * special.stdtrit(degrees, 0.975)
        return float(2 * special.stdtr(degrees, -t))


def estimate(values: BySeed) -> Estimate | None:
    x = np.array(list(values.values()), np.float64)
    if len(x) < 2:
        return Estimate(float(x[0]), None, 1) if len(x) else None
    margin = special.stdtrit(len(x) - 1, 0.975) * x.std(ddof=1) / math.sqrt(len(x))
    return Estimate(float(x.mean()), float(margin), len(x))


def paired_difference(a: BySeed, b: BySeed) -> Estimate | None:
    """Estimates a - b over the seeds that both have. A seed starts the weights that they share at the same values."""
    return estimate({seed: a[seed] - b[seed] for seed in a if seed in b})


def holm(p_values: Mapping[Name, float]) -> dict[Name, float]:
    """Applies Holm's (1979) correction, after which any true null comes out below a level with at most that chance."""
    raised, floor = {}, 0.0
    for rank, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        floor = raised[name] = min(max(floor, (len(p_values) - rank) * p_values[name]), 1.0)
    return raised


def corrected(differences: Mapping[Name, Estimate]) -> dict[Name, float]:
    """Returns the p-value of each difference that has one, after Holm's correction for all of them."""
    return holm({name: p for name, each in differences.items() if (p := each.p_value) is not None})


def outlier(values: BySeed) -> int | None:
    """Returns any seed that is further from the others' mean than 4 times their range, 5% of that mean, and 0.05."""
    for seed, value in values.items():
        others = [each for other, each in values.items() if other != seed]
        if len(others) > 1 and abs(value - np.mean(others)) > max(4 * np.ptp(others), 0.05 * np.mean(others), 0.05):
            return seed
    return None


NO_VALUE = "n/a"
_ON_TEXT = {"chunked": "scored in chunks", "sliding": "scored in sliding windows", "memory": "scored as a stream"}
_ROUNDING = 1e-5  # Two programs that compute the same can differ by this much in every document alike.


@dataclasses.dataclass(eq=False)
class ScoreTable:
    """Holds each seed's value for each variant and length, in one metric under one protocol on one corpus.

    Attributes:
        margins: For each variant and length, half of each seed's own interval over the text, where that is shown.
        by_document: The rows of loss_by_document.csv, for each variant and length.
        reasons: Why values are missing, for each variant and length.
        scored: How much each variant was scored on, in words.
        untrained: The variants of no steps. Each is one measurement, which no seed changes.
    """

    metric: Metric
    protocol: str
    split: str
    corpus: str
    title: str = ""
    values: dict[str, dict[int, dict[int, float]]] = dataclasses.field(default_factory=dict)
    margins: dict[tuple[str, int], list[float]] = dataclasses.field(default_factory=dict)
    by_document: dict[tuple[str, int], list[Row]] = dataclasses.field(default_factory=dict)
    untrained: set[str] = dataclasses.field(default_factory=set)
    remarks: dict[str, None] = dataclasses.field(default_factory=dict)
    reasons: dict[tuple[str, int], dict[str, None]] = dataclasses.field(default_factory=dict)
    seeds: dict[int, None] = dataclasses.field(default_factory=dict)
    scored: dict[str, None] = dataclasses.field(default_factory=dict)

    @property
    def method(self) -> str:
        """Says what the cells are, for a table that is copied out of the report."""
        seeds = ", ".join(map(str, self.seeds))
        method = f"Means over the seeds {seeds}, with 95% Student-t intervals."
        if len(self.seeds) == 1:
            method = f"One seed ({seeds}), so there is no interval."
        if self.margins and self.metric in OF_CONTEXT:
            method = f"One seed ({seeds}), with 95% intervals over documents or blocks."
            if len(self.seeds) > 1:
                method = f"Means over the seeds {seeds}, with 95% intervals over both seeds and documents or blocks."
        if self.untrained:
            once = "A model that is not trained here is measured once, with a 95% interval over documents or blocks."
            method = once if self.untrained == set(self.values) else f"{method} {once}"
        return f"{method} Scored: {' or '.join(self.scored)}." if self.scored else method

    @property
    def lengths(self) -> list[int]:
        return sorted({length for by_length in self.values.values() for length in by_length})

    @property
    def scored_how(self) -> str:
        return "scored" if self.metric.is_share else _ON_TEXT.get(self.protocol, "scored")

    def has_values(self, variant: str) -> bool:
        return any(self.values.get(variant, {}).values())

    def estimate(self, variant: str, length: int) -> Estimate | None:
        """The two sources of doubt, the seeds and the text, add in quadrature."""
        over_seeds = estimate(self.values[variant].get(length, {}))
        if over_seeds is None or (variant, length) not in self.margins:
            return over_seeds
        over_text = statistics.fmean(self.margins[variant, length])
        return over_seeds._replace(margin=math.hypot(over_seeds.margin or 0, over_text))

    def difference(self, a: str, b: str, length: int, length_of_b: int | None = None) -> Estimate | None:
        """Estimates a - b, paired by seed or, where they have only one in common, by document."""
        cells = (a, length), (b, length_of_b or length)
        first, second = (self._by_seed(*cell) for cell in cells)
        are_untrained = {a, b} <= self.untrained
        seeds = [seed for seed in first if seed in second][: 1 if are_untrained else None]
        over_seeds = paired_difference({seed: first[seed] for seed in seeds}, second)
        if over_seeds is None or len(seeds) > 1:
            return over_seeds
        of_a, of_b = (self._by_unit(*cell, seeds[0]) for cell in cells)
        if not len(of_a.sums) or not np.array_equal(of_a.weights, of_b.weights):
            return over_seeds
        margin = ByUnit(of_a.sums - of_b.sums, of_a.weights).margin
        return Estimate(over_seeds.mean, margin and max(margin, _ROUNDING), 1, len(of_a.sums), not are_untrained)

    def _by_seed(self, variant: str, length: int) -> dict[int, float]:
        own = self.values[variant].get(length, {})
        return dict.fromkeys(self.seeds, *own.values()) if own and variant in self.untrained else own

    def _by_unit(self, variant: str, length: int, seed: int) -> ByUnit:
        rows = self.by_document.get((variant, length), [])
        rows = [row for row in rows if row["seed"] == seed or variant in self.untrained]
        return ByUnit(*(np.array([row[column] for row in rows]) for column in ("sum", "weight")))

    @property
    def footnotes(self) -> list[str]:
        """Lists each reason for a missing value once, with the places that it is given for, and then the remarks."""
        missing = grouped((why, f"{name}, length {n}") for (name, n), own in self.reasons.items() for why in own)
        return [*(f"{NO_VALUE}: {'; '.join(places)}: {reason}" for reason, places in missing.items()), *self.remarks]

    def as_text_table(self) -> TextTable:
        rows = [[variant, *(show(self.estimate(variant, n)) for n in self.lengths)] for variant in self.values]
        return TextTable(self.title, [["variant", *map(str, self.lengths)], *rows], self.method, self.footnotes)

    def row(self, length: int, value: Estimate | None) -> Row:
        mean, margin, count = value[:3] if value else (None, None, 0)
        low, high = (None, None) if mean is None or margin is None else (mean - margin, mean + margin)
        label = {"corpus": self.corpus, "split": self.split, "protocol": self.protocol, "length": length}
        return label | {"metric": self.metric.name, "mean": mean, "low": low, "high": high, "seeds": count}

    def add(self, row: Row) -> None:
        variant, length = row["variant"], row["length"]
        by_seed = self.values.setdefault(variant, {}).setdefault(length, {})
        self.seeds[row["seed"]] = None
        if row["value"] is None:
            self.reasons.setdefault((variant, length), {})[row["note"]] = None
            return
        by_seed[row["seed"]] = row["value"]
        if row.get("note"):
            self.remarks[row["note"]] = None
        if row.get("step") == 0:
            self.untrained.add(variant)
        if row.get("low") is not None and (self.metric in OF_CONTEXT or variant in self.untrained):
            self.margins.setdefault((variant, length), []).append((row["high"] - row["low"]) / 2)


def make_tables(
    rows: Sequence[Row], names: dict[str, str] | None = None, by_document: Sequence[Row] = ()
) -> list[ScoreTable]:
    """Sorts rows into tables. `names` has each corpus's name, by its fingerprint."""
    tables: dict[tuple[Metric, str, str, str], ScoreTable] = {}
    of_the_harness = (row for row in rows if row["protocol"] == HARNESS)
    metrics = TABULATED | {row["metric"]: Metric(row["metric"], row.get("better") != "lower") for row in of_the_harness}

    def table_of(row: Row) -> ScoreTable:
        key = (metrics[row["metric"]], row["protocol"], row["split"], row["corpus"])
        return tables.setdefault(key, ScoreTable(*key))

    for row in (row for row in rows if row["metric"] in metrics):
        table_of(row).add(row)
    for row in by_document:
        table_of(row).by_document.setdefault((row["variant"], row["length"]), []).append(row)
    several = len({table.corpus for table in tables.values() if table.protocol != HARNESS}) > 1
    for table in tables.values():
        corpus = f" of {(names or {}).get(table.corpus, table.corpus)}" if several else ""
        part = "the whole source" if table.split == "all" else f"{table.split} split"
        table.title = f"{table.metric.label.capitalize()} by length, {table.protocol}, {part}{corpus}"
        if table.protocol == HARNESS:
            table.title = f"Harness task by length, {table.metric.name}"
    return list(tables.values())


def show(value: Estimate | None, sign: str = "") -> str:
    if value is None:
        return NO_VALUE
    return f"{value.mean:{sign}.3f}" + ("" if value.margin is None else f" ± {value.margin:.3f}")


def conclusion(difference: Estimate) -> str:
    found = ("higher" if difference.mean > 0 else "lower") if difference.separated else "not separated"
    return found + (" (one seed)" if difference.margin is None or difference.leaves_out_the_seed else "")


def mean_value(rows: Iterable[Row]) -> float:
    values = [row["value"] for row in rows if row["value"] is not None]
    return statistics.fmean(values) if values else math.nan
