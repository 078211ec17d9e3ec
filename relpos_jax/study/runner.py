"""Runs a study: trains what is missing, measures it, and writes the results."""

import collections
import dataclasses
import functools
import itertools
import logging
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh

from relpos_jax import distributed, storage
from relpos_jax.config.layering import Settings
from relpos_jax.distributed import Stop, one_device, stop_on_signals
from relpos_jax.errors import DivergedError, RelposError, SeesTargetsError
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.harness.measuring import measure_benchmarks
from relpos_jax.evaluation.measuring import Measurer
from relpos_jax.evaluation.metrics import KEY_TOKEN_GAIN, KEY_TOKEN_PERPLEXITY, Missing
from relpos_jax.evaluation.results import Key, Results
from relpos_jax.model.invariants import check_users_code
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.metrics_log import read_metrics
from relpos_jax.runs.subjects import is_only_measured
from relpos_jax.study.analysis import Outcome
from relpos_jax.study.plan import ONE_DEVICE, StudyPlan, Variant, make_plan
from relpos_jax.study.probes import Probed, probe_run
from relpos_jax.study.report import make_rerun, write_outputs
from relpos_jax.study.reuse import Identity, read_record, why_outdated, write_record
from relpos_jax.study.workers import side_by_side
from relpos_jax.training.feeding import SharedBatches
from relpos_jax.training.replay import steps_past
from relpos_jax.training.run import compile_ahead, train_run
from relpos_jax.training.step import what_decides_the_programs

log = logging.getLogger(__name__)

Result = TypeVar("Result")
ScoresByRate = dict[float, np.ndarray]  # Each rate has every metric's mean on validation, the headline first.


def run_study(folder: RunFolder, settings: Settings, shard: str = "0/1") -> list[Outcome]:
    """Returns each variant's outcome. Shard "I/N" of several does every Nth run from the Ith, and returns none."""
    index, count = _parse_shard(shard)
    plan = make_plan(settings, root := folder.path)
    if folder.config.exists():
        raise RelposError(f"{root} is the folder of a single run. Give the study a workdir of its own.")
    for description in dict.fromkeys(each.describe() for v in plan.variants for each in (v.dataset, v.measured_on)):
        log.info("%s", description)
    for left_out in filter(None, dict.fromkeys(variant.evaluator.left_out() for variant in plan.variants)):
        log.warning("%s", left_out)
    warnings = [*plan.warnings, *check_users_code(each.config.eval_model for each in plan.variants)]
    for warning in warnings:
        log.warning("%s", warning)

    with stop_on_signals() as stop:
        runner = _Runner(root, plan, stop)
        if count > 1:
            runner.run_shard(index, count)
            log.info("Shard %s is done. When all are, gather their runs/ and run the study with no shard.", shard)
            return []
        outcomes = runner.run()
    for warning in runner.same_experiments(outcomes):
        log.warning("%s", warning)
        warnings.append(warning)
    distributed.on_leader(lambda: write_outputs(root, outcomes, warnings, make_rerun(settings, outcomes)))
    log.info("Wrote results.csv and report.html in %s", root)
    return outcomes


