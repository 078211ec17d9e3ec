"""Evaluates one run folder, and picks the dataset and the evaluator for a config."""

import dataclasses
import logging

from relpos_jax import distributed, options
from relpos_jax.attention import selftest
from relpos_jax.config.layering import Settings, merge
from relpos_jax.config.resolve import refuse_idle_options, resolve
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.dataset import Dataset, announce, open_dataset, parts_of
from relpos_jax.data.tasks import Task
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.harness.measuring import benchmarks_of, measure_benchmarks
from relpos_jax.evaluation.measuring import Measurer
from relpos_jax.evaluation.tasks import TaskEvaluator
from relpos_jax.evaluation.text import TextEvaluator
from relpos_jax.runs import code, history
from relpos_jax.runs.base_models import open_base_model
from relpos_jax.runs.folder import RunFolder
from relpos_jax.tables import Row

log = logging.getLogger(__name__)


def evaluate(folder: RunFolder, settings: Settings) -> list[Row]:
    """Measures the run's checkpoint, with `settings` laid over its own. With `init_from`, it measures that model."""
    code.look_again()
    is_new = distributed.on_leader(lambda: "init_from" in settings and _has_no_training(folder))
    trained = _of_no_steps(folder, settings) if is_new else folder.with_lengths(folder.read_config())
    config = _for_evaluation(trained, {key: settings[key] for key in settings if not (is_new and key == "train")})
    refuse_idle_options(settings, config.eval.protocols)

    trained_on, evaluators = history.of_run(folder, trained), []
    for each, dataset in _open(folder, config, is_its_own="data" not in settings):
        evaluators.append(make_evaluator(each, trained_on.left_out_of(dataset)))
        evaluators[-1].check()
    tokenizer = evaluators[0].dataset.tokenizer
    benchmarks_of(config, tokenizer)
    if is_new:
        first = evaluators[0].dataset
        distributed.on_leader(lambda: folder.write(trained.fitted_to(first), first, 0, config.eval_model.backend))

    selftest.agree_on_results(run_on_cpu=False)
    for warning in [] if config.measured_task or not config.eval.protocols else trained_on.warnings:
        log.warning("%s", warning)
    changes = {}
    if config.with_absolute_source().data != trained.with_absolute_source().data:
        changes["data.source"] = " + ".join(config.data.sources)
    if folder.has_other_code(config):
        log.warning("The model's code has changed since %s trained. The rows' `changes` say so.", folder.path)
        changes["code"] = code.of_model(config.model, config.train.segment_length)

    rows, measurer = [], Measurer(folder, config, config.eval_model.kind, changes=changes)
    for evaluator in evaluators if config.eval.protocols else ():
        announce(evaluator.dataset)
        log.info("Scoring %s", evaluator.describe())
        rows += measurer.measure_all(evaluator).rows
    for remark in dict.fromkeys(row["note"] for row in rows if row["note"] and row["value"] is not None):
        log.warning("%s", remark)
    measurer = dataclasses.replace(measurer)  # It lets go of the weights, which the harness loads on one device.
    return rows + measure_benchmarks(measurer, evaluators[0].dataset).rows


def _has_no_training(folder: RunFolder) -> bool:
    return not folder.config.exists() or not folder.read_config().train.steps


def _of_no_steps(folder: RunFolder, settings: Settings) -> RunConfig:
    """A run that is its base model as it is. Changes to the model are left to the evaluation, so its rows name them.

    Nothing is taken from an earlier call but the revision, since all the rows of a folder are of one model.
    """
    own = {key: value for key, value in settings.items() if key not in ("model", "study")}
    earlier = folder.read_config().origin if folder.config.exists() else None
    config = resolve(merge(own, {"train": {"steps": 0}}) | {"origin": options.to_plain(earlier)}, open_base_model)
    if earlier and config.origin and earlier.revision != config.origin.revision:
        raise RelposError(
            f"{folder.path} has the results of {earlier.source} at {earlier.revision}. Use another workdir."
        )
    return config


def _for_evaluation(trained: RunConfig, settings: Settings) -> RunConfig:
    """An option of the model holds for this evaluation alone, so it goes under `eval.model`, over the stored ones."""
    stored = trained.to_settings() | {"recorded_lengths": options.to_plain(trained.trained_lengths)}
    del stored["mesh"]  # The one that trained it may not exist here.
    changes = options.convert(settings.get("model", {}), dict, "model")
    if changes.get("memory_length") == trained.model.memory_length and "memory_length" not in trained.eval.model:
        del changes["memory_length"]  # It only repeats the training's settings.
    others = {key: value for key, value in settings.items() if key not in ("model", "study")}
    given = merge({"eval": {"model": changes}}, others)
    config = resolve(given, None if trained.train.steps else open_base_model, stored=stored)
    if config.train != trained.train or config.data.tokenizer != trained.data.tokenizer:
        raise RelposError("The options under train, and data.tokenizer, cannot change at evaluation.")
    return config


def _open(folder: RunFolder, config: RunConfig, is_its_own: bool) -> list[tuple[RunConfig, Dataset]]:
    """What to score, each with its own config."""
    if is_apart(config):
        return [(each, open_apart(each, folder.tokenizer(config.data.tokenizer))) for each in config.by_source()]
    dataset = folder.open_dataset(config)
    if is_its_own and config.train.steps:
        folder.check_corpus(config, dataset, advice="To score the run on that, set data.source yourself.")
    return [(each, data) for each, (*_, data) in zip(config.by_source(), parts_of(dataset), strict=False)]


def validators(config: RunConfig, dataset: Dataset) -> list[tuple[str | None, float, Evaluator]]:
    """For each of `parts_of` the dataset, what scores its validation split the way that the run trains."""
    as_trained = config.as_trained()
    return [(name, share, make_evaluator(as_trained, data).within_reach()) for name, share, data in parts_of(dataset)]


def make_evaluator(config: RunConfig, dataset: Dataset) -> Evaluator:
    return (TaskEvaluator if isinstance(dataset, Task) else TextEvaluator)(config, dataset)


def is_apart(config: RunConfig) -> bool:
    """Whether `config.eval` asks for anything but a split of `config.data`."""
    return config.eval.source is not None or config.eval.split == "all"


def open_apart(config: RunConfig, tokenizer: Tokenizer | None) -> Dataset:
    data = config.data if config.eval.source is None else config.data.of_source(config.eval.source)
    return open_dataset(data, tokenizer, whole=config.eval.split == "all")
