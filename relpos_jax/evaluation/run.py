"""Evaluates one run folder, and picks the dataset and the evaluator for a config."""

import dataclasses
import logging

from relpos_jax import distributed, legacy, options, storage
from relpos_jax.config.layering import Settings, merge
from relpos_jax.config.resolve import refuse_idle_data_settings, refuse_idle_options, resolve
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.config import RULES
from relpos_jax.data.dataset import Dataset, announce, open_dataset, parts_of
from relpos_jax.data.tasks import Task
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.harness.measuring import benchmarks_of, measure_benchmarks
from relpos_jax.evaluation.measuring import Measurer
from relpos_jax.evaluation.tasks import TaskEvaluator
from relpos_jax.evaluation.text import TextEvaluator
from relpos_jax.runs import code
from relpos_jax.runs.base_models import open_base_model
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.history import History
from relpos_jax.runs.subjects import config_to_measure, is_only_measured, subject_of
from relpos_jax.tables import Row

log = logging.getLogger(__name__)


def evaluate(folder: RunFolder, settings: Settings) -> list[Row]:
    """Measures the run's checkpoint, with `settings` laid over its own. With `init_from`, it measures that model."""
    is_saved = distributed.on_leader(folder.config.exists)
    saved = folder.read_config() if is_saved or "init_from" not in settings else None
    if saved and not ("init_from" in settings and is_only_measured(saved)):
        is_new, trained = False, folder.with_lengths(saved)
    else:
        is_new, trained = True, _only_measured(folder, settings, saved)
    config = _for_evaluation(trained, {key: settings[key] for key in settings if not (is_new and key == "train")})
    refuse_idle_options(settings, config.eval.protocols)

    scored = _open(folder, config, is_its_own="data" not in settings)
    refuse_idle_data_settings(config, None if is_new else trained)
    trained_on = subject_of(trained).history(folder)
    evaluators = _checked_evaluators(scored, trained_on)
    tokenizer = evaluators[0].dataset.tokenizer
    benchmarks_of(config, tokenizer)
    if is_new:
        first = evaluators[0].dataset
        distributed.on_leader(lambda: folder.write(trained.fitted_to(first), first, 0, config.eval_model.backend))

    for warning in [] if config.measured_task or not config.eval.protocols else trained_on.warnings:
        log.warning("%s", warning)
    changes = {}
    if config.with_absolute_source().data != trained.with_absolute_source().data:
        changes["data.source"] = " + ".join(config.data.sources)
    if folder.warn_of_other_code(config):
        changes["code"] = code.of_model(config.model, config.train.segment_length)

    rows, measurer = [], Measurer(folder, config, config.eval_model.kind, changes=changes)
    for evaluator in evaluators if config.eval.protocols else ():
        announce(evaluator.dataset)
        log.info("Scoring %s", evaluator.describe())
        rows += measurer.measure_all(evaluator).rows
    for remark in dict.fromkeys(row["note"] for row in rows if row["note"] and row["value"] is not None):
        log.warning("%s", remark)
    measurer = dataclasses.replace(measurer)  # It lets go of the weights, which the harness loads on one device.
    return rows + measure_benchmarks(measurer, evaluators[0].dataset, trained_on).rows


def _only_measured(folder: RunFolder, settings: Settings, saved: RunConfig | None) -> RunConfig:
    """Returns the config of a base model as it is. Changes to the model are left to the evaluation to name.

    Only the revision is taken from an earlier call, since all the rows of a folder are of one model.
    """
    own = {key: value for key, value in settings.items() if key not in ("model", "study")}
    if earlier := saved and saved.origin:
        own["origin"] = options.to_plain(earlier)
    config = config_to_measure(own)
    if earlier and config.origin and earlier.revision != config.origin.revision:
        raise RelposError(
            f"{folder.path} has the results of {earlier.source} at {earlier.revision}. Use another workdir."
        )
    return config


def _for_evaluation(trained: RunConfig, settings: Settings) -> RunConfig:
    """Lays `settings` over a run's. Those of the model hold for this evaluation alone, and go under `eval.model`."""
    stored = trained.to_settings() | {"recorded_lengths": options.to_plain(trained.trained_lengths)}
    del stored["mesh"]  # The one that trained it may not exist here.
    changes = options.convert(settings.get("model", {}), dict, "model")
    if changes.get("memory_length") == trained.model.memory_length and "memory_length" not in trained.eval.model:
        del changes["memory_length"]  # It only repeats the training's settings.
    others = {key: value for key, value in settings.items() if key not in ("model", "study")}
    given = merge({"eval": {"model": changes}}, others)
    open_base = open_base_model if is_only_measured(trained) else None
    config = resolve(given, open_base, stored=stored, given_before=trained.given)
    if config.train != trained.train or config.data.tokenizer != trained.data.tokenizer:
        raise RelposError("The options under train, and data.tokenizer, cannot change at evaluation.")
    return config


