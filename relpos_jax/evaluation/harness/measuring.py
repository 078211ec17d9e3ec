"""A run's scores on the harness's tasks, as rows beside those of our own protocols."""

import dataclasses
import functools
import itertools
import math
from typing import TYPE_CHECKING

import jax

from relpos_jax import storage
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.dataset import Dataset
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.distributed import one_device
from relpos_jax.errors import RelposError, SeesTargetsError
from relpos_jax.evaluation.measuring import Measurer
from relpos_jax.evaluation.metrics import Metric, Missing
from relpos_jax.evaluation.results import Key, Results, by_document, cells, spell_changes
from relpos_jax.runs import base_files, code, loading
from relpos_jax.runs.history import History
from relpos_jax.tables import Row

if TYPE_CHECKING:
    from relpos_jax.evaluation.harness.tasks import Benchmark, Found

PROTOCOL = "harness"


def benchmarks_of(config: RunConfig, tokenizer: Tokenizer) -> list["Benchmark"]:
    """Loading them shows what is missing, so a job does that before it trains."""
    if config.eval.harness is None:
        return []
    if jax.process_count() > 1:
        raise RelposError("eval.harness runs on one host. Train on several, and then evaluate on one.")
    from relpos_jax.evaluation.harness import tasks

    return tasks.load_benchmarks(config.eval.harness, tokenizer)


def measure_benchmarks(measurer: Measurer, dataset: Dataset, trained_on: History) -> Results:
    """Scores the tasks of `eval.harness`, less any problems that were trained on.

    Args:
        dataset: It supplies the tokenizer.
    """
    if measurer.config.eval.harness is None:
        return Results([])
    harness = _Harness(dataclasses.replace(measurer, mesh=one_device()), dataset, trained_on)
    return Results.join([harness.measure(each) for each in benchmarks_of(measurer.config, dataset.tokenizer)])


class _Harness:
    def __init__(self, measurer: Measurer, dataset: Dataset, trained_on: History) -> None:
        assert measurer.config.eval.harness
        self._measurer, self._dataset, self._trained_on = measurer, dataset, trained_on
        self._config, self._model = measurer.config, measurer.config.eval_model
        self._options = measurer.config.eval.harness
        self._most_positions = self._model.longest_segment(self._config.trained_lengths.positions)

    def measure(self, benchmark: "Benchmark") -> Results:
        length = benchmark.length or self._config.trained_lengths.context_length(self._model)
        trained = None
        if self._trained_on.records and not self._config.eval.score_trained_text:
            texts = tuple(text for own in benchmark.problems.values() for text in own)
            trained = _trained_texts(self._trained_on, texts)
        work = self._work(benchmark, length, trained) if self._measurer.reuse and benchmark.digest else None
        key = Key("test", PROTOCOL, length, self._changes(), benchmark.name)
        return self._measurer.measure(key, work, lambda: self._score(benchmark, length, trained))

    def _changes(self) -> str:
        given = {
            "eval.harness.limit": self._options.limit,
            "eval.harness.num_fewshot": self._options.num_fewshot,
            "eval.checkpoint": "best" if self._config.eval.checkpoint == "best" else None,
            "eval.score_trained_text": self._config.eval.score_trained_text or None,
        }
        return spell_changes(self._config, self._measurer.changes | {k: x for k, x in given.items() if x is not None})

    def _work(self, benchmark: "Benchmark", length: int, trained: tuple[str, ...] | None) -> str:
        """What the harness runs depends on what the model writes, so its longest pass and a last step stand for it."""
        config, model, length = self._config, self._model, min(length, self._most_positions or length)
        programs = [code.of_model(model, length)]
        if model.allows_memory:
            programs.append(code.of_model(model.streaming(length, length), 1))
        files = base_files.read(config.origin, self._measurer.folder.path)
        prompting = config.data.prime, config.data.eos, self._dataset.tokenizer.definition, files
        return storage.digest([programs, benchmark.digest, prompting, trained])

    @functools.cached_property
    def _run(self) -> loading.Run | Missing:
        config, (step, scorer, _) = self._config, self._measurer.loaded
        if isinstance(scorer, Missing):
            return scorer
        return loading.as_run(config, step, scorer.params, self._dataset.tokenizer, self._measurer.folder)

    def _score(self, benchmark: "Benchmark", length: int, trained: tuple[str, ...] | None) -> Results:
        """`trained` are the texts that were trained on, or None if they have not been looked for."""
        from relpos_jax.evaluation.harness import model, tasks

        limit, left_out = self._most_positions or length, set(trained or ())
        too_long = Missing(f"It needs {length} positions, and the scheme has trained {limit}.")
        if isinstance(run := too_long if length > limit else self._run, Missing):
            return _no_value(benchmark, run)

        harness_model = model.HarnessModel(run, benchmark.length, self._measurer.stop.check)
        try:
            scores = tasks.run_benchmark(
                benchmark, harness_model, self._options.limit, lambda texts: [text in left_out for text in texts]
            )
        except SeesTargetsError as error:
            return _no_value(benchmark, Missing(str(error)))
        if not scores:
            raise RelposError(f"The harness task {benchmark.name} gave no number.")
        rows = [_row(metric, found, is_checked=trained is not None) for metric, found in scores.items()]
        return Results(rows, [], [x for metric, each in scores.items() for x in by_document(metric.name, each.by_unit)])


def _no_value(benchmark: "Benchmark", reason: Missing) -> Results:
    return Results([{"metric": f"{benchmark.name}/score"} | cells(reason, {})])


@functools.lru_cache(maxsize=16)  # A study asks the same for each of its runs.
def _trained_texts(trained_on: History, texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(itertools.compress(texts, trained_on.has_texts(texts)))


def _row(metric: Metric, found: "Found", is_checked: bool) -> Row:
    mean, share = found.mean, found.share_trained_on
    if mean is None or not math.isfinite(mean.value):
        measured = cells(Missing("It is not finite." if mean else "Every problem was trained on."), {})
    else:
        count = f"{mean.tokens:,} problems." if mean.tokens else ""
        aside = f"{100 * share:.2g}% of the task's problems were trained on, and are left out." if share else ""
        measured = cells(mean, {"note": f"{count} {aside}".strip()})
    measured |= {"tokens": None, "share_trained_on": share if is_checked else None}
    return {"metric": metric.name, **measured, "better": "higher" if metric.higher_is_better else "lower"}
