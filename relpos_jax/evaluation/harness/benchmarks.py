"""Loads the harness's tasks by name. The harness itself makes their requests, just as its command does."""

import contextlib
import dataclasses
import difflib
import functools
import importlib.metadata
import itertools
import json
import random
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from relpos_jax import storage
from relpos_jax.config.schema import HarnessConfig
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError, needs_extra, unknown
from relpos_jax.evaluation.harness import by_length, own_code
from relpos_jax.evaluation.harness.decoding import Decoding
from relpos_jax.evaluation.harness.model import as_a_folder, no_token_error
from relpos_jax.pretrained import companions

with needs_extra("harness", "eval.harness"):
    import datasets
    import lm_eval
    from lm_eval.api.model import LM
    from lm_eval.defaults import DEFAULT_OTHER_SEED
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._factory import TaskFactory
    from lm_eval.tasks._index import TaskIndex
    from lm_eval.tasks._yaml_loader import load_yaml

# The harness keeps a task's requests in the task, and draws from global generators.
_ONE_AT_A_TIME = threading.RLock()


class Benchmark(NamedTuple):
    """A task or a group, loaded.

    Attributes:
        length: The length of its prompts, if it makes them to order, as RULER's do.
        digest: It covers its requests and all the code that scores them. It is None if some of that is the user's.
        problems: For each task, the text of each problem.
        random_states: The states in which the harness makes the requests.
    """

    name: str
    length: int | None
    loaded: Any
    digest: str | None
    problems: dict[str, list[str]]
    random_states: tuple[Any, Any]

    @contextlib.contextmanager
    def as_loaded(self) -> Iterator[None]:
        """Within it, the harness makes the same requests again."""
        with _alone():
            random.setstate(self.random_states[0])
            np.random.set_state(self.random_states[1])
            for task in self.loaded["tasks"].values():
                task.set_fewshot_seed(DEFAULT_OTHER_SEED)
            yield


def load_benchmarks(config: HarnessConfig, tokenizer: Tokenizer) -> list[Benchmark]:
    """Returns one for each task and length, and refuses any that would fail once the model has trained."""
    folder, benchmarks = as_a_folder(companions.of_a_tokenizer(tokenizer)), []
    for name in config.tasks:
        _check_name(name)
        load = functools.partial(
            _load if _is_a_file(name) else _load_once, name, folder, config.limit, config.num_fewshot
        )
        first = load(config.lengths[0] if config.lengths else None)
        if config.lengths and first.length:
            benchmarks += [first, *map(load, config.lengths[1:])]
        else:
            lengths = _lengths_of(first.loaded)
            benchmarks += map(load, lengths) if len(lengths) > 1 else [first]
        _check_answers(first, tokenizer)
    if config.lengths and not any(each.length for each in benchmarks):
        raise RelposError("eval.harness.lengths has no effect, since none of its tasks makes prompts to a length.")
    return benchmarks


def _is_a_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml"))


def _check_name(name: str) -> None:
    if _is_a_file(name) and not storage.resolve(name).exists():
        raise RelposError(f"eval.harness.tasks: there is no file {name}.")
    if not _is_a_file(name) and name not in _built_in():
        nearest = difflib.get_close_matches(name, _built_in(), 8, 0.3)  # There are thousands.
        raise RelposError(f"{unknown('harness task', name, nearest)} A task of your own is a .yaml file.")


def _check_answers(benchmark: Benchmark, tokenizer: Tokenizer) -> None:
    def adds_no_token(context: str, answer: str) -> bool:
        return len(tokenizer.plain_ids(context + answer, False)) <= len(tokenizer.plain_ids(context.rstrip(), False))

    for request in (each for task in benchmark.loaded["tasks"].values() for each in task.instances):
        if request.request_type == "generate_until":
            Decoding.of(request.args[1], {}, None)
        elif request.request_type == "loglikelihood":
            context, answer = request.args
            if adds_no_token(context[-64:], answer) and adds_no_token(context, answer):  # The first is only quicker.
                raise no_token_error(context, answer)


@functools.cache
def _built_in() -> dict[str, Any]:
    return TaskManager().task_index


class _Factory(TaskFactory):
    """Gives each task its own metadata. The harness would give the same to all that it loads."""

    def __init__(self, length: int | None, tokenizer: str) -> None:
        super().__init__()
        self._prepare = functools.partial(by_length.prepare, length=length, tokenizer=tokenizer)

    def _load_full_config(self, *arguments: Any) -> dict[str, Any]:
        self._prepare(config := super()._load_full_config(*arguments))
        return config


class _Manager(TaskManager):
    """Knows one task or group, and keeps what it has loaded. A group's file may name the tasks that lie beside it."""

    def __init__(self, name: str, length: int | None, tokenizer: str) -> None:
        self.name, path = name, Path(storage.resolve(name))
        group = load_yaml(path, resolve_func=False).get("group") if _is_a_file(name) else None
        super().__init__(include_path=path.parent if group else None, include_defaults=False)
        self._factory = _Factory(length, tokenizer)
        if group or not _is_a_file(name):
            self.task_index.update(_built_in() | self.task_index)
        if group:
            self.name = group
            self.task_index[group] = dataclasses.replace(TaskIndex.entry_from_path(path), name=group)

    def load(self, task_list: Any) -> Any:
        self.loaded = super().load(task_list)
        self.random_states = random.getstate(), np.random.get_state()
        for task in self.loaded["tasks"].values():
            if getattr(task, "UNSAFE_CODE", False):
                raise RelposError(
                    "It runs the code that the model writes. To allow that, call the harness's simple_evaluate "
                    "on rp.lm_eval_model(run), with confirm_run_unsafe_code=True."
                )
            if not datasets.is_caching_enabled():  # Each use would process them again, and that may shuffle them.
                task.test_docs = task.validation_docs = functools.partial(lambda docs: docs, task.eval_docs)
        return self.loaded


