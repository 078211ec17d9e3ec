"""A run's results: rows of measurements, each kept under a key that holds all that affects it."""

import dataclasses
import math
from typing import NamedTuple, Self

from relpos_jax import options, scopes, storage, tables
from relpos_jax.config.layering import Settings, flatten, spell
from relpos_jax.config.schema import RunConfig
from relpos_jax.errors import printable
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.metrics import Mean, Missing, Score
from relpos_jax.runs.folder import RunFolder
from relpos_jax.scopes import Scope
from relpos_jax.tables import Row

# It rises when a protocol's definition changes, so that a reader of results.csv can tell rows apart.
PROTOCOL_VERSION = 3

_CHECKED: tuple[str, ...] = (
    "step",
    "position",
    "metric",
    "value",
    "tokens",
    "note",
    "longest_distance",
    "share_past_training",
)
_CHECKED += ("low", "high", "code", "sample_loss", "group", "sum", "weight")

# The options under `eval` that a key holds in columns of their own, or under `model.`.
_SPELT_APART = {"split", "protocols", "lengths", "model", "harness"}


class Key(NamedTuple):
    """What makes two measurements of a run the same one. `changes` is all the rest, as KEY=VALUE texts."""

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
        return cls(
            config.eval.split, protocol, length, spell_changes(config, changes), evaluator.dataset.fingerprint[:12]
        )


def spell_changes(config: RunConfig, changes: Settings) -> str:
    """With those of `eval.model`."""
    return printable(" ".join(f"{key}={spell(x)}" for key, x in sorted((changes | _model_changes(config)).items())))


def _model_changes(config: RunConfig) -> Settings:
    """A table that is unset, as a scaling may be, counts as a change to None."""
    trained = flatten(options.to_plain(config.model), "model.")
    measured = flatten(options.to_plain(config.eval_model), "model.")
    tables_before = {key.rsplit(".", depth)[0] for key in trained for depth in range(1, key.count("."))}
    return {key: value for key, value in measured.items() if value != trained.get(key) or key in tables_before}


@dataclasses.dataclass(frozen=True)
class Results:
    """Rows of a run's three files of results, and a sentence on each stored result that proved wrong."""

    rows: list[Row]
    by_position: list[Row] = dataclasses.field(default_factory=list)
    by_document: list[Row] = dataclasses.field(default_factory=list)
    corrections: list[str] = dataclasses.field(default_factory=list)

    @property
    def _parts(self) -> tuple[list[Row], list[Row], list[Row]]:
        return self.rows, self.by_position, self.by_document

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        paths = (folder.results, folder.loss_by_position, folder.loss_by_document)
        rows, by_position, by_document = (tables.read(path, Key._fields) for path in paths)
        return cls(rows, by_position, by_document)

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(*([each for part in parts for each in getattr(part, name)] for name in names))

    @classmethod
    def of(cls, evaluator: Evaluator, score: Score | Missing, label: Row, remark: str = "") -> Self:
        """`remark` is the note on rows that have a value."""
        metrics = evaluator.metrics_of(label["protocol"])
        if isinstance(score, Missing):
            return cls([label | {"metric": metric.name} | _cells(score, {}) for metric in metrics])
        keys = evaluator.config.trained_lengths.keys
        more = {
            "note": remark,
            "longest_distance": score.longest_distance,
            "share_past_training": score.share_past(keys),
        }
        rows = [label | {"metric": metric.name} | _cells(score.means[metric], more) for metric in metrics]
        return cls(rows, _by_position(score, label), _by_document(score, label | {"metric": metrics[0].name}))

    def save(self, folder: RunFolder) -> None:
        key = {column: self.rows[0][column] for column in Key._fields}
        tables.replace(folder.loss_by_position, key, self.by_position)
        tables.replace(folder.loss_by_document, key, self.by_document)
        tables.replace(folder.results, key, self.rows)

    def where(self, wanted: Row) -> "Results":
        rows, by_position, by_document = ([x for x in part if wanted.items() <= x.items()] for part in self._parts)
        return Results(rows, by_position, by_document)

    def labelled(self, label: Row) -> "Results":
        rows, by_position, by_document = ([row | label for row in part] for part in self._parts)
        return Results(rows, by_position, by_document, self.corrections)

    def checksum(self, depends_on: str) -> str:
        """Of one measurement's rows, and of whatever else they are good for."""
        rows = [[row.get(column) for column in (*Key._fields, *_CHECKED)] for part in self._parts for row in part]
        return "sum-" + storage.digest([PROTOCOL_VERSION, depends_on, rows])[:12]  # So that it stays text.

    def signed(self, depends_on: str, code: str, sample_loss: float | None) -> "Results":
        rows = [
            row | {"protocol_version": PROTOCOL_VERSION, "code": code, "sample_loss": sample_loss} for row in self.rows
        ]
        checksum = dataclasses.replace(self, rows=rows).checksum(depends_on)
        return dataclasses.replace(self, rows=[row | {"checksum": checksum} for row in rows])

    def is_as_signed(self, depends_on: str) -> bool:
        return {row.get("checksum") for row in self.rows} == {self.checksum(depends_on)}


def _cells(mean: Mean | Missing, more: Row) -> Row:
    empty: Row = {"value": None, "tokens": 0, "note": ""}
    empty |= dict.fromkeys(("longest_distance", "share_past_training", "low", "high"))
    return empty | ({"note": mean.reason} if isinstance(mean, Missing) else mean._asdict() | more)


def _by_position(score: Score, label: Row) -> list[Row]:
    if (sums := score.by_position) is None:
        return []
    means = (sums.nats / math.log(2) / sums.counts).tolist()
    return [
        label | {"position": position, "metric": "bits_per_token", "value": mean, "tokens": count}
        for position, (mean, count) in enumerate(zip(means, sums.counts.tolist(), strict=True))
    ]


def _by_document(score: Score, label: Row) -> list[Row]:
    pairs = zip(*score.by_unit, strict=True) if score.by_unit else ()
    return [
        label | {"group": i, "sum": float(total), "weight": float(weight)} for i, (total, weight) in enumerate(pairs)
    ]
