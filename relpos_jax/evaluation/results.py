"""Turns a run's scores into the rows of its three CSV files."""

import dataclasses
import math
from typing import NamedTuple, Self

import numpy as np

from relpos_jax import options, scopes, tables
from relpos_jax.config.layering import Settings, flatten, spell
from relpos_jax.config.schema import RunConfig
from relpos_jax.errors import printable
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.metrics import Mean, Missing, Score
from relpos_jax.runs.folder import RunFolder
from relpos_jax.scopes import Scope
from relpos_jax.tables import Row

# It rises when a protocol's definition changes, so that a reader of results.csv can tell rows apart.
PROTOCOL_VERSION = 4

# The options under `eval` that a key holds in columns of their own, or under `model.`.
_SPELT_APART = {"split", "protocols", "lengths", "model", "harness"}


class Key(NamedTuple):
    """Two measurements of a checkpoint are the same if they have one key. `changes` has KEY=VALUE texts."""

    split: str
    protocol: str
    length: int
    changes: str
    corpus: str

    @classmethod
    def of(cls, evaluator: Evaluator, protocol: str, length: int, elsewhere: Settings) -> Self:
        """An option that is unset or idle is left out, so a new one that is off by default changes no key."""
        config = evaluator.config
        own = scopes.select(config.eval, {Scope.MEASUREMENT}) | evaluator.implied_options(protocol)
        left_out = _SPELT_APART | evaluator.idle_options(protocol)
        changes = elsewhere | {f"eval.{name}": value for name, value in own.items() if value and name not in left_out}
        corpus = evaluator.dataset.fingerprint[:12]
        return cls(config.eval.split, protocol, length, spell_changes(config, changes), corpus)


def spell_changes(config: RunConfig, changes: Settings) -> str:
    """Writes `changes`, and those of `eval.model`, as KEY=VALUE texts."""
    return printable(" ".join(f"{key}={spell(x)}" for key, x in sorted((changes | _model_changes(config)).items())))


def _model_changes(config: RunConfig) -> Settings:
    """A table that is unset, as a scaling may be, counts as a change to None."""
    trained = flatten(options.to_plain(config.model), "model.")
    measured = flatten(options.to_plain(config.eval_model), "model.")
    tables_before = {key.rsplit(".", depth)[0] for key in trained for depth in range(1, key.count("."))}
    return {key: value for key, value in measured.items() if value != trained.get(key) or key in tables_before}


@dataclasses.dataclass(frozen=True)
class Results:
    """Holds rows of a run's three files of results.

    Attributes:
        corrections: A sentence on each stored result that proved wrong.
        work: For each measurement, the step of its weights, and a digest of its scoring program and its data.
    """

    rows: list[Row]
    by_position: list[Row] = dataclasses.field(default_factory=list)
    by_document: list[Row] = dataclasses.field(default_factory=list)
    corrections: list[str] = dataclasses.field(default_factory=list)
    work: list[tuple[int, str | None]] = dataclasses.field(default_factory=list)

    @property
    def parts(self) -> tuple[list[Row], list[Row], list[Row]]:
        return self.rows, self.by_position, self.by_document

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(*([each for part in parts for each in getattr(part, name)] for name in names))

    @classmethod
    def of(cls, evaluator: Evaluator, protocol: str, score: Score | Missing) -> Self:
        """Returns the rows of one measurement, with no labels."""
        metrics, trained_on = evaluator.metrics_of(protocol), {"share_trained_on": evaluator.share_trained_on()}
        if isinstance(score, Missing):
            return cls([{"metric": metric.name} | cells(score, {}) | trained_on for metric in metrics])
        more = {
            "note": evaluator.left_out() or "",
            "longest_distance": score.longest_distance,
            "share_past_training": score.share_past(evaluator.config.trained_lengths.keys),
        }
        rows = [{"metric": metric.name} | cells(score.means[metric], more) | trained_on for metric in metrics]
        return cls(rows, _by_position(score), by_document(metrics[0].name, score.by_unit))

    def save(self, folder: RunFolder) -> list[Row]:
        """Saves one measurement, and returns the rows that stood in its place. Those of other steps stay."""
        key = {column: self.rows[0][column] for column in (*Key._fields, "step")}
        tables.replace(folder.loss_by_position, key, self.by_position)
        tables.replace(folder.loss_by_document, key, self.by_document)
        return tables.replace(folder.results, key, self.rows)

    def where(self, wanted: Row) -> "Results":
        rows, by_position, by_document = ([x for x in part if wanted.items() <= x.items()] for part in self.parts)
        return Results(rows, by_position, by_document)

    def labelled(self, label: Row) -> "Results":
        """The labels become each row's first columns, in place of any that it has."""
        rows, by_position, by_document = ([label | row | label for row in part] for part in self.parts)
        return dataclasses.replace(self, rows=rows, by_position=by_position, by_document=by_document)


def cells(mean: Mean | Missing, more: Row) -> Row:
    """Returns a row's measured columns. `more` counts only if there is a value."""
    empty: Row = {"value": None, "tokens": 0, "note": ""}
    empty |= dict.fromkeys(("longest_distance", "share_past_training", "low", "high", "share_trained_on"))
    return empty | ({"note": mean.reason} if isinstance(mean, Missing) else mean._asdict() | more)


def _by_position(score: Score) -> list[Row]:
    if (sums := score.by_position) is None:
        return []
    means = (sums.nats / math.log(2) / sums.counts).tolist()
    return [
        {"position": position, "metric": "bits_per_token", "value": mean, "tokens": count}
        for position, (mean, count) in enumerate(zip(means, sums.counts.tolist(), strict=True))
    ]


def by_document(metric: str, by_unit: tuple[np.ndarray, np.ndarray] | None) -> list[Row]:
    """Returns the sums and weights by which two models' values of a metric are paired."""
    pairs = enumerate(zip(*by_unit, strict=True)) if by_unit else ()
    return [{"metric": metric, "group": i, "sum": float(total), "weight": float(x)} for i, (total, x) in pairs]
