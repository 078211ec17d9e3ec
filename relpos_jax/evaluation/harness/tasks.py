"""Loads the harness's tasks by name, runs them, and gives their scores."""

import contextlib
import difflib
import functools
import itertools
import json
import random
import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from relpos_jax import storage
from relpos_jax.config.schema import HarnessConfig
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError, needs_extra, unknown
from relpos_jax.evaluation.harness.model import HarnessModel
from relpos_jax.evaluation.intervals import MOST_UNITS, ByUnit
from relpos_jax.evaluation.metrics import Mean, Metric

with needs_extra("harness", "eval.harness"):
    import lm_eval
    from lm_eval.tasks import TaskManager

# The harness keeps a task's requests in the task, and draws from global generators.
_ONE_AT_A_TIME = threading.RLock()


class Benchmark(NamedTuple):
    """A task or a group, loaded. `length` is that of its prompts, if it makes them to order, as RULER's do."""

    name: str
    length: int | None
    loaded: Any
    digest: str


class Found(NamedTuple):
    """`by_unit` is there if the value is a mean over the problems. `Mean.tokens` counts those."""

    mean: Mean
    by_unit: ByUnit | None


def load_benchmarks(config: HarnessConfig, tokenizer: Tokenizer) -> list[Benchmark]:
    files = tokenizer.files_for_transformers(())
    folder = storage.resolve(storage.writable_cache_folder("tokenizers") / storage.digest(files)[:20])
    for name, text in files.items():
        if not (folder / name).exists():
            storage.write(folder / name, text)
    lengths, benchmarks = config.lengths or (4096,), []
    for name in config.tasks:
        first = _load(name, lengths[0], str(folder), config)
        benchmarks += [first, *(_load(name, each, str(folder), config) for each in lengths[1:] if first.length)]
    if config.lengths and not any(each.length for each in benchmarks):
        raise RelposError("eval.harness.lengths has no effect, since none of its tasks makes prompts to a length.")
    return benchmarks


@functools.cache
def _index() -> Any:
    return TaskManager()


def _load(name: str, length: int, tokenizer: str, config: HarnessConfig) -> Benchmark:
    is_a_file = name.endswith((".yaml", ".yml"))
    if is_a_file and not storage.resolve(name).exists():
        raise RelposError(f"eval.harness.tasks: there is no file {name}.")
    if not is_a_file and name not in _index().all_tasks:
        nearest = difflib.get_close_matches(name, _index().all_tasks, 8, 0.3)  # There are thousands.
        raise RelposError(f"{unknown('harness task', name, nearest)} A task of your own is a .yaml file.")
    return (_build if is_a_file else _build_once)(name, length, tokenizer, config.limit, config.num_fewshot)


def _build(name: str, length: int, tokenizer: str, limit: int | None, num_fewshot: int | None) -> Benchmark:
    metadata = {"max_seq_lengths": [length], "tokenizer": tokenizer}
    try:
        with _seeded():
            loaded = TaskManager(metadata=metadata, include_defaults=not name.endswith((".yaml", ".yml"))).load([name])
    except ImportError as error:
        raise RelposError(f"The harness task {name} needs a package: {error}") from None
    except Exception as error:  # A task runs code of its own, and several libraries fetch its data.
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise RelposError(
            f"The harness task {name} could not be loaded: {cause}. If its data set cannot be downloaded "
            "here, copy it into the cache of `datasets` ($HF_HOME), or name a .yaml file of the task "
            "that has `dataset_path: json` and your file under `dataset_kwargs.data_files`."
        ) from None

    described, is_by_length = [], False
    for task in loaded["tasks"].values():
        if num_fewshot is not None or task.get_config("num_fewshot") is None:
            task.set_config("num_fewshot", num_fewshot or 0)
        is_by_length |= all(map(str.isdecimal, task.higher_is_better() or "-"))
        own = {key: value for key, value in task.dump_config().items() if key != "metadata"}
        described.append(
            [own, storage.digest([json.dumps(x, default=str) for x in itertools.islice(task.eval_docs, limit)])]
        )
    digest = storage.digest([lm_eval.__version__, re.sub(" at 0x[0-9a-f]+", "", json.dumps(described, default=str))])
    return Benchmark(name, length if is_by_length else None, loaded, digest)


_build_once = functools.lru_cache(maxsize=32)(_build)


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """With the harness's own default seeds, so that the prompts are those that its command makes."""
    with _ONE_AT_A_TIME:
        states = random.getstate(), np.random.get_state()
        random.seed(0)
        np.random.seed(1234)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def run_benchmark(benchmark: Benchmark, model: HarnessModel, limit: int | None) -> dict[Metric, Found]:
    """Each metric is named for its task, as in lambada_openai/acc."""
    with _seeded():
        for task in benchmark.loaded["tasks"].values():
            task.set_fewshot_seed(seed=1234)
        results = lm_eval.evaluate(model, benchmark.loaded, limit=limit, bootstrap_iters=0, log_samples=True)
    found = {}
    for task, values in results["results"].items():
        for key, value in values.items():
            name, _, answer_filter = key.partition(",")
            if not answer_filter or name.endswith("_stderr") or not isinstance(value, int | float):
                continue
            if name.isdecimal() and int(name) != benchmark.length:  # RULER has a metric for each length.
                continue
            label = f"{task}/{'score' if name.isdecimal() else name}" + f",{answer_filter}" * (answer_filter != "none")
            is_higher_better = results["higher_is_better"].get(task, {}).get(name) is not False
            samples = [x.get(name) for x in results["samples"].get(task, ()) if x["filter"] == answer_filter]
            found[Metric(label, is_higher_better)] = _with_an_interval(float(value), samples)
    return found


def _with_an_interval(value: float, samples: list[Any]) -> Found:
    if not (samples and all(isinstance(x, int | float) for x in samples) and np.isclose(np.mean(samples), value)):
        return Found(Mean(value, len(samples)), None)
    by_unit = ByUnit.of(
        np.arange(len(samples)) * min(len(samples), MOST_UNITS) // len(samples), np.array(samples, float)
    )
    mean = by_unit.mean(len(samples))
    if set(samples) <= {0, 1}:  # Wilson's interval, which does not claim to be certain where none or all are right.
        low, high = stats.binomtest(int(sum(samples)), len(samples)).proportion_ci(method="wilson")
        mean = mean._replace(low=float(low), high=float(high))
    return Found(mean, by_unit)
