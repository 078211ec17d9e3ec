"""The model that a run is about. Most runs train one. With `train.steps = 0`, a run only measures its base model."""

import dataclasses
from typing import Any

import jax
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh
from jaxtyping import PyTree

from relpos_jax.arrays import Params
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.dataset import Dataset
from relpos_jax.data.tasks import Task
from relpos_jax.errors import RelposError
from relpos_jax.runs import history, weights
from relpos_jax.runs.base_models import BaseModel, OfARun, base_model_of
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.history import History


@dataclasses.dataclass(frozen=True)
class Subject:
    """A model that the run trains, so that its weights are in the run's checkpoints."""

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
        return config.fitted_to(dataset).replaced(
            train={"schedule_steps": train.schedule_steps or train.steps}
        ), dataset

    def weights(self, folder: RunFolder, mesh: Mesh) -> tuple[int, Params]:
        """Returns the step and the weights that `config.eval` asks for, fitted to `config.eval_model`."""
        trained, model = self.config.model, self.config.eval_model
        step, params = folder.read_weights(trained, mesh, self.config.eval.checkpoint)
        if model.schemes != trained.schemes:
            params = weights.carry_over(
                flatten_dict(params, sep="/").items(), trained, model, mesh, self.config.train.seed
            )
        return step, params

    def held(self, state: Any) -> PyTree[jax.ShapeDtypeStruct]:
        """Returns the part of a training state's shapes that the devices must hold."""
        return state

    def history(self, folder: RunFolder | None, dataset: Dataset | None = None) -> History:
        """Returns all that the weights were trained on. `dataset` is the run's own, if that is open."""
        return history.of_run(folder, self.config, dataset)

    def starts_prompts(self) -> bool:
        """Whether a prompt begins with the start token."""
        return True


class OnlyMeasured(Subject):
    """A base model as it came. The run's folder holds settings and results, and no weights."""

    def _base(self) -> BaseModel:
        """The run has no checkpoints, so `eval.checkpoint` picks among those of its base model."""
        origin = self.config.origin
        if self.config.eval.checkpoint == "newest":
            return base_model_of(self.config)
        if not (origin and origin.is_a_run):
            raise RelposError(
                f"eval.checkpoint = best needs a run's checkpoints, and {self.config.init_from} is no run."
            )
        return OfARun(RunFolder(origin.source), None, best=True)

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


def is_only_measured(config: RunConfig) -> bool:
    return isinstance(subject_of(config), OnlyMeasured)
