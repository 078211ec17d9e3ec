"""Makes a run's measurements, or takes those that are stored if today's code would give the same."""

import functools
import logging
import math

import jax

from relpos_jax import distributed
from relpos_jax.attention.dispatch import check_platform
from relpos_jax.config.layering import Settings
from relpos_jax.distributed import Stop, make_mesh
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.metrics import Missing, Score
from relpos_jax.evaluation.results import PROTOCOL_VERSION, Key, Results
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.runs import code, weights
from relpos_jax.runs.base_models import BaseModel, base_model_of
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.progress import progress_bar

log = logging.getLogger(__name__)

# Tokens x parameters. After an edit a cheaper measurement is simply made again, and a dearer one first on a sample.
COSTLY = 1e11
_ROUNDING = 1e-5


def measure_run(
    folder: RunFolder, evaluator: Evaluator, label: str, stop: Stop, *, reuse: bool, changes: Settings | None = None
) -> Results:
    """Makes the evaluator's measurements of the run's checkpoint, and saves each as it is made.

    Args:
        reuse: Take a measurement from the run's files, if it is there as it was written and still holds.
        changes: What differs from training outside `config.eval`.
    """
    measurer = _Measurer(folder, evaluator, label, stop)
    stored = Results.read(folder).where({"step": measurer.wanted_step})
    keys = [Key.of(evaluator, protocol, length, changes or {}) for protocol, length in evaluator.measurements]
    results = {key: stored.where(key._asdict()) for key in keys}

    # The leader decides, so that every host does the same work.
    in_doubt = distributed.on_leader(
        lambda: [key for key in keys if not (reuse and measurer.is_current(key, results[key]))]
    )
    if in_doubt:
        with progress_bar(f"{label}: evaluating", len(in_doubt), leave=False) as bar:
            for key in map(Key._make, in_doubt):
                results[key] = measurer.measure(key, results[key], reuse)
                distributed.on_leader(functools.partial(results[key].save, folder))
                bar.update()
    return Results.join(list(results.values()))


class _Measurer:
    def __init__(self, folder: RunFolder, evaluator: Evaluator, label: str, stop: Stop) -> None:
        self._folder, self._evaluator, self._label, self._stop = folder, evaluator, label, stop
        self._config, self._model = evaluator.config, evaluator.config.eval_model
        self._is_best = self._config.eval.checkpoint == "best"
        self._newest_step = self.wanted_step = (
            distributed.on_leader(folder.newest_step) if self._config.train.steps else 0
        )
        if self._config.train.steps and self._is_best:
            self.wanted_step = distributed.on_leader(folder.best_step)
        self._weights_version = self._base.record.revision if self._is_best and self._base else ""

    @functools.cached_property
    def _base(self) -> BaseModel | None:
        """If its weights are the ones that are measured."""
        return None if self._config.train.steps else base_model_of(self._config)

    @functools.cached_property
    def _loaded(self) -> tuple[int, Scorer | Missing]:
        check_platform(self._model.backend, jax.default_backend())
        mesh = make_mesh(self._config.mesh, None, self._model.num_heads)
        if self._base is None:
            step, params = weights.trained_weights(self._folder, self._config, self._model, mesh)
        elif reason := weights.why_untrained(self._base, self._model):
            return 0, Missing(reason)
        else:
            step, params = 0, weights.weights_to_measure(self._base, self._model, mesh)
        return step, Scorer(self._model, params, mesh, before_batch=self._stop.check)

    def _depends_on(self, key: Key) -> str:
        return self._evaluator.depends_on(key.protocol, key.length) + self._weights_version

    def _stamp(self, key: Key) -> str:
        tokens = self._evaluator.tokens_at(key.length)
        return code.stamp(self._model, min(tokens, self._evaluator.most_positions or tokens))

    def is_current(self, key: Key, stored: Results) -> bool:
        return stored.is_as_signed(self._depends_on(key)) and stored.rows[0]["code"] == self._stamp(key)

    def measure(self, key: Key, stored: Results, reuse: bool) -> Results:
        step, scorer = self._loaded
        is_whole = stored.is_as_signed(self._depends_on(key))
        before = distributed.on_leader(lambda: stored.rows[0]["sample_loss"] if reuse and is_whole else None)
        if before is not None and math.isclose(before, self._sample_loss(key), abs_tol=_ROUNDING):
            return stored.signed(self._depends_on(key), self._stamp(key), before)

        score = scorer if isinstance(scorer, Missing) else self._evaluator.measure(scorer, key.protocol, key.length)
        sample_loss = self._sample_loss(key) if reuse and self._is_costly(key, score) else None
        run = {"variant": self._model.kind, "scheme": self._model.kind, "seed": self._config.train.seed, "step": step}
        new = Results.of(self._evaluator, score, run | key._asdict(), self._remark(step))
        new = new.signed(self._depends_on(key), self._stamp(key), sample_loss)
        if not self.is_current(key, stored):
            new.corrections.extend(self._corrections(key, stored.where({"step": step}), new, is_whole))
        return new

    def _is_costly(self, key: Key, score: Score | Missing) -> bool:
        _, scorer = self._loaded
        if isinstance(score, Missing) or isinstance(scorer, Missing):
            return False
        tokens = max(score.tokens, self._evaluator.tokens_at(key.length))
        return tokens * sum(x.size for x in jax.tree.leaves(scorer.params)) > COSTLY

    def _sample_loss(self, key: Key) -> float:
        """The loss plus the headline, so that it moves with either. With no score it is NaN, which equals nothing."""
        _, scorer = self._loaded
        score = scorer if isinstance(scorer, Missing) else self._evaluator.sample(key.length).measure(scorer, *key[1:3])
        if isinstance(score, Missing):
            return math.nan
        headline = next(iter(score.means.values()))
        return score.loss + (0 if isinstance(headline, Missing) else headline.value)

    def _remark(self, step: int) -> str:
        reached, steps = self._newest_step if self._is_best else step, self._config.train.steps
        unfinished = f"The run has only reached step {reached:,} of {steps:,}." if (reached or 0) < steps else None
        return " ".join(filter(None, [unfinished, self._evaluator.left_out()]))

    def _corrections(self, key: Key, old: Results, new: Results, was_whole: bool) -> list[str]:
        if not old.rows or old.rows[0].get("value") is None:
            return []
        before, row = old.rows[0]["value"], new.rows[0]
        if row["value"] is not None and math.isclose(before, row["value"], abs_tol=1e-4):
            return []
        cause = "had been altered since it was written"
        if self._depends_on(key):
            cause = "was for other problems, documents or key tokens, or it had been altered"
        if was_whole:
            cause = "came from other code"
        if old.rows[0].get("protocol_version") != PROTOCOL_VERSION:
            cause = "came from an earlier version of the protocol"
        now = "missing" if row["value"] is None else f"{row['value']:.4f}"
        correction = (
            f"Corrected: {self._label}, {key.protocol} at {key.length} is {now}. The stored {before:.4f} {cause}."
        )
        log.warning("%s", correction)
        return [correction]
