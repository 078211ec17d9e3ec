"""A run's scores on the harness's tasks, as rows beside those of our own protocols."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING

import jax

from relpos_jax import storage
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.dataset import Dataset, parts_of
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.distributed import Stop, one_device
from relpos_jax.errors import RelposError, SeesTargetsError
from relpos_jax.evaluation.measuring import Measurer
from relpos_jax.evaluation.metrics import Missing
from relpos_jax.evaluation.results import Key, Results, by_document, cells, spell_changes
from relpos_jax.model.config import ModelConfig
from relpos_jax.runs import code, loading

if TYPE_CHECKING:
    from relpos_jax.evaluation.harness.tasks import Benchmark

PROTOCOL = "harness"


def benchmarks_of(config: RunConfig, tokenizer: Tokenizer) -> list["Benchmark"]:
    """Loading them shows what is missing, so a job does that before it trains."""
    if config.eval.harness is None:
        return []
    if jax.process_count() > 1:
        raise RelposError("eval.harness runs on one host. Train on several, and then evaluate on one.")
    from relpos_jax.evaluation.harness import tasks

    return tasks.load_benchmarks(config.eval.harness, tokenizer)


def measure_benchmarks(measurer: Measurer, dataset: Dataset) -> Results:
    """Scores the tasks of `eval.harness`, on one device. `dataset` supplies the tokenizer."""
    config, model = measurer.config, measurer.config.eval_model
    if not (options := config.eval.harness):
        return Results([])
    measurer = dataclasses.replace(measurer, mesh=one_device())
    is_best = config.eval.checkpoint == "best"
    own = {"harness.limit": options.limit, "harness.num_fewshot": options.num_fewshot, "checkpoint": "best" * is_best}
    changes = measurer.changes | {f"eval.{name}": x for name, x in own.items() if x not in (None, "")}
    limit = model.longest_segment(config.trained_lengths.positions)

    @functools.cache
    def run() -> loading.Run | Missing:
        step, scorer, _ = measurer.loaded
        if isinstance(scorer, Missing):
            return scorer
        if not model.is_built_in:  # The harness does not go through the scorer, which finds out if a model peeks.
            try:
                list(scorer.score([parts_of(dataset)[0][2].sample(2, config.train.segment_length)]))
            except SeesTargetsError as error:
                return Missing(str(error))
        return loading.as_run(config, model, step, scorer.params, dataset.tokenizer)

    def compute(benchmark: "Benchmark", length: int) -> Results:
        too_long = limit and length > limit
        found = Missing(f"It needs {length} positions, and the scheme has trained {limit}.") if too_long else run()
        if isinstance(found, Missing):
            return Results([{"metric": f"{benchmark.name}/score"} | cells(found, {})])
        return _measure(benchmark, found, options.limit, measurer.stop)

    parts = []
    for benchmark in benchmarks_of(config, dataset.tokenizer):
        length = benchmark.length or config.trained_lengths.context_length(model)
        work = None
        if measurer.reuse and benchmark.digest:
            programs = _programs(model, min(length, limit or length))
            work = storage.digest([programs, benchmark.digest, config.data.prime, config.data.eos])
        key = Key("test", PROTOCOL, length, spell_changes(config, changes), benchmark.name)
        parts.append(measurer.measure(key, work, functools.partial(compute, benchmark, length)))
    return Results.join(parts)


def _programs(model: ModelConfig, length: int) -> list[str]:
    """What the harness runs depends on what the model writes. So these are its longest pass and its last step."""
    decoding = [code.of_model(model.streaming(length, length), 1)] if model.decodes_through_a_cache else []
    return [code.of_model(model, length), *decoding]


def _measure(benchmark: "Benchmark", run: loading.Run, limit: int | None, stop: Stop) -> Results:
    from relpos_jax.evaluation.harness import model, tasks

    results = Results([])
    found = tasks.run_benchmark(benchmark, model.HarnessModel(run, benchmark.length, stop.check), limit)
    for metric, (mean, by_unit) in found.items():
        value = mean if math.isfinite(mean.value) else Missing("It is not finite.")
        row = {"metric": metric.name} | cells(value, {"note": f"{mean.tokens:,} problems." * bool(mean.tokens)})
        results.rows.append(row | {"tokens": None, "better": "higher" if metric.higher_is_better else "lower"})
        results.by_document.extend(by_document(metric.name, by_unit))
    if not results.rows:
        raise RelposError(f"The harness task {benchmark.name} gave no number.")
    return results
