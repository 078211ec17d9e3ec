"""Holds a run's settings as one typed value. [model], [data] and [mesh] are defined beside the code that they set."""

import dataclasses
import functools
import os
from collections.abc import Collection, Mapping
from typing import Annotated, Literal, Self

import jax

from relpos_jax import options, scopes
from relpos_jax.config import layering
from relpos_jax.config.layering import Settings, flatten, merge
from relpos_jax.config.lengths import TrainedLengths
from relpos_jax.data.config import DataConfig, task_in
from relpos_jax.data.dataset import Dataset, check_vocabulary, default_task_length
from relpos_jax.data.mixture import Mixture
from relpos_jax.data.sources import NAMED
from relpos_jax.data.tasks import Task
from relpos_jax.data.tasks.registry import is_in_haystack
from relpos_jax.distributed import MeshConfig
from relpos_jax.errors import RelposError, unknown
from relpos_jax.model.architectures import language_model
from relpos_jax.model.config import DEFAULT_SCHEME, ModelConfig
from relpos_jax.model.memory import Memory
from relpos_jax.model.weights import weight_shapes
from relpos_jax.optimizers import OptimizerConfig
from relpos_jax.options import (
    DISTINCT,
    NOT_EMPTY,
    Checked,
    Count,
    Natural,
    NonNegative,
    Positive,
    Rate,
    Rule,
    Seed,
    Share,
)
from relpos_jax.schemes.base import Scheme
from relpos_jax.scopes import FREE_AT_EVALUATION, Scope, made_setting, setting

Protocol = Literal["chunked", "sliding", "memory", "context"]
Checkpoint = Literal["newest", "best"]
Protocols = Annotated[tuple[Protocol, ...], DISTINCT]
Lengths = Annotated[tuple[Count, ...], NOT_EMPTY, DISTINCT]
Steps = Annotated[int, Rule("from 0 to 2^31 - 1", lambda x: 0 <= x < 2**31)]
TwoOrMore = Annotated[int, Rule("at least 2", lambda x: x >= 2)]
Project = Annotated[str, Rule("a project, or entity/project", lambda x: x.count("/") < 2 and all(x.split("/")))]
FirstAndLast = Annotated[tuple[Count, ...], Rule("[first, last]", lambda x: len(x) == 2 and x[0] <= x[1])]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaseModelRecord(Checked):
    """Records what `init_from` named when the run was made. Users do not set it.

    Attributes:
        revision: A commit on the hub, a digest of a folder's files, or a run's step and checksums.
    """

    source: str
    revision: str
    lengths: TrainedLengths

    @property
    def is_a_run(self) -> bool:
        return self.revision.startswith("step-")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(Checked):
    """These settings choose the batches, the optimizer and its schedule, and what is logged and saved.

    Attributes:
        steps: 0 takes the weights of `init_from` as they are.
        segments_per_step: A step adds up the gradients of this many consecutive segments.
        seed: Sets the initial weights, the dropout masks and the order of the data.
        schedule_steps: The length of the schedule. The default is the `steps` that the run began with.
        warmup: The share of the schedule spent rising to `learning_rate`.
        schedule: What follows the warm-up. "wsd" stays at `learning_rate`, and then falls in a straight line.
        decay: The share of the schedule over which "wsd" falls.
        final_rate: The share of `learning_rate` at which a falling schedule ends and stays.
        weight_decay: Applies to the layers' matrices only, so that it is the same for every scheme.
        clip_norm: The largest global norm of the gradient.
        validate_every: Steps between scores on the first `validate_tokens` of the validation split. 0 is never.
        wandb: The Weights & Biases project to log to, as "project" or "entity/project".
        profile_steps: The first and the last step of a profiler trace.
        deterministic: Compile the step in XLA's deterministic mode, so that on a GPU too a run repeats bit for bit.
    """

    steps: Steps = setting(500, Scope.LATER_STEPS)
    batch_size: Count = setting(16, Scope.WEIGHTS)
    segment_length: Count = setting(64, Scope.WEIGHTS)
    segments_per_step: Count = setting(1, Scope.WEIGHTS)
    seed: Seed = setting(0, Scope.WEIGHTS)
    learning_rate: Positive = setting(1e-2, Scope.LATER_STEPS)
    optimizer: OptimizerConfig = setting(OptimizerConfig(), Scope.WEIGHTS)
    schedule: Literal["cosine", "linear", "wsd", "constant"] = setting("cosine", Scope.LATER_STEPS)
    schedule_steps: Count | None = setting(None, Scope.LATER_STEPS)
    warmup: Share = setting(0.05, Scope.LATER_STEPS)
    decay: Share = setting(0.2, Scope.LATER_STEPS)
    final_rate: Share = setting(0.1, Scope.LATER_STEPS)
    beta1: Rate = setting(0.9, Scope.LATER_STEPS)
    beta2: Rate = setting(0.99, Scope.LATER_STEPS)
    weight_decay: NonNegative = setting(0.0, Scope.LATER_STEPS)
    clip_norm: Positive | None = setting(1.0, Scope.LATER_STEPS)
    log_every: Count = setting(10, Scope.SPEED)
    validate_every: Natural = setting(500, Scope.SPEED)
    validate_tokens: Count = setting(8192, Scope.SPEED)
    checkpoint_every: Count = setting(1000, Scope.SPEED)
    keep_checkpoints: TwoOrMore = setting(3, Scope.SPEED)
    tensorboard: bool = setting(False, Scope.SPEED)
    wandb: Project | None = setting(None, Scope.SPEED)
    profile_steps: FirstAndLast | None = setting(None, Scope.SPEED)
    deterministic: bool = setting(False, Scope.SPEED)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decay != TrainConfig.decay and self.schedule != "wsd":
            raise RelposError('decay has no effect unless schedule is "wsd".')
        if self.schedule == "wsd" and self.warmup + self.decay > 1:
            raise RelposError(f"warmup ({self.warmup:g}) and decay ({self.decay:g}) add up to more than the schedule.")

    @property
    def step_length(self) -> int:
        """A step reads this many tokens from each row."""
        return self.segment_length * self.segments_per_step


