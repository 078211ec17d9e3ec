"""A run's results: rows of measurements, each kept under a key that holds all that bears on it."""

import dataclasses
import functools
import logging
import math
from typing import NamedTuple, Self

import jax

from relpos_jax import bearings, options, storage, tables
from relpos_jax.attention.backends import check_platform
from relpos_jax.bearings import Bearing
from relpos_jax.errors import printable
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.metrics import ByPosition, Gap, Mean, Score
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.mesh import make_mesh
from relpos_jax.runs import code, hosts
from relpos_jax.runs.config import RunConfig
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.progress import progress_bar
from relpos_jax.runs.settings import Settings, flatten, spell
from relpos_jax.runs.stopping import Stop
from relpos_jax.runs.weights import trained_weights
from relpos_jax.tables import Row

log = logging.getLogger(__name__)

# Raise it whenever the same key would give another number. Stored results are then measured again.
PROTOCOL_VERSION = 2

_CHECKED = ("step", "position", "metric", "value", "tokens", "note", "longest_distance", "share_past_training")

# The options under `eval` that a key holds in columns of their own, or under `model.`.
_SPELT_APART = {"split", "protocols", "lengths", "model"}


class Key(NamedTuple):
    """What makes two measurements of a run the same one. `changes` is all the rest, as KEY=VALUE texts."""

    split: str
    protocol: str
    length: int
    changes: str
    corpus: str


@dataclasses.dataclass(frozen=True)
class Results:
    """Rows of results.csv and of loss_by_position.csv, and a sentence on each stored result that proved wrong."""

    rows: list[Row]
    by_position: list[Row]
    corrections: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        return cls(tables.read(folder.results, Key._fields), tables.read(folder.loss_by_position, Key._fields))

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        return cls(
            [row for part in parts for row in part.rows],
            [row for part in parts for row in part.by_position],
            [each for part in parts for each in part.corrections],
        )

    def save(self, folder: RunFolder) -> None:
        key = {column: self.rows[0][column] for column in Key._fields}
        tables.replace(folder.loss_by_position, key, self.by_position)
        tables.replace(folder.results, key, self.rows)

    def where(self, wanted: Row) -> "Results":
        def matching(rows: list[Row]) -> list[Row]:
            return [row for row in rows if wanted.items() <= row.items()]

        return Results(matching(self.rows), matching(self.by_position))

    def labelled(self, label: Row) -> "Results":
        return Results([row | label for row in self.rows], [row | label for row in self.by_position], self.corrections)

    def checksum(self, made_by: str) -> str:
        """Of one measurement's rows, and of the code and the protocols that they are good for."""

        def cells(row: Row) -> list[object]:
            interval = [row[end] for end in ("low", "high") if row.get(end) is not None]
            return [*(row.get(column) for column in (*Key._fields, *_CHECKED)), *interval]

        rows = list(map(cells, self.rows + self.by_position))
        return "sum-" + storage.digest([PROTOCOL_VERSION, made_by, rows])[:12]  # So that it stays text.

    def signed(self, made_by: str) -> "Results":
        signature = {"protocol_version": PROTOCOL_VERSION, "checksum": self.checksum(made_by)}
        return Results([row | signature for row in self.rows], self.by_position)

    def is_trusted(self, made_by: str) -> bool:
        return {row.get("checksum") for row in self.rows} == {self.checksum(made_by)}


