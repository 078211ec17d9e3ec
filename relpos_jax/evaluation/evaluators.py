"""Which evaluator measures which kind of dataset."""

from relpos_jax.data.dataset import Dataset
from relpos_jax.data.tasks import Task
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.tasks import TaskEvaluator
from relpos_jax.evaluation.text import TextEvaluator
from relpos_jax.runs.config import RunConfig


def make_evaluator(config: RunConfig, dataset: Dataset) -> Evaluator:
    return (TaskEvaluator if isinstance(dataset, Task) else TextEvaluator)(config, dataset)
