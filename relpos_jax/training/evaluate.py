"""Evaluates a run, and keeps its results."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import jax
from etils import epath

from relpos_jax import options, tables
from relpos_jax.attention.backends import check_platform
from relpos_jax.data.config import DataConfig
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.dataset import Dataset, open_dataset
from relpos_jax.errors import RelposError
from relpos_jax.evaluation import protocols
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.evaluation.text import TextScore
from relpos_jax.mesh import make_mesh
from relpos_jax.tables import Row
from relpos_jax.training import checkpoints, hosts
from relpos_jax.training.config import RunConfig
from relpos_jax.training.folder import RunFolder, changed_corpus
from relpos_jax.training.settings import Settings, flatten, merge, spell
from relpos_jax.training.signals import stop_if_asked

log = logging.getLogger(__name__)

# What makes two measurements the same one.
_KEY = ("split", "protocol", "length", "changes", "corpus")


def evaluate(workdir: epath.PathLike, overrides: Settings) -> list[Row]:
    """Measures the run's newest checkpoint, with `overrides` laid over its saved settings."""
    folder = RunFolder(workdir)
    saved, fingerprint = folder.read()
    for section in ("model", "train"):
        if not isinstance(overrides.get(section, {}), dict):
            raise RelposError(f"{section} must be a table, not {overrides[section]!r}.")
    # The mesh that trained a run may not exist here, and a changed model option is a change for this evaluation.
    settings = merge(saved | {"mesh": {}}, {key: value for key, value in overrides.items() if key != "model"})
    changes = {key: value for key, value in overrides.get("model", {}).items() if value != saved["model"].get(key, ...)}
    config = RunConfig.from_settings(merge(settings, {"eval": {"model": changes}}))
    trained = RunConfig.from_settings(saved)
    if config.train != trained.train or config.data.tokenizer != trained.data.tokenizer:
        raise RelposError("The options under train, and data.tokenizer, cannot change at evaluation.")
    dataset = open_dataset(config.data, folder.tokenizer(config.data.tokenizer))
    if dataset.fingerprint != fingerprint and "data" not in overrides:
        problem = changed_corpus(folder, fingerprint, config.data.source, dataset)
        raise RelposError(f"{problem} To score the run on that, pass --set data.source yourself.")
    protocols.check(config.eval, dataset, config.eval_lengths)
    if isinstance(dataset, Corpus):
        split = dataset.splits[config.eval.split]
        if (scored := len(split.head(config.eval.max_tokens))) < len(split):
            log.info("Scoring the first %d of %d tokens. eval.max_tokens=none scores all.", scored, len(split))
    return measure_run(folder, config, dataset, reuse=False, other_data=config.data != trained.data)[0]


def measure_run(
    folder: RunFolder,
    config: RunConfig,
    dataset: Dataset,
    *,
    reuse: bool,
    other_data: bool = False,
    done: Callable[[], Any] = lambda: None,
) -> tuple[list[Row], list[Row]]:
    """The rows of results.csv and of loss_by_position.csv that `config.eval` asks for, saved as each is made.

    Args:
        reuse: Take a measurement of the newest checkpoint from the files, if it is there.
        done: Called after each protocol and length.
    """
    model = config.eval_model

    @functools.cache
    def load() -> tuple[int, Scorer]:
        check_platform(model.backend, jax.default_backend())
        mesh = make_mesh(config.mesh, None, model.num_heads)
        step, params = folder.read_weights(config.model, mesh)
        return step, Scorer(model, params, mesh, before_batch=stop_if_asked)

    newest = checkpoints.saved_steps(folder.checkpoints)[:1]
    known = [tables.read(path, _KEY) for path in (folder.results, folder.loss_by_position)]
    results, by_position = [], []
    for protocol in config.eval.protocols:
        for length in config.eval_lengths:
            changes = _changes(config, dataset, protocol, config.data if other_data else None)
            key = dict(zip(_KEY, (config.eval.split, protocol, length, changes, dataset.fingerprint[:12]), strict=True))
            rows, curve = ([r for r in each if key.items() <= r.items() and [r["step"]] == newest] for each in known)
            if not (reuse and rows):
                step, scorer = load()
                score = protocols.measure(scorer, dataset, config.eval, protocol, length, config.train.segment_length)
                kind = model.scheme.kind
                label = {"variant": kind, "scheme": kind, "seed": config.train.seed, "step": step} | key
                rows, curve = _rows(label, score, is_text=isinstance(dataset, Corpus))
                hosts.on_leader(functools.partial(_save, folder, rows, curve))
            results += rows
            by_position += curve
            done()
    return results, by_position


def _changes(config: RunConfig, dataset: Dataset, protocol: str, data: DataConfig | None) -> str:
    """Whatever else bears on a measurement, as KEY=VALUE texts."""
    old, new = (flatten(options.to_plain(each), "model.") for each in (config.model, config.eval_model))
    changed = {key: value for key, value in new.items() if value != old.get(key)}
    if "window" in config.eval.model:
        changed["model.window"] = new["model.window"]
    if data is not None:
        changed["data.source"] = data.source
    if protocol == "sliding" and config.eval.stride:
        changed["eval.stride"] = config.eval.stride
    if protocol == "memory" and config.eval.segment_length:
        changed["eval.segment_length"] = config.eval.segment_length
    if not isinstance(dataset, Corpus):
        changed["eval.problems"] = config.eval.problems
    elif (config.eval.max_tokens or math.inf) < len(dataset.splits[config.eval.split]):
        changed["eval.max_tokens"] = config.eval.max_tokens
    return " ".join(f"{key}={spell(value)}" for key, value in sorted(changed.items()))


def _rows(label: Row, score: Any, is_text: bool) -> tuple[list[Row], list[Row]]:
    if not isinstance(score, protocols.Gap) and not math.isfinite(score.loss):
        score = protocols.Gap("The model's loss is not finite.")
    if isinstance(score, protocols.Gap):
        return gap_rows(label, score.reason, is_text), []
    rows = [label | {"metric": m, "value": v, "tokens": score.tokens, "note": ""} for m, v in score.metrics().items()]
    if not (isinstance(score, TextScore) and label["protocol"] == "chunked"):
        return rows, []
    bits = enumerate(zip((score.nats / math.log(2)).tolist(), score.counts.tolist(), strict=True))
    return rows, [
        label | {"position": i, "metric": "bits_per_token", "value": x / n, "tokens": n} for i, (x, n) in bits
    ]


def gap_rows(label: Row, reason: str, is_text: bool) -> list[Row]:
    metrics = ("bits_per_byte", "perplexity") if is_text else ("exact_match",)
    return [label | {"metric": metric, "value": None, "tokens": 0, "note": reason} for metric in metrics]


def _save(folder: RunFolder, rows: list[Row], curve: list[Row]) -> None:
    if curve:
        tables.update(folder.loss_by_position, curve, _KEY)
    tables.update(folder.results, rows, _KEY)


def at_training_length(config: RunConfig, **changes: Any) -> RunConfig:
    """The config that scores the validation split the way that the model was trained."""
    cuts_problems = config.data.task and config.train.segments_per_step > 1
    protocol = "memory" if config.model.memory_length or cuts_problems else "chunked"
    fields: dict[str, Any] = {"protocols": (protocol,), "lengths": (config.training_length,), "split": "validation"}
    fields |= {"segment_length": None, "model": {}}
    return dataclasses.replace(config, eval=dataclasses.replace(config.eval, **fields, **changes))
