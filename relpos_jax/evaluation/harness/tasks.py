"""Runs the harness's tasks, and gives their scores."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from relpos_jax.errors import needs_extra
from relpos_jax.evaluation.harness.benchmarks import Benchmark, load_benchmarks
from relpos_jax.evaluation.harness.model import HarnessModel
from relpos_jax.evaluation.intervals import MOST_UNITS, ByUnit, share_of
from relpos_jax.evaluation.metrics import Mean, Metric

with needs_extra("harness", "eval.harness"):
    import lm_eval

__all__ = ["Benchmark", "Found", "load_benchmarks", "run_benchmark"]


class Found(NamedTuple):
    """A score. `Mean.tokens` counts the problems that it is of.

    Attributes:
        mean: It is None if every problem was trained on.
        by_unit: It is there if the value is a mean over the problems.
        share_trained_on: The share of the problems that were trained on, and so left out.
    """

    mean: Mean | None
    by_unit: ByUnit | None
    share_trained_on: float = 0.0


def run_benchmark(
    benchmark: Benchmark,
    model: HarnessModel,
    limit: int | None,
    was_trained_on: Callable[[list[str]], Sequence[bool] | np.ndarray] | None = None,
) -> dict[Metric, Found]:
    """Returns each metric, named for its task or group, as in lambada_openai/acc.

    Args:
        was_trained_on: Says which of the problems' texts the model has trained on. Those problems are left out.
    """
    tasks, groups = benchmark.loaded["tasks"], benchmark.loaded["groups"]
    texts = [text for each in benchmark.problems.values() for text in each]
    is_trained = iter(was_trained_on(texts) if was_trained_on else [False] * len(texts))
    kept = {name: [i for i in range(len(own)) if not next(is_trained)] for name, own in benchmark.problems.items()}

    def share_trained_on(name: str) -> float:
        members = [each.task_name for each in groups[name].get_all_tasks()] if name in groups else [name]
        return 1 - sum(len(kept[each]) for each in members) / sum(len(benchmark.problems[each]) for each in members)

    found: dict[Metric, Found] = {}
    for name in (*tasks, *groups):
        if share_trained_on(name) == 1:
            found |= dict.fromkeys(_declared_metrics(benchmark, name), Found(None, None, 1.0))
    if not (left := {name: task for name, task in tasks.items() if kept[name]}):
        return found
    chosen = {"samples": kept} if any(map(share_trained_on, tasks)) else {"limit": limit}
    model = model.reading_whole_prompts() if benchmark.length else model
    with benchmark.as_loaded():
        results = lm_eval.evaluate(model, {"tasks": left, "groups": groups}, bootstrap_iters=0, **chosen)

    for task, values in results["results"].items():
        for key, value in values.items():
            name, _, answer_filter = key.partition(",")
            if not answer_filter or name.endswith("_stderr") or not isinstance(value, int | float | np.number):
                continue
            if metric := _metric(benchmark, task, name, answer_filter, results["higher_is_better"].get(task, {})):
                samples = [x.get(name) for x in results["samples"].get(task, ()) if x["filter"] == answer_filter]
                found[metric] = Found(*_with_an_interval(float(value), samples), share_trained_on(task))
    return found


def _metric(benchmark: Benchmark, task: str, name: str, answer_filter: str, is_better: dict[str, Any]) -> Metric | None:
    """RULER has a metric for each length. The benchmark's own is called `score`, and the others are empty."""
    if name.isdecimal() and benchmark.length:
        if int(name) != benchmark.length:
            return None
        name = "score"
    return Metric(f"{task}/{name}" + f",{answer_filter}" * (answer_filter != "none"), is_better.get(name) is not False)


def _declared_metrics(benchmark: Benchmark, name: str) -> list[Metric]:
    """Returns the metrics that a task or a group would have had."""
    group = benchmark.loaded["groups"].get(name)
    metrics = []
    for task in group.get_all_tasks() if group else [benchmark.loaded["tasks"][name]]:
        is_better = task.higher_is_better()
        names = [str(each.metric) for each in group.aggregate_metric_list or ()] if group else list(is_better)
        names = [str(benchmark.length) if each.isdecimal() else each for each in names]
        metrics += [_metric(benchmark, name, each, own.name, is_better) for own in task._filters for each in names]
    return list(filter(None, metrics))


def _with_an_interval(value: float, samples: list[Any]) -> tuple[Mean, ByUnit | None]:
    are_numbers = all(isinstance(x, int | float | np.number | np.bool_) for x in samples)
    if not (samples and are_numbers and np.isclose(np.mean(samples), value)):
        return Mean(value, len(samples)), None
    by_unit = ByUnit.of(
        np.arange(len(samples)) * min(len(samples), MOST_UNITS) // len(samples), np.array(samples, float)
    )
    is_a_share = set(samples) <= {0, 1}
    mean = share_of(np.array(samples), len(samples)) if is_a_share else by_unit.mean(len(samples))
    return mean, by_unit