def _open(folder: RunFolder, config: RunConfig, is_its_own: bool) -> list[tuple[RunConfig, Dataset]]:
    """Opens each dataset to score, and pairs it with its own config."""
    has_begun = folder.newest_step() is not None
    if is_apart(config):
        tokenizer, rules = folder.tokenizer(config.data.tokenizer), folder.rules() if has_begun else RULES
        return [(each, open_apart(each, tokenizer, rules)) for each in config.by_source()]
    dataset = folder.open_dataset(config)
    if is_its_own and has_begun:
        folder.check_corpus(config, dataset, advice="To score the run on that, set data.source yourself.")
    return [(each, data) for each, (*_, data) in zip(config.by_source(), parts_of(dataset), strict=False)]


def _checked_evaluators(scored: list[tuple[RunConfig, Dataset]], trained_on: History) -> list[Evaluator]:
    datasets = trained_on.left_out_of_each([dataset for _, dataset in scored])
    evaluators = [make_evaluator(config, dataset) for (config, _), dataset in zip(scored, datasets, strict=True)]
    with distributed.failing_together():
        for each in evaluators:
            each.check()
    if len(set(distributed.gather(storage.digest([each.left_out() for each in evaluators])))) > 1:
        raise RelposError("The hosts would leave out different text, since not all of them have the training data.")
    return evaluators


def check_before_training(config: RunConfig, dataset: Dataset, trained_on: History) -> None:
    """Refuses what could not be measured afterwards, and says what will be left out."""
    scored = [(x, open_apart(x, dataset.tokenizer) if is_apart(x) else dataset) for x in config.by_source()]
    for each in _checked_evaluators(scored, trained_on):
        if note := each.left_out():
            log.warning("In the %s split of %s: %s", config.eval.split, each.dataset.name, note)
    for warning in check_validation(config, trained_on.left_out_of(dataset), picks_a_rate=False):
        log.warning("%s", warning)


def check_validation(config: RunConfig, dataset: Dataset, picks_a_rate: bool) -> list[str]:
    """Returns a warning for each source with nothing to validate on. If a choice would rest on nothing, it raises."""
    train, picks = config.train, picks_a_rate or config.eval.checkpoint == "best"
    if is_only_measured(config) or not (picks or 0 < train.validate_every <= train.steps):
        return []
    if config.eval.checkpoint == "best" and not train.validate_every:
        raise RelposError("eval.checkpoint = best picks by validation, but train.validate_every is 0.")
    usable = {name for name, *_ in validators(config, dataset)}
    lacking = [data.name for name, _, data in parts_of(dataset) if name not in usable]
    warnings = [f"{name} has nothing to validate on that is not also trained on." for name in lacking]
    if picks and not usable:
        chooser = "study.learning_rates" if picks_a_rate else "eval.checkpoint = best"
        raise RelposError(f"{chooser} picks by validation, but {warnings[0]}")
    return warnings


def validators(config: RunConfig, dataset: Dataset) -> list[tuple[str | None, float, Evaluator]]:
    """Returns what scores the validation split of each of `parts_of` the dataset, the way that the run trains.

    A part that has nothing left to score is passed over, and the shares of the others add up to 1.
    """
    as_trained = config.as_trained()
    every = [(name, share, make_evaluator(as_trained, data).within_reach()) for name, share, data in parts_of(dataset)]
    usable = [(name, share, each) for name, share, each in every if not each.why_unreached(each.lengths[0])]
    total = sum(share for _, share, _ in usable)
    return [(name, share / total, each) for name, share, each in usable]


def make_evaluator(config: RunConfig, dataset: Dataset) -> Evaluator:
    return (TaskEvaluator if isinstance(dataset, Task) else TextEvaluator)(config, dataset)


def is_apart(config: RunConfig) -> bool:
    """Returns whether `config.eval` asks for anything but a split of `config.data`."""
    return config.eval.source is not None or config.eval.split == "all"


def open_apart(config: RunConfig, tokenizer: Tokenizer | None, rules: int = RULES) -> Dataset:
    """Opens that other data, to score weights that trained under this version of the data rules."""
    data = config.data if config.eval.source is None else config.data.of_source(config.eval.source)
    return legacy.for_weights_of(rules, open_dataset(data, tokenizer, whole=config.eval.split == "all"))