class _RequestsAreMadeError(Exception):
    pass


class _NoModel(LM):
    """Stops the harness at its first question."""

    def loglikelihood(self, requests: Any) -> NoReturn:
        raise _RequestsAreMadeError

    loglikelihood_rolling = generate_until = loglikelihood


def _load(name: str, tokenizer: str, limit: int | None, num_fewshot: int | None, length: int | None) -> Benchmark:
    try:
        with _afresh() if _is_a_file(name) else _alone():
            manager = _Manager(name, length, tokenizer)
            choices = {"task_manager": manager, "num_fewshot": num_fewshot, "limit": limit, "torch_random_seed": None}
            with contextlib.suppress(_RequestsAreMadeError):
                lm_eval.simple_evaluate(model=_NoModel(), tasks=[manager.name], **choices)
            loaded = manager.loaded
            texts = {each: _texts(task) for each, task in loaded["tasks"].items()}
    except RelposError as error:
        raise RelposError(f"The harness task {name} cannot be run. {error}") from None
    except ImportError as error:
        raise RelposError(f"The harness task {name} needs a package: {error}") from None
    except Exception as error:  # A task runs code of its own, and several libraries fetch its data.
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise RelposError(
            f"The harness task {name} could not be loaded: {cause}. If its data set cannot be downloaded "
            "here, copy it into the cache of `datasets` ($HF_HOME), or name a .yaml file of the task "
            "that has `dataset_path: json` and your file under `dataset_kwargs.data_files`."
        ) from None
    if length := max(_lengths_of(loaded), default=None):
        for group in loaded["groups"].values():
            by_length.average_at(group, length)
    return Benchmark(name, length, loaded, _digest(loaded), texts, manager.random_states)


_load_once = functools.lru_cache(maxsize=32)(_load)


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Keeps other threads out of the harness, and gives the caller's random generators back as they were."""
    with _ONE_AT_A_TIME, own_code.noting_imports():
        states = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


@contextlib.contextmanager
def _afresh() -> Iterator[None]:
    """Uses the user's code as it is now. `datasets` would keep what a function made before its helper was edited."""
    with _ONE_AT_A_TIME, contextlib.ExitStack() as stack:
        own_code.forget_if_edited()
        stack.enter_context(_alone())
        if datasets.is_caching_enabled():
            datasets.disable_caching()
            stack.callback(datasets.enable_caching)
        yield


def _lengths_of(loaded: Any) -> list[int]:
    return sorted({length for task in loaded["tasks"].values() for length in by_length.lengths_of(task)})


def _texts(task: Any) -> list[str]:
    return [_text(task, list(own)) for _, own in itertools.groupby(task.instances, lambda each: each.doc_id)]


def _text(task: Any, requests: list[Any]) -> str:
    """Returns a problem's question and right answer, without the examples and the description that it shares."""
    first = requests[0]
    if first.request_type == "loglikelihood_rolling":
        return first.args[0]
    question, target = task.doc_to_text(first.doc), task.doc_to_target(first.doc)
    if isinstance(question, int):  # The choice is among contexts, as in WinoGrande.
        return "".join(requests[question].args)
    target = next(iter(target), "") if isinstance(target, list) else target
    if first.request_type == "loglikelihood" and len(requests) == 1:
        return f"{question}{first.args[1]}"
    if isinstance(target, int) and first.request_type == "loglikelihood" and 0 <= target < len(requests):
        return f"{question}{requests[target].args[1]}"
    return f"{question}{task.config.target_delimiter}{target}"


def _digest(loaded: Any) -> str | None:
    described: list[object] = [_digest_of_the_harness()]
    described += [[each.name, each.child_names, each.aggregate_metric_list] for each in loaded["groups"].values()]
    for name, task in loaded["tasks"].items():
        metadata = {
            key: x for key, x in (task.config.metadata or {}).items() if key not in ("tokenizer", "config_source")
        }
        scoring = [task._metric_fn_list, task._aggregation_list, task._filters, type(getattr(task, "sampler", task))]
        requests = [storage.digest(json.dumps([each.args, each.doc], default=str)) for each in task.instances]
        described.append([name, type(task), vars(task.config) | {"metadata": metadata}, scoring, requests])
    return own_code.digest(described)


@functools.cache
def _digest_of_the_harness() -> list[str]:
    """Covers the harness's code, and the libraries that tokenize and score for it."""
    files = list(Path(lm_eval.__file__).parent.rglob("*.py"))
    libraries = ("transformers", "tokenizers", "sacrebleu", "rouge-score", "scikit-learn")
    return [storage.digest_of_files(files), *map(importlib.metadata.version, libraries)]
