"""Results as tables of variants by lengths with a value for each seed."""

import dataclasses
import math
import re
import statistics
from collections.abc import Sequence

import numpy as np

from relpos_jax.evaluation.intervals import ByUnit
from relpos_jax.evaluation.metrics import OF_CONTEXT, TABULATED, Metric
from relpos_jax.study.sheets import Sheet
from relpos_jax.study.statistics import Estimate, estimate, paired_difference
from relpos_jax.tables import Row

GAP = "n/a"

_ROUNDING = 1e-5  # Two programs that compute the same can differ by this much in every document alike.


@dataclasses.dataclass
class Table:
    """One metric under one protocol on one corpus: for each variant and length, each seed's value.

    Attributes:
        margins: For each variant and length, half of each seed's own interval over the text, where that is shown.
        by_document: The rows of loss_by_document.csv, for each variant and length.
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
    notes: dict[str, dict[str, None]] = dataclasses.field(default_factory=dict)
    seeds: dict[int, None] = dataclasses.field(default_factory=dict)
    caps: dict[str, None] = dataclasses.field(default_factory=dict)
    shorts: dict[str, None] = dataclasses.field(default_factory=dict)

    @property
    def method(self) -> str:
        """What the cells are, for a table that is copied out of the report."""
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
        if self.metric in OF_CONTEXT:
            method = f"In bits for each token, over a context of {' or '.join(self.shorts)}. {method}"
        return f"{method} Scored: {' or '.join(self.caps) or 'nothing'}."

    @property
    def lengths(self) -> list[int]:
        return sorted({length for by_length in self.values.values() for length in by_length})

    def estimate(self, variant: str, length: int) -> Estimate | None:
        """The two sources of doubt, the seeds and the text, add in quadrature."""
        over_seeds = estimate(self.values[variant].get(length, {}))
        if over_seeds is None or (variant, length) not in self.margins:
            return over_seeds
        over_text = statistics.fmean(self.margins[variant, length])
        return over_seeds._replace(margin=math.hypot(over_seeds.margin or 0, over_text))

    def difference(self, a: str, b: str, length: int) -> Estimate | None:
        """Paired by seed or, where neither has seeds, by document."""
        first, second = (self._by_seed(each, length) for each in (a, b))
        if not {a, b} <= self.untrained:
            return paired_difference(first, second)
        over_seeds = paired_difference(dict(list(first.items())[:1]), second)
        of_a, of_b = (self._by_unit(each, length) for each in (a, b))
        if over_seeds is None or not len(of_a.sums) or not np.array_equal(of_a.weights, of_b.weights):
            return over_seeds
        margin = ByUnit(of_a.sums - of_b.sums, of_a.weights).margin
        return over_seeds._replace(margin=margin and max(margin, _ROUNDING), documents=len(of_a.sums))

    def _by_seed(self, variant: str, length: int) -> dict[int, float]:
        own = self.values[variant].get(length, {})
        return dict.fromkeys(self.seeds, *own.values()) if own and variant in self.untrained else own

    def _by_unit(self, variant: str, length: int) -> ByUnit:
        rows = self.by_document.get((variant, length), [])
        return ByUnit(*(np.array([row[column] for row in rows]) for column in ("sum", "weight")))

    @property
    def gaps(self) -> list[str]:
        """Each reason once, with the places that it is given for."""
        return [f"{'; '.join(places)}: {reason}" for reason, places in self.notes.items()]

    def sheet(self) -> Sheet:
        rows = [[variant, *(show(self.estimate(variant, n)) for n in self.lengths)] for variant in self.values]
        header = ["variant", *map(str, self.lengths)]
        return Sheet(
            self.title, [header, *rows], self.method, [*(f"{GAP}: {each}" for each in self.gaps), *self.remarks]
        )

    def add(self, row: Row) -> None:
        variant, length = row["variant"], row["length"]
        by_seed = self.values.setdefault(variant, {}).setdefault(length, {})
        self.seeds[row["seed"]] = None
        if short := _change(row, "eval.short_length"):
            self.shorts[f"{short:,}"] = None
        if row["value"] is None:
            self.notes.setdefault(row["note"], {})[f"{variant}, length {length}"] = None
            return
        by_seed[row["seed"]] = row["value"]
        self.caps[_cap(row)] = None
        if row.get("note"):
            self.remarks[row["note"]] = None
        if row.get("step") == 0:
            self.untrained.add(variant)
        if row.get("low") is not None and (self.metric in OF_CONTEXT or variant in self.untrained):
            self.margins.setdefault((variant, length), []).append((row["high"] - row["low"]) / 2)


def make_tables(
    rows: Sequence[Row], names: dict[str, str] | None = None, by_document: Sequence[Row] = ()
) -> list[Table]:
    """`names` are the corpora's, by fingerprint."""
    tables: dict[tuple[Metric, str, str, str], Table] = {}

    def table_of(row: Row) -> Table:
        key = (TABULATED[row["metric"]], row["protocol"], row["split"], row["corpus"])
        return tables.setdefault(key, Table(*key))

    for row in (row for row in rows if row["metric"] in TABULATED):
        table_of(row).add(row)
    for row in by_document:
        table_of(row).by_document.setdefault((row["variant"], row["length"]), []).append(row)
    several = len({table.corpus for table in tables.values()}) > 1
    for table in tables.values():
        corpus = f" of {(names or {}).get(table.corpus, table.corpus)}" if several else ""
        part = "the whole source" if table.split == "all" else f"{table.split} split"
        table.title = f"{table.metric.label.capitalize()} by length, {table.protocol}, {part}{corpus}"
    return list(tables.values())


def _change(row: Row, key: str) -> int | None:
    found = re.search(rf"{re.escape(key)}=(\d+)", row["changes"])
    return int(found[1]) if found else None


def _cap(row: Row) -> str:
    if tokens := _change(row, "eval.max_tokens"):
        return f"the first {tokens:,} tokens (eval.max_tokens)"
    if problems := _change(row, "eval.problems"):
        return f"{problems:,} problems of each size"
    return "every token"


def show(value: Estimate | None, sign: str = "") -> str:
    if value is None:
        return GAP
    return f"{value.mean:{sign}.3f}" + ("" if value.margin is None else f" ± {value.margin:.3f}")


def verdict(difference: Estimate) -> str:
    if difference.separated:
        return "higher" if difference.mean > 0 else "lower"
    return "not separated" + (" (one seed)" if difference.margin is None else "")


def interval_row(table: Table, length: int, value: Estimate | None, **names: str) -> Row:
    mean, margin, count = value[:3] if value else (None, None, 0)
    low, high = (None, None) if mean is None or margin is None else (mean - margin, mean + margin)
    label = {"corpus": table.corpus, "split": table.split, "protocol": table.protocol, "length": length}
    return names | label | {"metric": table.metric.name, "mean": mean, "low": low, "high": high, "seeds": count}
