"""Scores the validation split during training, and knows the best step so far."""

import dataclasses

from jax.sharding import Mesh

from relpos_jax.arrays import Params
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.dataset import Dataset
from relpos_jax.data.mixture import short_names
from relpos_jax.distributed import Stop
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.metrics import Mean, Missing
from relpos_jax.evaluation.run import validators
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.model.architectures import build
from relpos_jax.runs.metrics_log import LogRow, best_validation


class _CutShort(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Validator:
    """Validates a run. `history` has a row for each step that was validated, those before a resume included."""

    config: RunConfig
    dataset: Dataset
    mesh: Mesh
    stop: Stop
    history: list[LogRow]

    @property
    def _keeps_best(self) -> bool:
        return self.config.eval.checkpoint == "best"

    @property
    def step_to_keep(self) -> int | None:
        best = best_validation(self.history) if self._keeps_best else None
        return None if best is None else int(best["step"])

    def is_due(self, step: int) -> bool:
        train = self.config.train
        is_last_candidate = self._keeps_best and step == train.steps
        return bool(step and train.validate_every) and (step % train.validate_every == 0 or is_last_candidate)

    def was_cut_short(self, step: int) -> bool:
        return self.is_due(step) and all(row["step"] != step for row in self.history)

    def score(self, step: int, params: Params) -> LogRow:
        """Scores a step. If the job must stop before its last step, this gives nothing, and a resume redoes it."""

        def look() -> None:
            if self.stop.is_requested() and step < self.config.train.steps:
                raise _CutShort

        config = self.config.replaced(eval={"max_tokens": self.config.train.validate_tokens})
        scorer, values = Scorer(build(config.model), params, self.mesh, before_batch=look), {}
        try:
            parts = [(source, share, _values(each, scorer)) for source, share, each in validators(config, self.dataset)]
        except _CutShort:
            return {}
        if parts and all(own for *_, own in parts):  # A mixture's are the means of its sources', by their shares.
            values = {name: sum(share * own[name] for _, share, own in parts) for name in parts[0][2]}
            values["validation_tokens"] = sum(own["validation_tokens"] for *_, own in parts)
            self.history.append({"step": step} | values)
        names = short_names([source for source, *_ in parts if source])
        return values | {f"{key}/{names[source]}": x for source, _, own in parts if source for key, x in own.items()}


def _values(evaluator: Evaluator, scorer: Scorer) -> LogRow:
    ((protocol, length),) = evaluator.measurements
    score = evaluator.measure(scorer, protocol, length)
    if isinstance(score, Missing):
        return {}
    means = {metric: mean for metric, mean in score.means.items() if isinstance(mean, Mean)}
    values = {"validation_loss": score.loss, "validation_tokens": score.tokens}
    return values | {f"validation_{metric.name}": means[metric].value for metric in evaluator.metrics}
