"""Which evaluator measures which kind of dataset."""

from relpos_jax.data.corpus import Corpus
from relpos_jax.data.dataset import Dataset
from relpos_jax.data.tasks import Task
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.tasks import TaskEvaluator
from relpos_jax.evaluation.text import TextEvaluator
from relpos_jax.runs.config import RunConfig

_EVALUATORS: dict[type, type[Evaluator]] = {Corpus: TextEvaluator, Task: TaskEvaluator}

# The metrics that tables show, by name.
HEADLINES = {each.metrics[0].name: each.metrics[0] for each in _EVALUATORS.values()}


def make_evaluator(config: RunConfig, dataset: Dataset) -> Evaluator:
    return _EVALUATORS[type(dataset)](config, dataset)
