"""Evaluates one run folder."""

import dataclasses
import logging

from relpos_jax import options
from relpos_jax.data.dataset import Dataset, announce
from relpos_jax.errors import RelposError
from relpos_jax.evaluation import corpora
from relpos_jax.evaluation.evaluators import make_evaluator
from relpos_jax.evaluation.results import measure_run
from relpos_jax.mesh import MeshConfig
from relpos_jax.runs import code, hosts, kernel_checks, origins
from relpos_jax.runs.config import RunConfig
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.settings import Settings, merge
from relpos_jax.runs.stopping import Stop
from relpos_jax.tables import Row

log = logging.getLogger(__name__)


def evaluate(folder: RunFolder, settings: Settings) -> list[Row]:
    """Measures the run's checkpoint, with `settings` laid over its own. With `init_from`, it measures that model."""
    is_new = hosts.on_leader(lambda: "init_from" in settings and _has_no_training(folder))
    trained = _of_no_steps(folder, settings) if is_new else folder.read_config()
    config = _for_evaluation(trained, {"model": settings.get("model", {})} if is_new else settings)
    if config.origin and not config.train.steps:
        origins.check_fits(origins.open_origin(config.origin.source, config.origin.revision), config)

    if corpora.is_apart(config):
        dataset = corpora.open_apart(config, folder.tokenizer(config.data.tokenizer))
    else:
        dataset = folder.open_dataset(config)
        if "data" not in settings and config.train.steps:
            folder.check_corpus(config, dataset, advice="To score the run on that, set data.source yourself.")
    evaluator = make_evaluator(config, dataset)
    evaluator.check()
    if is_new:
        fitted = trained.fitted_to(dataset)
        hosts.on_leader(lambda: folder.write(fitted, dataset, 0, config.eval_model.backend))

    announce(dataset)
    kernel_checks.settle(check=False)
    if not config.train.steps or dataset.fingerprint != folder.fingerprint():
        trained_on = _training_data(folder, trained) if config.train.steps else None
        for warning in corpora.warnings_for(dataset, config.eval.split, trained_on):
            log.warning("%s", warning)
    if scope := evaluator.scope():
        log.info("%s", scope)

    changes = {}
    if config.with_absolute_source().data != trained.with_absolute_source().data:
        changes["data.source"] = config.data.source
    if folder.has_other_code(config):
        log.warning("The scheme's code has changed since %s trained. The rows' `changes` say so.", folder.path)
        changes["code"] = code.of_model(config.model)
    return measure_run(folder, evaluator, config.eval_model.kind, Stop(), reuse=False, changes=changes).rows


def _has_no_training(folder: RunFolder) -> bool:
    return not folder.config.exists() or not folder.read_config().train.steps


def _of_no_steps(folder: RunFolder, settings: Settings) -> RunConfig:
    """A run that is its origin as it is. Changes to the model are left to the evaluation, so its rows name them.

    Nothing is taken from an earlier call but the revision, since all the rows of a folder are of one model.
    """
    own = merge({key: value for key, value in settings.items() if key != "model"}, {"train": {"steps": 0}})
    earlier = folder.read_config().origin if folder.config.exists() else None
    config = origins.configure(own | {"origin": options.to_plain(earlier)})
    if earlier and config.origin and earlier.revision != config.origin.revision:
        raise RelposError(
            f"{folder.path} has the results of {earlier.source} at {earlier.revision}. Use another workdir."
        )
    return config


def _training_data(folder: RunFolder, trained: RunConfig) -> Dataset | None:
    try:
        dataset = folder.open_dataset(trained)
    except RelposError:
        return None
    return dataset if dataset.fingerprint == folder.fingerprint() else None


def _for_evaluation(trained: RunConfig, settings: Settings) -> RunConfig:
    """A changed option of the model is a change for this evaluation alone, so it moves under `eval.model`."""
    as_trained = options.to_plain(trained.model)
    given = options.convert(settings.get("model", {}), dict, "model")
    changes = {key: value for key, value in given.items() if key not in as_trained or value != as_trained[key]}
    others = {key: value for key, value in settings.items() if key != "model"}

    here = dataclasses.replace(trained, mesh=MeshConfig())  # The mesh that trained it may not exist here.
    config = here.updated(others).updated({"eval": {"model": changes}})
    if config.train != trained.train or config.data.tokenizer != trained.data.tokenizer:
        raise RelposError("The options under train, and data.tokenizer, cannot change at evaluation.")
    return config