@dataclasses.dataclass(frozen=True, kw_only=True)
class HarnessConfig(Checked):
    """These settings choose the tasks of lm-evaluation-harness to score.

    Attributes:
        tasks: Each is the name of a task or a group, or the path of a .yaml file.
        lengths: The lengths of the prompts, for tasks that make them to order, as RULER's do. The default is 4,096.
        limit: The most problems of each task and length.
        num_fewshot: The default is each task's own.
    """

    tasks: Annotated[tuple[str, ...], NOT_EMPTY, DISTINCT]
    lengths: Lengths | None = None
    limit: Count | None = None
    num_fewshot: Natural | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig(Checked):
    """These settings say what to measure.

    Attributes:
        lengths: The most keys that a query sees or, in a task, the size of the problems. The default
            is 1, 4 and 16 times the training length, as far as the text and the device's memory reach.
        split: "all" is the whole source. That is the default for a `source` with no splits of its own.
        source: Another corpus or task to measure on, read with the options under `data`.
        max_tokens: Score only this many tokens from the start of the split.
        problems: How many problems of each size a task is scored on.
        batch_size: It changes only the speed.
        stride: How far `sliding` moves its window. The default is half the length.
        segment_length: The segment of `memory`. The default is the training segment, or a longer one
            where that changes only the speed.
        model: Options of the model that are changed for the evaluation, such as `scheme.clamp_len`.
        checkpoint: "best" is the one with the lowest validation loss. Training then keeps it.
        short_length: The context that the protocol `context` compares with. The default is the least of `lengths`.
        key_tokens_from: The model that picks the key tokens, named as `init_from` is. The default is the one measured.
        score_trained_text: Score the whole split, as published numbers do, even where it repeats the training text.
    """

    protocols: Protocols = setting(("chunked", "memory"), Scope.MEASUREMENT)
    lengths: Lengths | None = setting(None, Scope.MEASUREMENT)
    split: Literal["train", "validation", "test", "all"] = setting("test", Scope.MEASUREMENT)
    max_tokens: Count | None = setting(None, Scope.MEASUREMENT)
    problems: Count = setting(256, Scope.MEASUREMENT)
    batch_size: Count | None = setting(None, Scope.SPEED)
    stride: Count | None = setting(None, Scope.MEASUREMENT)
    segment_length: Count | None = setting(None, Scope.MEASUREMENT)
    source: str | None = setting(None, Scope.MEASUREMENT)
    model: Settings = made_setting(dict, Scope.MEASUREMENT)
    checkpoint: Checkpoint = setting("newest", Scope.MEASUREMENT)
    short_length: Count | None = setting(None, Scope.MEASUREMENT)
    key_tokens_from: str | None = setting(None, Scope.MEASUREMENT)
    score_trained_text: bool = setting(False, Scope.MEASUREMENT)
    harness: HarnessConfig | None = setting(None, Scope.MEASUREMENT)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.protocols or self.harness):
            raise RelposError("protocols must be a list of at least one item, unless there are harness.tasks.")


