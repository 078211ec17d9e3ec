"""A run's results: rows of measurements, each kept under a key that holds all that bears on it."""

import contextlib
import functools
import math
from typing import NamedTuple, Self

import jax

from relpos_jax import bearings, options, tables
from relpos_jax.attention.backends import check_platform
from relpos_jax.bearings import Bearing
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.metrics import ByPosition, Gap, Score
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.mesh import make_mesh
from relpos_jax.runs import hosts
from relpos_jax.runs.config import RunConfig
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.progress import progress_bar
from relpos_jax.runs.settings import Settings, flatten, spell
from relpos_jax.runs.stopping import Stop
from relpos_jax.tables import Row

# The options under `eval` that a key holds in columns of their own, or under `model.`.
_SPELT_APART = {"split", "protocols", "lengths", "model"}


class Key(NamedTuple):
    """What makes two measurements of a run the same one. `changes` is all the rest, as KEY=VALUE texts."""

    split: str
    protocol: str
    length: int
    changes: str
    corpus: str


class Results(NamedTuple):
    """Rows of results.csv, and of loss_by_position.csv."""

    rows: list[Row]
    by_position: list[Row]

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        return cls(tables.read(folder.results, Key._fields), tables.read(folder.loss_by_position, Key._fields))

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        return cls([row for part in parts for row in part.rows], [row for part in parts for row in part.by_position])

    def save(self, folder: RunFolder) -> None:
        # The curve goes first, because a row in results.csv says that the measurement is done.
        if self.by_position:
            tables.update(folder.loss_by_position, self.by_position, Key._fields)
        tables.update(folder.results, self.rows, Key._fields)

    def where(self, wanted: Row) -> "Results":
        return Results(*([row for row in table if wanted.items() <= row.items()] for table in self))

    def labelled(self, label: Row) -> "Results":
        return Results(*([row | label for row in table] for table in self))


def measure_run(
    folder: RunFolder, evaluator: Evaluator, label: str, stop: Stop, *, reuse: bool, other_data: bool = False
) -> Results:
    """Makes the evaluator's measurements of the run's newest checkpoint, and saves each as it is made.

    Args:
        reuse: Take a measurement from the run's files, if it is there.
        other_data: Whether the options under `data` differ from those of training.
    """
    config, model = evaluator.config, evaluator.config.eval_model
    stored = Results.read(folder).where({"step": folder.newest_step()})
    keys = [_key(evaluator, protocol, length, other_data) for protocol, length in evaluator.measurements]
    results = {key: stored.where(key._asdict()) for key in keys}
    missing = [key for key in keys if not (reuse and results[key].rows)]
    if not missing:
        return Results.join(list(results.values()))

    check_platform(model.backend, jax.default_backend())
    mesh = make_mesh(config.mesh, None, model.num_heads)
    step, params = folder.read_weights(config.model, mesh)
    scorer = Scorer(model, params, mesh, before_batch=stop.check)
    run = {"variant": model.scheme.kind, "scheme": model.scheme.kind, "seed": config.train.seed, "step": step}
    with contextlib.closing(progress_bar(f"{label}: evaluating", len(missing), leave=False)) as bar:
        for key in missing:
            score = evaluator.measure(scorer, key.protocol, key.length)
            results[key] = to_results(evaluator, score, run | key._asdict())
            hosts.on_leader(functools.partial(results[key].save, folder))
            bar.update()
    return Results.join(list(results.values()))


def to_results(evaluator: Evaluator, score: Score | Gap, label: Row) -> Results:
    def row(metric: str, value: float | None, tokens: int, note: str = "") -> Row:
        return label | {"metric": metric, "value": value, "tokens": tokens, "note": note}

    if isinstance(score, Gap):
        return Results([row(metric.name, None, 0, score.reason) for metric in evaluator.metrics], [])
    rows = [row(metric.name, value, score.tokens) for metric, value in score.values.items()]
    return Results(rows, _curve(score.by_position, label))


def _curve(sums: ByPosition | None, label: Row) -> list[Row]:
    if sums is None:
        return []
    means = (sums.nats / math.log(2) / sums.counts).tolist()
    return [
        label | {"position": position, "metric": "bits_per_token", "value": mean, "tokens": count}
        for position, (mean, count) in enumerate(zip(means, sums.counts.tolist(), strict=True))
    ]


def _key(evaluator: Evaluator, protocol: str, length: int, other_data: bool) -> Key:
    """An option that is unset or has no effect is left out, so a new one that is off by default changes no key."""
    config = evaluator.config
    changes = _model_changes(config)
    left_out = _SPELT_APART | evaluator.idle_options(protocol)
    for name, value in bearings.select(config.eval, {Bearing.MEASUREMENT}).items():
        if value and name not in left_out:
            changes[f"eval.{name}"] = value
    if other_data:
        changes["data.source"] = config.data.source
    spelt = " ".join(f"{key}={spell(value)}" for key, value in sorted(changes.items()))
    return Key(config.eval.split, protocol, length, spelt, evaluator.dataset.fingerprint[:12])


def _model_changes(config: RunConfig) -> Settings:
    trained = flatten(options.to_plain(config.model), "model.")
    measured = flatten(options.to_plain(config.eval_model), "model.")
    changes = {key: value for key, value in measured.items() if value != trained.get(key)}
    if "window" in config.eval.model:  # Under `memory`, asking for the trained window is a change too.
        changes["model.window"] = measured["model.window"]
    return changes