def measure_run(
    folder: RunFolder, evaluator: Evaluator, label: str, stop: Stop, *, reuse: bool, changes: Settings | None = None
) -> Results:
    """Makes the evaluator's measurements of the run's checkpoint, and saves each as it is made.

    Args:
        reuse: Take a measurement from the run's files, if it is there as it was written.
        changes: What differs from training outside `config.eval`.
    """
    config, model = evaluator.config, evaluator.config.eval_model
    wanted: int | None = 0
    if config.train.steps:
        wanted = hosts.on_leader(folder.best_step if config.eval.checkpoint == "best" else folder.newest_step)
    stored = Results.read(folder).where({"step": wanted})
    keys = [_key(evaluator, protocol, length, changes or {}) for protocol, length in evaluator.measurements]
    results = {key: stored.where(key._asdict()) for key in keys}
    made_by = {key: code.of_model(model) + evaluator.depends_on(key.protocol, key.length) for key in keys}

    def is_whole(key: Key) -> bool:
        has_every_metric = len(results[key].rows) == len(evaluator.metrics_of(key.protocol))
        return has_every_metric and results[key].is_trusted(made_by[key])

    missing = [key for key in keys if not (reuse and is_whole(key))]
    missing = [Key(*key) for key in hosts.gather(missing)[0]]  # So that every host does the same work.
    if not missing:
        return Results.join(list(results.values()))

    check_platform(model.backend, jax.default_backend())
    mesh = make_mesh(config.mesh, None, model.num_heads)
    step, params = trained_weights(folder, config, model, mesh)
    scorer = Scorer(model, params, mesh, before_batch=stop.check)
    run = {"variant": model.kind, "scheme": model.kind, "seed": config.train.seed, "step": step}
    with progress_bar(f"{label}: evaluating", len(missing), leave=False) as bar:
        for key in missing:
            score = evaluator.measure(scorer, key.protocol, key.length)
            new = to_results(evaluator, score, run | key._asdict()).signed(made_by[key])
            if not results[key].is_trusted(made_by[key]):
                may_be_outdated = bool(evaluator.depends_on(key.protocol, key.length))
                new.corrections.extend(_corrections(label, results[key].where({"step": step}), new, may_be_outdated))
            hosts.on_leader(functools.partial(new.save, folder))
            results[key] = new
            bar.update()
    return Results.join(list(results.values()))


def _corrections(label: str, old: Results, new: Results, may_be_outdated: bool) -> list[str]:
    if not old.rows or old.rows[0].get("value") is None:
        return []
    before, row = old.rows[0]["value"], new.rows[0]
    if row["value"] is not None and math.isclose(before, row["value"], abs_tol=1e-4):
        return []
    cause = "had been altered since it was written"
    if may_be_outdated:
        cause = "was for a task, or for key tokens, that have changed since, or it had been altered"
    if old.rows[0].get("protocol_version") != PROTOCOL_VERSION:
        cause = "came from an earlier version of the protocol"
    now = "a gap" if row["value"] is None else f"{row['value']:.4f}"
    where = f"{label}, {row['protocol']} at {row['length']}"
    correction = f"Corrected: {where} is {now}. The stored {before:.4f} {cause}."
    log.warning("%s", correction)
    return [correction]


def to_results(evaluator: Evaluator, score: Score | Gap, label: Row) -> Results:
    metrics = evaluator.metrics_of(label["protocol"])
    if isinstance(score, Gap):
        return Results([label | {"metric": metric.name} | _cells(score, {}) for metric in metrics], [])
    reach = {
        "longest_distance": score.longest_distance,
        "share_past_training": score.share_past(evaluator.config.most_keys_in_training),
    }
    means = {metric: Mean(value, score.tokens) for metric, value in score.values.items()} | score.means
    rows = [label | {"metric": metric.name} | _cells(means[metric], reach) for metric in metrics]
    return Results(rows, _curve(score.by_position, label))


def _cells(mean: Mean | Gap, reach: Row) -> Row:
    empty: Row = {"value": None, "tokens": 0, "note": ""}
    empty |= dict.fromkeys(("longest_distance", "share_past_training", "low", "high"))
    return empty | ({"note": mean.reason} if isinstance(mean, Gap) else mean._asdict() | reach)


def _curve(sums: ByPosition | None, label: Row) -> list[Row]:
    if sums is None:
        return []
    means = (sums.nats / math.log(2) / sums.counts).tolist()
    return [
        label | {"position": position, "metric": "bits_per_token", "value": mean, "tokens": count}
        for position, (mean, count) in enumerate(zip(means, sums.counts.tolist(), strict=True))
    ]


def _key(evaluator: Evaluator, protocol: str, length: int, elsewhere: Settings) -> Key:
    """An option that is unset or has no effect is left out, so a new one that is off by default changes no key."""
    config = evaluator.config
    changes = elsewhere | _model_changes(config)
    left_out = _SPELT_APART | evaluator.idle_options(protocol)
    for name, value in (
        bearings.select(config.eval, {Bearing.MEASUREMENT}) | evaluator.implied_options(protocol)
    ).items():
        if value and name not in left_out:
            changes[f"eval.{name}"] = value
    spelt = " ".join(f"{key}={spell(value)}" for key, value in sorted(changes.items()))
    return Key(config.eval.split, protocol, length, printable(spelt), evaluator.dataset.fingerprint[:12])


def _model_changes(config: RunConfig) -> Settings:
    trained = flatten(options.to_plain(config.model), "model.")
    measured = flatten(options.to_plain(config.eval_model), "model.")
    return {key: value for key, value in measured.items() if value != trained.get(key)}
