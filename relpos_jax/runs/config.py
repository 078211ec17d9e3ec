"""A run's settings as one typed value. Nothing past the door reads them in any other form."""

import dataclasses
import functools
import os
from collections.abc import Collection, Mapping
from typing import Self

from relpos_jax import bearings, options
from relpos_jax.bearings import FREE_AT_EVALUATION, Bearing
from relpos_jax.data.config import DataConfig
from relpos_jax.data.dataset import Dataset
from relpos_jax.data.sources import NAMED
from relpos_jax.data.tasks import TASKS
from relpos_jax.errors import RelposError, unknown
from relpos_jax.mesh import MeshConfig
from relpos_jax.model.config import DEFAULT_SCHEME, ModelConfig
from relpos_jax.model.weights import weight_shapes
from relpos_jax.options import Checked
from relpos_jax.runs.sections import EvalConfig, TrainConfig
from relpos_jax.runs.settings import Settings, flatten, merge


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig(Checked):
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
    eval: EvalConfig = dataclasses.field(default_factory=EvalConfig)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)

    @classmethod
    def from_settings(cls, settings: Mapping[str, object]) -> Self:
        """The config that `settings` describe, less any [study], which a single run has no use for."""
        known = [*options.schema(cls), "study", "imports"]
        for key in settings:
            if key not in known:
                raise unknown("key", key, known)
        own = {key: value for key, value in settings.items() if key != "study"}
        return options.build(cls, merge({"model": {"scheme": DEFAULT_SCHEME}}, own))

    def to_settings(self) -> Settings:
        return options.to_plain(self)

    def updated(self, settings: Mapping[str, object]) -> Self:
        """With a user's `settings` laid over it."""
        return self.from_settings(merge(self.to_settings(), settings))

    def replaced(self, **sections: Mapping[str, object]) -> Self:
        """With some fields replaced, as in `config.replaced(train={"seed": 1})`."""
        changed = {name: dataclasses.replace(getattr(self, name), **fields) for name, fields in sections.items()}
        return dataclasses.replace(self, **changed)

    def select(self, wanted: Collection[Bearing]) -> Settings:
        """The settings that have one of these bearings, by dotted key, in the types that JSON has."""
        sections = {name: bearings.select(getattr(self, name), wanted) for name in options.schema(type(self))}
        return flatten(options.to_plain(sections))

    @property
    def training_keys(self) -> int:
        """The most keys that a query sees in training."""
        available = self.train.segment_length + self.model.memory_length
        return min(available, self.model.window or available)

    @property
    def most_keys_in_training(self) -> int:
        """`training_keys`, unless a task's problems are all shorter."""
        if self.data.task not in TASKS:
            return self.training_keys
        return min(self.training_keys, TASKS[self.data.task].longest(self.data.task_length))

    @property
    def training_length(self) -> int:
        """In the units of `eval.lengths`."""
        return self.data.task_length if self.data.task else self.training_keys

    @property
    def eval_lengths(self) -> tuple[int, ...]:
        return self.eval.lengths or tuple(self.training_length * times for times in (1, 4, 16))

    @functools.cached_property
    def eval_model(self) -> ModelConfig:
        """The model with the changes of `eval.model`."""
        if not self.eval.model:
            return self.model
        free = bearings.select(self.model, FREE_AT_EVALUATION)
        for key in self.eval.model:
            if key not in options.schema(ModelConfig):
                raise unknown("key", key, options.schema(ModelConfig), "model.")
            if key not in free:
                raise RelposError(f"model.{key} cannot change after training. These can: {', '.join(free)}.")
        trained, model = self.model, self.updated({"model": self.eval.model}).model
        if model.scheme.kind != trained.scheme.kind:
            raise RelposError(f"model.scheme.kind cannot change after training, and it was {trained.scheme.kind}.")
        if model.scheme != trained.scheme and weight_shapes(model) != weight_shapes(trained):
            raise RelposError(f"model.scheme: {self.eval.model['scheme']} would need other weights than the trained.")
        return model

    def at_training_length(self) -> Self:
        """The config that scores the validation split the way that the model was trained."""
        cuts_problems = self.data.task and self.train.segments_per_step > 1
        as_trained: Settings = {
            "protocols": ("memory" if self.model.memory_length or cuts_problems else "chunked",),
            "lengths": (self.training_length,),
            "split": "validation",
            "source": None,
            "segment_length": None,
            "model": {},
        }
        return self.replaced(eval=as_trained)

    def fitted_to(self, dataset: Dataset) -> Self:
        """The config as it is saved: checked against the data, and with nothing left to a default that may move."""
        vocab_size, needed = self.model.vocab_size, dataset.tokenizer.vocab_size
        if vocab_size < needed and vocab_size != ModelConfig.vocab_size:
            raise RelposError(f"model.vocab_size is {vocab_size}, but the tokenizer has {needed} ids.")
        segment_length = self.train.segment_length
        limit = self.model.scheme.longest_segment(segment_length)
        if limit and limit < segment_length:
            raise RelposError(f"train.segment_length ({segment_length}) is over the scheme's max_length, {limit}.")
        dataset.check_batches(self.train.batch_size, self.train.step_length)
        return self.with_absolute_source().replaced(
            model={"vocab_size": max(vocab_size, needed)},
            train={"schedule_steps": self.train.schedule_steps or self.train.steps},
        )

    def with_absolute_source(self) -> Self:
        measured = self.eval.source and _absolute(self.eval.source)
        return self.replaced(data={"source": _absolute(self.data.source)}, eval={"source": measured})


def _absolute(source: str) -> str:
    if source in NAMED or source.startswith("task:") or "://" in source:
        return source
    return os.path.abspath(os.path.expanduser(source))