SECTIONS = ("model", "data", "train", "eval", "mesh")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig(Checked):
    """Holds every setting of a run, and three records that users do not set.

    Attributes:
        origin: What `init_from` named when the run was made.
        recorded_lengths: The lengths that training reaches on the run's data.
        given: The settings that the user gave, before any default was filled in.
    """

    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
    eval: EvalConfig = dataclasses.field(default_factory=EvalConfig)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    init_from: str | None = None
    origin: BaseModelRecord | None = None
    recorded_lengths: TrainedLengths | None = None
    given: Settings = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.init_from != (self.origin and self.origin.source):
            raise RelposError("init_from cannot be set or changed here. It starts a run in a new folder.")
        if self.origin is None and not self.train.steps:
            raise RelposError("train.steps must be from 1 to 2^31 - 1, not 0, unless init_from gives the weights.")
        if self.data.random_windows and self.model.memory_length:
            raise RelposError("data.random_windows leaves no earlier text for model.memory_length to remember.")

    @classmethod
    def from_settings(cls, settings: Mapping[str, object]) -> Self:
        """Builds a config from settings that are resolved already, as a run's are. A user's go through `resolve`."""
        known = [*SECTIONS, "init_from", "study", "imports"]
        for key in settings:
            if key not in (*known, "origin", "recorded_lengths"):
                raise unknown("key", key, known)
        own = {key: value for key, value in settings.items() if key != "study"}
        task_length = default_task_length(flatten(own).get("data.source"))
        defaults = {"model": {"scheme": DEFAULT_SCHEME}, "data": {"task_length": task_length}}
        return options.build(cls, merge(defaults, own))

    def to_settings(self) -> Settings:
        return {key: value for key, value in options.to_plain(self).items() if key != "given"}

    def replaced(self, **sections: Mapping[str, object]) -> Self:
        """Returns a copy with some fields replaced, as in `config.replaced(train={"seed": 1})`."""
        changed = {name: dataclasses.replace(getattr(self, name), **fields) for name, fields in sections.items()}
        return dataclasses.replace(self, **changed)

    def select(self, wanted: Collection[Scope]) -> Settings:
        """Returns the settings that have one of these scopes, by dotted key, in the types that JSON has."""
        sections = {name: scopes.select(getattr(self, name), wanted) for name in SECTIONS}
        selected = flatten(options.to_plain(sections))
        if layers := selected.get("model.layers"):  # Each option gets a key, so that a new one renames no run.
            selected |= {"model.layers": len(layers)} | flatten(dict(enumerate(layers)), "model.layers.")
        if self.origin and Scope.WEIGHTS in wanted:  # A base model is known by its contents, not by its path.
            selected["init_from"] = self.origin.revision
        return selected

    @functools.cached_property
    def trained_lengths(self) -> TrainedLengths:
        """Until the run has met its data, its documents are taken to be long enough."""
        return self.recorded_lengths or self._lengths_on(None)

    def _lengths_on(self, dataset: Dataset | None) -> TrainedLengths:
        train, lengths = self.train, self.origin.lengths if self.origin else TrainedLengths()
        if not train.steps:
            return lengths.within(self.model)
        longest = dataset.longest_in_training if dataset and not isinstance(dataset, Mixture) else None
        if isinstance(dataset, Mixture):
            shape = train.batch_size, train.step_length, train.segment_length
            longest = dataset.most_keys(train.steps, *shape, self.model.memory_length)
        own = TrainedLengths.of_training(self.model, train.segment_length, longest)
        sizes = {self.data.task: self.data.task_length} if self.data.task else {}
        return lengths.joined(dataclasses.replace(own, task_sizes=sizes)).within(self.model)

    def with_lengths_on(self, dataset: Dataset) -> Self:
        return dataclasses.replace(self, recorded_lengths=self._lengths_on(dataset))

    @property
    def measured_task(self) -> str | None:
        return task_in(self.eval.source or self.data.source)

    @property
    def training_length(self) -> int:
        """This length is in the units of `eval.lengths`. For a task that was not trained on, it is a default."""
        task, lengths = self.measured_task, self.trained_lengths
        if task in lengths.task_sizes:
            return lengths.task_sizes[task]
        return self.data.task_length if task and self.data.task and not is_in_haystack(task) else lengths.keys

    @functools.cached_property
    def eval_model(self) -> ModelConfig:
        """Evaluation uses this model, which has the changes of `eval.model`."""
        if not self.eval.model:
            return self.model
        trained = self.model
        model = options.build(ModelConfig, layering.lay_over(options.to_plain(trained), self.eval.model), "model")
        if not self.train.steps:
            return model  # Its weights are yet to be fitted to it.
        free = scopes.select(self.model, FREE_AT_EVALUATION)
        for key in self.eval.model:
            if key not in free and getattr(model, key) != getattr(trained, key):
                raise RelposError(f"model.{key} cannot change after training. These can: {', '.join(free)}.")
        if not all(takes_over(new, old) for _, new, old in paired_schemes(model, trained)):
            raise RelposError(f"model.scheme.kind cannot change after training, and it was {trained.kind}.")
        if model.schemes != trained.schemes and weight_shapes(model) != weight_shapes(trained):
            raise RelposError(f"The change {self.eval.model} needs other weights than the model has trained.")
        return model

    def as_trained(self) -> Self:
        """Returns the config that scores the validation split the way that this run trains."""
        own = TrainedLengths.of_training(self.model, self.train.segment_length, None)
        cuts_problems = self.data.task and self.train.segments_per_step > 1
        streams = self.model.memory_length or cuts_problems
        as_trained: Settings = {
            "protocols": ("memory" if streams else "chunked",),
            "lengths": (self.data.task_length if self.data.task else min(own.keys, self.trained_lengths.keys),),
            "split": "validation",
            "source": None,
            "segment_length": None,
            "model": {"memory_length": self.model.memory_length} if streams and self.data.task else {},
        }
        return self.replaced(eval=as_trained)

    def in_training_order(self, dataset: Dataset) -> Dataset:
        """Returns the dataset as this run reads it. Only a model that remembers the step before needs to read on.

        Reading on makes consecutive batches alike, which slows learning, so any other model gets shuffled windows.
        """
        if isinstance(dataset, Task) or not self.data.shuffle or _has_state(self.model):
            return dataset
        return dataset.in_shuffled_windows()

    def fitted_to(self, dataset: Dataset) -> Self:
        """Returns the config with all that follows from the data: the vocabulary, the lengths and absolute paths."""
        vocab_size = self.model.vocab_size
        if vocab_size == ModelConfig.vocab_size and not self.origin:
            vocab_size = max(vocab_size, dataset.tokenizer.vocab_size)
        check_vocabulary(dataset, vocab_size)
        return self.with_absolute_source().with_lengths_on(dataset).replaced(model={"vocab_size": vocab_size})

    def with_absolute_source(self) -> Self:
        measured = self.eval.source and _absolute(self.eval.source)
        data = {"source": _absolute(self.data.source), "haystack": _absolute(self.data.haystack)}
        mixture = self.data.mixture and [(_absolute(source), share) for source, share in self.data.mixture]
        return self.replaced(data=data | {"mixture": mixture}, eval={"source": measured})

    def by_source(self) -> list[Self]:
        """Returns a config for each source that is scored on its own, as those of a mixture are."""
        if self.data.mixture is None or self.eval.source is not None:
            return [self]
        first, *others = (self.replaced(eval={"source": source}) for source in self.data.sources)
        return [first, *(each.replaced(eval={"harness": None}) for each in others if self.eval.protocols)]


def _has_state(model: ModelConfig) -> bool:
    """Returns whether the model carries anything between segments. A user's may, whatever its `memory_length`."""
    state = jax.eval_shape(functools.partial(language_model(model).init_memory, 1))
    leaves = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, Memory))
    return any((each.inputs if isinstance(each, Memory) else each).size for each in leaves)


def paired_schemes(model: ModelConfig, trained: ModelConfig) -> list[tuple[int, Scheme, Scheme]]:
    """Lists each layer with its scheme in `model` and in `trained`. Layer -1 stands for the embeddings."""
    pairs = [(i, model.layer(i).scheme, trained.layer(i).scheme) for i in range(model.num_layers)]
    return pairs if model.is_relative and trained.is_relative else [*pairs, (-1, model.scheme, trained.scheme)]


def takes_over(new: Scheme, old: Scheme) -> bool:
    """Returns whether the weights of `old` mean the same to `new`. A name that they share does not show it."""
    return type(new) is type(old) or new.stands_in_for == old.kind


def _absolute(source: str) -> str:
    if source in NAMED or source.startswith("task:") or "://" in source:
        return source
    return os.path.abspath(os.path.expanduser(source))