def _parse_shard(shard: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", str(shard))
    if not match or int(match[1]) >= int(match[2]):
        raise RelposError(f"--shard must be I/N with I from 0 to N - 1, such as 0/4, not {shard!r}.")
    return int(match[1]), int(match[2])


class _Runner:
    def __init__(self, root: epath.Path, plan: StudyPlan, stop: Stop) -> None:
        self._root, self._plan, self._stop = root, plan, stop
        self._runs = plan.all_runs
        self._locks = {run.run_name: threading.Lock() for run in self._runs}  # Variants may share a folder.
        # Of the variants that share a run, one that wants its best checkpoint trains it, so that it is kept.
        self._trainers = {x.run_name: x for x in sorted(self._runs, key=lambda x: x.config.eval.checkpoint == "best")}
        trained = (run for run in self._trainers.values() if not is_only_measured(run.config))
        self._batches = SharedBatches((run.config, run.dataset) for run in trained)
        self._records: dict[str, Settings] = {}  # A run has one once its training is over.

    def run_shard(self, index: int, count: int) -> None:
        own = list(self._locks)[index::count]
        runs = [run for run in self._runs if run.run_name in own]
        self._train_and(lambda run: self._validate(run) if run.learning_rates else self._measure_and_probe(run), runs)

    def run(self) -> list[Outcome]:
        """Validates each variant at each of its `learning_rates`, if it has any, and then measures it at the best."""
        swept = [run for run in self._runs if run.learning_rates]
        sweeps: dict[str, ScoresByRate] = collections.defaultdict(dict)
        for run, scores in zip(swept, self._train_and(self._validate, swept), strict=True):
            sweep, rate = sweeps[run.name], run.config.train.learning_rate
            sweep[rate] = sweep.get(rate, 0) + scores / len(run.seeds)
        chosen = [_at_best_rate(variant, sweeps[variant.name]) for variant in self._plan.variants]
        measured = iter(self._train_and(self._measure_and_probe, [run for runs in chosen for run in runs]))
        return [self._outcome(runs, [next(measured) for _ in runs], sweeps[runs[0].name]) for runs in chosen]

    def same_experiments(self, outcomes: Sequence[Outcome]) -> Iterator[str]:
        """Names the variants that trained and scored the very same programs on the very same batches."""
        groups: dict[str, list[str]] = {}
        for outcome in (each for each in outcomes if each.measured and all(work for _, work in each.results.work)):
            run, origin = outcome.variant, outcome.variant.config.origin
            record = self._records[run.run_name]
            training = *map(record.get, ("program", "rates", "batches")), run.seed, origin and origin.revision
            groups.setdefault(storage.digest([training, outcome.results.work]), []).append(outcome.name)
        for names in (each for each in groups.values() if len(each) > 1):
            yield (
                f"These variants are one experiment: {'; '.join(names)}. They run the same programs on the same "
                "batches, so the settings in which they differ have no effect."
            )

    def _train_and(self, then: Callable[[Variant], Result], runs: list[Variant]) -> list[Result]:
        """Trains the runs and calls `then` on each. Training goes first, so that the last jobs are short ones."""

        def train(run: Variant) -> None:
            with self._locks[run.run_name]:
                self._stop.check()
                if run.run_name not in self._records:
                    self._records[run.run_name] = self._train(self._trainers[run.run_name])

        def follow(run: Variant) -> Result:
            train(run)  # It may not be done yet.
            with self._locks[run.run_name]:
                return then(run)

        by_scheme = [list(own) for _, own in itertools.groupby(runs, lambda run: run.config.model.schemes)]
        devices, crowd = self._plan.devices, self._plan.devices * self._plan.threads_on_a_device
        if crowd != devices:  # Runs compile and score in a crowd, but train alone, so that their speeds compare.
            unfinished = {what_decides_the_programs(x.config): [x] for x in runs if not self._is_finished(x)}
            side_by_side(self._compile_ahead, None, list(unfinished.values()), crowd, self._stop)
            with jax.default_device(devices[0]):  # JAX knows a program by this too, as the crowd's threads set it.
                side_by_side(train, None, by_scheme, devices, self._stop)
        return side_by_side(train, follow, by_scheme, crowd, self._stop)

    def _is_finished(self, run: Variant) -> bool:
        return run.run_name in self._records or (run.folder(self._root).newest_step() or 0) >= run.config.train.steps

    def _compile_ahead(self, run: Variant) -> None:
        compile_ahead(run.config, run.validated_on, self._stop)

    def _outcome(self, runs: list[Variant], measured: list[tuple[Results, Probed]], sweep: ScoresByRate) -> Outcome:
        failures = {run.seed: failure for run in runs if (failure := self._failure(run))}
        whole = [(run, *own) for run, own in zip(runs, measured, strict=True) if not self._failure(run)]
        by_distance = None
        if whole:
            first, results, probed = whole[0]
            if first.seed != first.seeds[0]:
                probed = probe_run(self._measurer(first, one_device()), first, results, by_distance=True)
            by_distance = probed.by_distance
        return Outcome(
            variant=runs[0],
            results=Results.join([results for results, _ in measured]),
            metrics={run.seed: read_metrics(run.folder(self._root).metrics) for run in runs},
            sweep={rate: float(scores[0]) for rate, scores in sweep.items()},
            failures=failures,
            probe=by_distance,
            records={run.seed: run.folder(self._root).read_provenance() for run in runs},
            copying={run.seed: probed.copying for run, _, probed in whole if probed.copying},
        )

    def _failure(self, run: Variant) -> str | None:
        return self._records[run.run_name].get("failure")

    def _train(self, run: Variant) -> Settings:
        """Trains a run unless it is done, and returns its record. One that failed is tried again only if it changes."""
        folder = run.folder(self._root)
        train = functools.partial(train_run, folder, run.config, run.dataset, run.label, self._stop)
        if is_only_measured(run.config):  # Its folder gets only its settings.
            train()
            return {}
        fields, record = distributed.on_leader(lambda: (Identity.of(run), read_record(folder)))
        if reason := why_outdated(folder, run, now := Identity(*fields), record):
            place, record = distributed.on_leader(lambda: _set_aside(folder)), {}
            log.warning("%s: %s, so it trains again. The old run is in %s.", run.label, reason, place)
        if not now.is_in(record):
            record = write_record(folder, now._asdict())

        try:
            if "failure" not in record and (state := train(self._batches.for_a_run(run.config, run.dataset))):
                if (step := int(state.step)) != record.get("from_step"):
                    write_record(folder, record | steps_past(run.config, run.dataset, state))
                self._stop.check(saved_step=step)
        except (DivergedError, SeesTargetsError) as error:
            record = write_record(folder, record | {"failure": str(error)})
        if "failure" in record:
            log.warning("%s: %s", run.label, record["failure"])
        return record

    def _measurer(self, run: Variant, mesh: Mesh | None = None) -> Measurer:
        return Measurer(run.folder(self._root), run.config, run.label, self._stop, reuse=True, mesh=mesh)

    def _validate(self, run: Variant) -> np.ndarray:
        """Returns each metric on validation, at the training length. A mixture's sources count by their shares."""
        scores = []
        for _, share, validator in run.validators:
            measurer = dataclasses.replace(self._measurer(run), config=validator.config)
            rows = [] if self._failure(run) else measurer.measure_all(validator).rows
            values = {row["metric"]: row["value"] for row in rows if row["value"] is not None}
            scores.append([share * values.get(metric.name, math.nan) for metric in validator.metrics])
        return np.sum(scores, axis=0)

    def _measure_and_probe(self, run: Variant) -> tuple[Results, Probed]:
        if failure := self._failure(run):
            return self._labelled(run, _without_values(run.evaluator, failure)), Probed()
        measurer = self._measurer(run)
        results = measurer.measure_all(run.evaluator)
        if run.config.mesh != ONE_DEVICE:
            measurer = self._measurer(run, one_device())
        probed = probe_run(measurer, run, results, by_distance=run.seed == run.seeds[0])
        measurer = self._measurer(run)  # It lets go of the weights.
        tasks = measure_benchmarks(measurer, run.measured_on, self._plan.trained_on)
        return self._labelled(run, Results.join([results, tasks])), probed

    def _labelled(self, run: Variant, results: Results) -> Results:
        label = {
            "variant": run.name,
            "scheme": run.config.model.kind,
            "seed": run.seed,
            "learning_rate": run.config.train.learning_rate,
            "run": run.run_name,
        }
        if not self._shares_key_tokens:
            of_key_tokens = (KEY_TOKEN_GAIN.name, KEY_TOKEN_PERPLEXITY.name)
            results = dataclasses.replace(results, rows=[x for x in results.rows if x["metric"] not in of_key_tokens])
        return results.labelled(label)

    @functools.cached_property
    def _shares_key_tokens(self) -> bool:
        """One model must pick the key tokens for all, since one that picks its own gains on them by construction."""
        configs = [variant.config.eval for variant in self._plan.variants if "context" in variant.config.eval.protocols]
        pickers = {each.key_tokens_from for each in configs}
        return len(pickers) == 1 and None not in pickers


def _at_best_rate(variant: Variant, sweep: ScoresByRate) -> list[Variant]:
    """Returns a run for each seed. The next metric breaks a tie, such as an exact match of 0 at every rate."""
    if not sweep:
        return variant.runs
    metrics = variant.validators[0][2].metrics

    def costs(rate: float) -> list[float]:
        scores = zip(metrics, sweep[rate], strict=True)
        return [metric.cost(score) if math.isfinite(score) else math.inf for metric, score in scores]

    return variant.at_rate(min(sweep, key=costs))


def _without_values(evaluator: Evaluator, reason: str) -> Results:
    keys = [Key.of(evaluator, protocol, length, {}) for protocol, length in evaluator.measurements]
    parts = [Results.of(evaluator, key.protocol, Missing(reason)).labelled(key._asdict()) for key in keys]
    return Results.join(parts).labelled({"step": None})


def _set_aside(folder: RunFolder) -> str:
    with folder.lock():
        # A move in a bucket can be cut short. While any of the run is left, its records still show it to be outdated.
        return str(storage.move_aside(folder.path, folder.path.parent.parent / "outdated", last="*.json"))
