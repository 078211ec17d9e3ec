"""Runs a study: trains what is missing, measures it, and writes the results."""

import hashlib
import itertools
import json
import logging
import math
import re
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath
from tqdm.auto import tqdm

from relpos_jax import options, storage
from relpos_jax.data.corpus import Corpus
from relpos_jax.errors import DivergedError, RelposError
from relpos_jax.evaluation.probe import probe
from relpos_jax.mesh import one_device
from relpos_jax.study.outcome import Outcome
from relpos_jax.study.plan import Plan, Variant, make_plan
from relpos_jax.study.report import make_tables, write_outputs
from relpos_jax.study.summary import Table
from relpos_jax.study.workers import side_by_side
from relpos_jax.tables import Row
from relpos_jax.training import hosts
from relpos_jax.training.evaluate import at_training_length, gap_rows, measure_run
from relpos_jax.training.folder import RunFolder
from relpos_jax.training.loop import train_run
from relpos_jax.training.metrics import read_metrics
from relpos_jax.training.monitor import bar_options
from relpos_jax.training.settings import Settings
from relpos_jax.training.signals import stop_if_asked

log = logging.getLogger(__name__)


def run_study(workdir: epath.PathLike, settings: Settings, shard: str = "0/1") -> list[Table]:
    """The study's results. Shard "I/N" of several does every Nth run from the Ith, and returns nothing."""
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise RelposError(f"--shard must be I/N with I from 0 to N - 1, such as 0/4, not {shard!r}.")
    root, plan = storage.resolve(workdir), make_plan(settings)
    if RunFolder(root).config.exists():
        raise RelposError(f"{root} is the folder of a single run. Give the study a --workdir of its own.")
    for dataset in {variant.dataset.fingerprint: variant.dataset for variant in plan.variants}.values():
        log.info("%s", dataset.describe())
    study = _Study(root, plan)
    if int(match[2]) > 1:
        study.run_shard(int(match[1]), int(match[2]))
        log.info("Shard %s is done. When all are, gather their runs/ and run the study without --shard.", shard)
        return []
    outcomes = study.run()
    hosts.on_leader(lambda: write_outputs(root, outcomes))
    log.info("Wrote results.csv and report.html in %s", root)
    return make_tables(outcomes)


