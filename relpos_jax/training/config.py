"""A run's configuration. The defaults are the quick study's."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from relpos_jax import options
from relpos_jax.data.config import DataConfig
from relpos_jax.data.dataset import Dataset
from relpos_jax.data.sources import NAMED
from relpos_jax.errors import RelposError, unknown
from relpos_jax.evaluation import protocols
from relpos_jax.evaluation.config import EvalConfig
from relpos_jax.mesh import MeshConfig
from relpos_jax.model.config import DEFAULT_SCHEME, ModelConfig
from relpos_jax.model.transformer import weight_shapes
from relpos_jax.options import Checked, Count, Natural, NonNegative, Positive, Rate, Rule, Seed, Share
from relpos_jax.training.settings import Settings, merge

# The options of a model that leave the meaning of its weights alone.
_CHANGEABLE = ("scheme", "window", "memory_length", "scale", "dtype", "backend", "remat", "scan_layers")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(Checked):
    """AdamW with a linear warm-up.

    Attributes:
        segments_per_step: A step adds up the gradients of this many consecutive segments.
        seed: Sets the initial weights, the dropout masks and where in the corpus the lanes start.
        schedule_steps: The length of the schedule. The default is the `steps` that the run began with.
        warmup: The share of the schedule spent rising to `learning_rate`.
        final_rate: The share of `learning_rate` at which the cosine ends and stays.
        weight_decay: Applies to the layers' matrices only, so that it is the same for every scheme.
        clip_norm: The largest global norm of the gradient.
        validate_every: Steps between scores on the first `validate_tokens` of the validation split. 0 is never.
        profile_steps: The first and the last step of a profiler trace.
    """

    steps: Annotated[int, Rule("from 1 to 2^31 - 1", lambda x: 0 < x < 2**31)] = 500
    batch_size: Count = 16
    segment_length: Count = 64
    segments_per_step: Count = 1
    seed: Seed = 0
    learning_rate: Positive = 1e-2
    schedule: Literal["cosine", "constant"] = "cosine"
    schedule_steps: Count | None = None
    warmup: Share = 0.05
    final_rate: Share = 0.1
    beta1: Rate = 0.9
    beta2: Rate = 0.99
    weight_decay: NonNegative = 0.0
    clip_norm: Positive | None = 1.0
    log_every: Count = 10
    validate_every: Natural = 500
    validate_tokens: Count = 8192
    checkpoint_every: Count = 1000
    keep_checkpoints: Annotated[int, Rule("at least 2", lambda x: x >= 2)] = 3
    tensorboard: bool = False
    profile_steps: (
        Annotated[tuple[Count, ...], Rule("[first, last]", lambda x: len(x) == 2 and x[0] <= x[1])] | None
    ) = None

    @property
    def step_length(self) -> int:
        """The tokens that a step reads from each lane."""
        return self.segment_length * self.segments_per_step


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig(Checked):
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
    eval: EvalConfig = dataclasses.field(default_factory=EvalConfig)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "RunConfig":
        """The config that `settings` describe, less any [study], which a single run has no use for."""
        for key in settings:
            if key not in (known := [*options.schema(cls), "study", "imports"]):
                raise unknown("key", key, known)
        own = {key: value for key, value in settings.items() if key != "study"}
        return options.build(cls, merge({"model": {"scheme": {"kind": DEFAULT_SCHEME}}}, own))

    def to_settings(self) -> Settings:
        return options.to_plain(self)

    @property
    def training_keys(self) -> int:
        """The most keys that a query sees in training."""
        keys = self.train.segment_length + self.model.memory_length
        return min(keys, self.model.window or keys)

    @property
    def training_length(self) -> int:
        """In the units of `eval.lengths`."""
        return self.data.task_length if self.data.task else self.training_keys

    @property
    def eval_lengths(self) -> tuple[int, ...]:
        return self.eval.lengths or tuple(self.training_length * times for times in (1, 4, 16))

    @property
    def eval_model(self) -> ModelConfig:
        """The model with the changes of `eval.model`."""
        for key in self.eval.model:
            if key not in options.schema(ModelConfig):
                raise unknown("key", key, options.schema(ModelConfig), "model.")
            if key not in _CHANGEABLE:
                raise RelposError(f"model.{key} cannot change after training. These can: {', '.join(_CHANGEABLE)}.")
        model = options.build(ModelConfig, merge(options.to_plain(self.model), self.eval.model), "model")
        if model.scheme.kind != self.model.scheme.kind:
            raise RelposError(f"model.scheme.kind cannot change after training, and it was {self.model.scheme.kind}.")
        if model.scheme != self.model.scheme and weight_shapes(model) != weight_shapes(self.model):
            raise RelposError(f"model.scheme: {self.eval.model['scheme']} would need other weights than the trained.")
        return model

    def fitted_to(self, dataset: Dataset) -> "RunConfig":
        """The config as it is saved: checked against the data, and with nothing left to a default that may move."""
        model, data, train, needed = self.model, self.data, self.train, dataset.tokenizer.vocab_size
        if model.vocab_size < needed:
            if model.vocab_size != ModelConfig.vocab_size:
                raise RelposError(f"model.vocab_size is {model.vocab_size}, but the tokenizer has {needed} ids.")
            model = dataclasses.replace(model, vocab_size=needed)
        if (limit := model.scheme.longest_segment(train.segment_length) or train.segment_length) < train.segment_length:
            raise RelposError(
                f"train.segment_length ({train.segment_length}) is over the scheme's max_length, {limit}."
            )
        if not data.task and data.source not in NAMED:
            data = dataclasses.replace(data, source=os.path.abspath(os.path.expanduser(data.source)))
        dataset.check_batches(train.batch_size, train.step_length)
        protocols.check(self.eval, dataset, self.eval_lengths)
        train = dataclasses.replace(train, schedule_steps=train.schedule_steps or train.steps)
        fitted = dataclasses.replace(self, model=model, data=data, train=train)
        _ = fitted.eval_model
        return fitted
