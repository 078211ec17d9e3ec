"""A run's scores on the harness's tasks, as rows beside those of our own protocols."""

import functools
import math
from typing import TYPE_CHECKING

import jax

from relpos_jax.config.layering import Settings
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.distributed import Stop, one_device
from relpos_jax.errors import RelposError
from relpos_jax.evaluation.results import Key, Results, spell_changes
from relpos_jax.runs import code, loading, weights
from relpos_jax.runs.base_models import base_model_of
from relpos_jax.runs.folder import RunFolder
from relpos_jax.tables import Row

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


def measure_benchmarks(
    folder: RunFolder, config: RunConfig, tokenizer: Tokenizer, stop: Stop, *, reuse: bool, changes: Settings
) -> Results:
    """The arguments are as for `measure_run`."""
    if not (options := config.eval.harness):
        return Results([])
    model, is_best = config.eval_model, config.eval.checkpoint == "best"
    step = (folder.best_step() if is_best else folder.newest_step()) if config.train.steps else 0
    base = None if config.train.steps else base_model_of(config)
    own = {"harness.limit": options.limit, "harness.num_fewshot": options.num_fewshot, "checkpoint": "best" * is_best}
    spelt = spell_changes(config, changes | {f"eval.{name}": x for name, x in own.items() if x not in (None, "")})

    @functools.cache
    def run() -> loading.Run:
        return loading.as_run(config, model, *weights.trained_weights(folder, config, model, one_device()), tokenizer)

    parts, stored = [], Results.read(folder).where({"step": step})
    for benchmark in benchmarks_of(config, tokenizer):
        length = benchmark.length or config.trained_lengths.context_length(model)
        key = Key("test", PROTOCOL, length, spelt, benchmark.name)
        limit = model.longest_segment(config.trained_lengths.positions)
        stamp, results = code.stamp(model, min(length, limit or length)), stored.where(key._asdict())
        depends_on = benchmark.digest + (base.record.revision if base else "")
        if not (reuse and results.is_as_signed(depends_on) and results.rows[0]["code"] == stamp):
            label: Row = {"variant": model.kind, "scheme": model.kind, "seed": config.train.seed, "step": step}
            reason = base and weights.why_untrained(base, model)
            if limit and length > limit:
                reason = f"It needs {length} positions, and the scheme has trained {limit}."
            label |= key._asdict() | dict.fromkeys(("longest_distance", "share_past_training", "low", "high", "tokens"))
            if reason:
                results = Results([label | {"metric": f"{benchmark.name}/score", "value": None, "note": reason}])
            else:
                results = _measure(benchmark, run(), options.limit, stop, label)
            (results := results.signed(depends_on, stamp, None)).save(folder)
        parts.append(results)
    return Results.join(parts)


def _measure(benchmark: "Benchmark", run: loading.Run, limit: int | None, stop: Stop, label: Row) -> Results:
    from relpos_jax.evaluation.harness import model, tasks

    results = Results([])
    found = tasks.run_benchmark(benchmark, model.HarnessModel(run, benchmark.length, stop.check), limit)
    for metric, (mean, by_unit) in found.items():
        own = label | {"metric": metric.name, "better": "higher" if metric.higher_is_better else "lower"}
        cells = {
            "value": mean.value,
            "low": mean.low,
            "high": mean.high,
            "note": f"{mean.tokens:,} problems." * bool(mean.tokens),
        }
        results.rows.append(
            own | (cells if math.isfinite(mean.value) else {"value": None, "note": "It is not finite."})
        )
        for i, (total, weight) in enumerate(zip(*by_unit, strict=True) if by_unit else ()):
            results.by_document.append(
                label | {"metric": metric.name, "group": i, "sum": float(total), "weight": float(weight)}
            )
    if not results.rows:
        raise RelposError(f"The harness task {benchmark.name} gave no number.")
    return results
