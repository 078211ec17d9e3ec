"""Most runs train their model. With `train.steps = 0`, a run only measures its base model. Each has a type here."""

import dataclasses
from typing import Any

import jax
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh
from jaxtyping import PyTree

from relpos_jax.arrays import Params
from relpos_jax.config.layering import Settings, merge
from relpos_jax.config.resolve import resolve
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.dataset import Dataset
from relpos_jax.data.tasks import Task
from relpos_jax.errors import RelposError
from relpos_jax.runs import history, weights
from relpos_jax.runs.base_models import BaseModel, base_model_of, of_a_run, open_base_model
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.history import History


@dataclasses.dataclass(frozen=True)
class Subject:
    """The run trains this model, so its weights are in the run's checkpoints."""

    config: RunConfig

    def fitted_to(self, dataset: Dataset) -> tuple[RunConfig, Dataset]:
        """Checks the config against the data. Returns the config to save, and the data in the order of training."""
        config, train = self.config, self.config.train
        dataset = config.in_training_order(dataset)
        limit = config.model.longest_segment(train.segment_length)
        if limit and limit < train.segment_length:
            raise RelposError(
                f"train.segment_length ({train.segment_length}) is over the scheme's max_length, {limit}."
            )
        dataset.check_batches(train.batch_size, train.step_length)
        if isinstance(dataset, Task):
            dataset.check_segments(config.model, train.segment_length, train.segments_per_step)
        schedule = {"schedule_steps": train.schedule_steps or train.steps}
        return config.fitted_to(dataset).replaced(train=schedule), dataset

    def weights(self, folder: RunFolder | None, mesh: Mesh) -> tuple[int, Params]:
        """Returns the step and the weights that `config.eval` asks for, fitted to `config.eval_model`."""
        assert folder is not None
        trained, model = self.config.model, self.config.eval_model
        step, params = folder.read_weights(trained, mesh, self.config.eval.checkpoint)
        if model.schemes != trained.schemes:
            by_name = flatten_dict(params, sep="/").items()
            params = weights.carry_over(by_name, trained, model, mesh, self.config.train.seed)
        return step, params

    def held(self, state: Any) -> PyTree[jax.ShapeDtypeStruct]:
        """Returns the part of a training state's shapes that the devices must hold."""
        return state

    def history(self, folder: RunFolder | None, dataset: Dataset | None = None) -> History:
        """Returns all that the weights were trained on. `dataset` is the run's own, if that is open."""
        return history.of_run(folder, self.config, dataset)

    def starts_prompts(self) -> bool:
        """Returns whether a prompt begins with the start token."""
        return True


class OnlyMeasured(Subject):
    """The run measures a base model as it came. Its folder holds settings and results, and no weights."""

    def _base(self) -> BaseModel:
        """The run has no checkpoints, so `eval.checkpoint` picks among those of its base model."""
        if self.config.eval.checkpoint == "newest":
            return base_model_of(self.config)
        if not ((origin := self.config.origin) and origin.is_a_run):
            name = self.config.init_from
            raise RelposError(f"eval.checkpoint = best needs a run's checkpoints, and {name} is no run.")
        return of_a_run(folder := RunFolder(origin.source), folder.best_step())

    def fitted_to(self, dataset: Dataset) -> tuple[RunConfig, Dataset]:
        return self.config.fitted_to(dataset), dataset

    def weights(self, folder: RunFolder | None, mesh: Mesh) -> tuple[int, Params]:
        return 0, weights.weights_to_measure(self._base(), self.config.eval_model, mesh)

    def held(self, state: Any) -> PyTree[jax.ShapeDtypeStruct]:
        model, shapes = self.config.eval_model, flatten_dict(state.params, sep="/")
        return [x.update(dtype=weights.measured_dtype(model, name, x.ndim)) for name, x in shapes.items()]

    def history(self, folder: RunFolder | None, dataset: Dataset | None = None) -> History:
        return history.of_base_model(self.config)

    def starts_prompts(self) -> bool:
        return self._base().starts_prompts(self.config.data.prime)


def subject_of(config: RunConfig) -> Subject:
    return Subject(config) if config.train.steps else OnlyMeasured(config)


def config_to_measure(settings: Settings) -> RunConfig:
    """Returns the config of a run that only measures the model that `init_from` names."""
    return resolve(merge(settings, {"train": {"steps": 0}}), open_base_model)


def is_only_measured(config: RunConfig) -> bool:
    return isinstance(subject_of(config), OnlyMeasured)
