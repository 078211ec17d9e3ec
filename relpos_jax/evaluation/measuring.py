"""Measures a run's checkpoint. Every result is labelled, saved and cached here, whatever measured it.

The cache is the run's folder measured/. Each file there, of format 1, holds one result and its digest. It is named by
all that the result belongs to: the checksums of the weights, the scoring program and the data.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from relpos_jax import distributed, options, storage
from relpos_jax.attention.dispatch import check_platform
from relpos_jax.config.layering import Settings
from relpos_jax.config.schema import RunConfig
from relpos_jax.distributed import Stop, make_mesh
from relpos_jax.errors import DamagedError
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.metrics import Missing
from relpos_jax.evaluation.results import PROTOCOL_VERSION, Key, Results
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.model.architectures import build
from relpos_jax.runs import checkpoints, code, weights
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.progress import progress_bar
from relpos_jax.runs.subjects import subject_of
from relpos_jax.tables import Row

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Loaded(NamedTuple):
    """Holds the weights that are measured, or why there are none, and the step that they are from."""

    step: int
    scorer: Scorer | Missing
    checksums: object = None


@dataclasses.dataclass
class Measurer:
    """Measures the checkpoint that `config.eval` names. Every host makes the same calls.

    Attributes:
        name: Names the run in the log.
        reuse: Whether results go into the cache and come from it.
        changes: What differs from training outside `config.eval`.
        mesh: The default is that of `config`.
    """

    folder: RunFolder
    config: RunConfig
    name: str = ""
    stop: Stop = dataclasses.field(default_factory=Stop)
    reuse: bool = False
    changes: Settings = dataclasses.field(default_factory=dict)
    mesh: Mesh | None = None

    @functools.cached_property
    def loaded(self) -> Loaded:
        config, model = self.config, self.config.eval_model
        check_platform(model.backend, jax.default_backend())
        mesh = self.mesh or make_mesh(config.mesh, None, model.num_heads)
        try:
            step, params = subject_of(config).weights(self.folder, mesh)
        except weights.NeedsTraining as reason:
            return Loaded(0, Missing(str(reason)))
        checksums = jax.tree.map(checkpoints.describe, params) if self.reuse else None
        return Loaded(step, Scorer(build(model), params, mesh, before_batch=self.stop.check), checksums)

    def cached(self, work: object, compute: Callable[[], Any]) -> Any:
        """Returns what `compute` gives, which JSON must be able to hold.

        Args:
            work: It identifies the scoring program and the data. None means that nothing can, so nothing is kept.
        """
        if not self.reuse or work is None or isinstance(self.loaded.scorer, Missing):
            return compute()
        settings = options.to_plain([self.config.eval_model, self.config.trained_lengths])
        name = storage.digest([self.loaded.checksums, code.package(), settings, work])[:20]
        path = self.folder.path / "measured" / f"{name}.json"

        def read() -> Settings:
            with contextlib.suppress(FileNotFoundError, DamagedError):
                stored = storage.read_json(path)
                return stored if stored.get("digest") == storage.digest([name, stored.get("found")]) else {}
            return {}

        if stored := distributed.on_leader(read):
            return stored["found"]
        found = compute()
        text = json.dumps({"format_version": FORMAT_VERSION, "found": found, "digest": storage.digest([name, found])})
        distributed.on_leader(functools.partial(storage.write, path, text))
        return found

    def results(self, evaluator: Evaluator, protocol: str, length: int) -> Results:
        """Makes one measurement, and gives its rows with no labels."""
        scorer = self.loaded.scorer
        score = scorer if isinstance(scorer, Missing) else evaluator.measure(scorer, protocol, length)
        return Results.of(evaluator, protocol, score)

    def measure_all(self, evaluator: Evaluator) -> Results:
        """Makes the evaluator's measurements, and saves each as it is made."""
        parts = []
        with progress_bar(f"{self.name}: evaluating", len(evaluator.measurements), leave=False) as bar:
            for protocol, length in evaluator.measurements:
                scorer = self.loaded.scorer
                work = (
                    evaluator.rehearse(scorer, protocol, length) if self.reuse and isinstance(scorer, Scorer) else None
                )
                compute = functools.partial(self.results, evaluator, protocol, length)
                parts.append(self.measure(Key.of(evaluator, protocol, length, self.changes), work, compute))
                bar.update()
        return Results.join(parts)

    def measure(self, key: Key, work: str | None, compute: Callable[[], Results]) -> Results:
        """Labels the rows of one measurement, and puts them in the run's files. `work` is as for `cached`."""
        step, kind, train = self.loaded.step, self.config.eval_model.kind, self.config.train
        rows, by_position, by_document = self.cached(work and [key, work], lambda: compute().parts)
        label: Row = {"variant": kind, "scheme": kind, "seed": train.seed, "step": step} | key._asdict()
        results = Results(rows, by_position, by_document, work=[(step, work)]).labelled(label)

        reached = distributed.on_leader(self.folder.newest_step) if self.config.eval.checkpoint == "best" else step
        for row in results.rows:
            row["protocol_version"] = PROTOCOL_VERSION
            if (reached or 0) < train.steps and row["value"] is not None:
                row["note"] = f"The run has only reached step {reached:,} of {train.steps:,}. {row['note']}".strip()
        replaced = distributed.on_leader(functools.partial(results.save, self.folder))
        results.corrections.extend(self._corrections(key, replaced, results.rows[0]))
        return results

    def _corrections(self, key: Key, replaced: list[Row], row: Row) -> list[str]:
        before = replaced[0].get("value") if replaced else None
        if before is None or (row["value"] is not None and math.isclose(before, row["value"], abs_tol=1e-4)):
            return []
        cause = "came from other code or data, or had been altered"
        if replaced[0].get("protocol_version") != PROTOCOL_VERSION:
            cause = "came from an earlier version of the protocol"
        now = "missing" if row["value"] is None else f"{row['value']:.4f}"
        correction = (
            f"Corrected: {self.name}, {key.protocol} at {key.length} is {now}. The stored {before:.4f} {cause}."
        )
        log.warning("%s", correction)
        return [correction]