class _Study:
    def __init__(self, root: epath.Path, plan: Plan) -> None:
        self.root, self.plan = root, plan
        self._failures: dict[str, str | None] = {}
        self._runs = [run for variant in plan.variants for each in plan.runs(variant).values() for run in each]
        # Variants that differ only under `eval` share a folder.
        self._locks = {run.run_name: threading.Lock() for run in self._runs}

    def run_shard(self, index: int, count: int) -> None:
        own = list(self._locks)[index::count]
        runs = [run for run in self._runs if run.run_name in own]
        self._each(runs, self._validate if self.plan.learning_rates else self._measure)

    def run(self) -> list[Outcome]:
        """Does the work side by side, and then gathers each variant's results from its folders."""
        if self.plan.learning_rates:
            self._each(self._runs, self._validate)
        chosen = [self._choose_rate(variant) for variant in self.plan.variants]
        self._each([run for runs, _ in chosen for run in runs], self._finish)
        return [self._gather(runs, sweep) for runs, sweep in chosen]

    def _each(self, runs: list[Variant], then: Callable[[Variant], Any]) -> None:
        """All the training goes first, so that the last jobs are short ones, and no device idles for long."""

        def alone_in_its_folder(job: Any) -> None:
            function, run = job
            with self._locks[run.run_name]:
                stop_if_asked()
                function(run)

        side_by_side(alone_in_its_folder, list(itertools.product((self._train, then), runs)), self.plan.devices)

    def _choose_rate(self, variant: Variant) -> tuple[list[Variant], dict[float, float]]:
        """The runs at the best learning rate, and each rate's mean on validation."""
        by_rate, sweep = self.plan.runs(variant), {}
        if self.plan.learning_rates:
            sweep = {rate: float(np.mean([self._validate(run) for run in runs])) for rate, runs in by_rate.items()}
        sign = 1 if isinstance(variant.dataset, Corpus) else -1
        rate = min(
            by_rate, key=lambda rate: sign * sweep[rate] if math.isfinite(sweep.get(rate, math.nan)) else math.inf
        )
        return by_rate[rate], sweep

    def _finish(self, run: Variant) -> None:
        self._measure(run)
        if run.config.train.seed == self.plan.seeds[0] and not self._train(run):
            self._probe(run)

    def _gather(self, runs: list[Variant], sweep: dict[float, float]) -> Outcome:
        measured = [self._measure(run, show_progress=False) for run in runs]
        whole = [run for run in runs if not self._train(run)]
        return Outcome(
            variant=runs[0],
            rows=[row for rows, _ in measured for row in rows],
            by_position=[row for _, curve in measured for row in curve],
            metrics={run.config.train.seed: read_metrics(self._folder(run).metrics) for run in runs},
            sweep=sweep,
            failures={run.config.train.seed: failure for run in runs if (failure := self._train(run))},
            probe=self._probe(whole[0]) if whole else None,
        )

    def _folder(self, run: Variant) -> RunFolder:
        return RunFolder(self.root / "runs" / run.run_name)

    def _train(self, run: Variant) -> str | None:
        """Trains a run unless it is done, and says why if it diverged. It would again, so that is kept."""
        if run.run_name not in self._failures:
            folder, failure = self._folder(run), None
            note = folder.path / "diverged.txt"
            try:
                if note.exists():
                    failure = note.read_text()
                else:
                    train_run(folder, run.config, run.dataset, self._label(run))
            except DivergedError as error:
                failure = str(error)
                hosts.on_leader(lambda: storage.write(note, failure))
            if failure:
                log.warning("%s: %s", self._label(run), failure)
            self._failures[run.run_name] = failure
        return self._failures[run.run_name]

    def _label(self, run: Variant) -> str:
        rate = f", rate {run.config.train.learning_rate:g}" if self.plan.learning_rates else ""
        return f"{run.name}, seed {run.config.train.seed}{rate}"

    def _validate(self, run: Variant) -> float:
        """The headline metric on validation, at the training length."""
        if self._train(run) is not None:
            return math.nan
        rows, _ = measure_run(self._folder(run), at_training_length(run.config), run.dataset, reuse=True)
        return math.nan if rows[0]["value"] is None else rows[0]["value"]

    def _measure(self, run: Variant, show_progress: bool = True) -> tuple[list[Row], list[Row]]:
        config = run.config
        curve: list[Row] = []
        cells = [(protocol, length) for protocol in config.eval.protocols for length in config.eval_lengths]
        label = {"variant": run.name, "scheme": config.model.scheme.kind, "seed": config.train.seed}
        if (failure := self._train(run)) is None:
            shown = bar_options() if show_progress else {"disable": True}
            with tqdm(desc=f"{self._label(run)}: evaluating", total=len(cells), leave=False, **shown) as bar:
                rows, curve = measure_run(self._folder(run), config, run.dataset, reuse=True, done=bar.update)
        else:
            label |= {"split": config.eval.split, "corpus": run.dataset.fingerprint[:12]}
            labels = ({"protocol": protocol, "length": length} for protocol, length in cells)
            rows = [row for each in labels for row in gap_rows(each, failure, isinstance(run.dataset, Corpus))]
        label |= {"learning_rate": config.train.learning_rate, "run": run.run_name}
        return [row | label for row in rows], [row | label for row in curve]

    def _probe(self, run: Variant) -> dict[str, Any] | None:
        if jax.process_count() > 1:
            return None
        config, folder, model = run.config, self._folder(run), run.config.eval_model
        length = min(4 * config.training_keys, 1024)
        length = min(length, model.scheme.longest_segment(config.train.segment_length) or length)
        name = hashlib.sha256(json.dumps([options.to_plain(model), length]).encode()).hexdigest()[:10]
        if not (path := folder.path / "probes" / f"{name}.json").exists():
            _, params = folder.read_weights(config.model, one_device())
            storage.write(path, json.dumps(probe(model, params, run.dataset, length)))
        return storage.read_json(path)
