"""The options under [train] and [eval]. The defaults are the quick study's."""

import dataclasses
from typing import Annotated, Literal

from relpos_jax.bearings import Bearing, made_setting, setting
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
from relpos_jax.runs.lengths import TrainedLengths
from relpos_jax.runs.settings import Settings

Protocol = Literal["chunked", "sliding", "memory", "context"]
Checkpoint = Literal["newest", "best"]
Protocols = Annotated[tuple[Protocol, ...], NOT_EMPTY, DISTINCT]
Lengths = Annotated[tuple[Count, ...], NOT_EMPTY, DISTINCT]
Steps = Annotated[int, Rule("from 0 to 2^31 - 1", lambda x: 0 <= x < 2**31)]
TwoOrMore = Annotated[int, Rule("at least 2", lambda x: x >= 2)]
FirstAndLast = Annotated[tuple[Count, ...], Rule("[first, last]", lambda x: len(x) == 2 and x[0] <= x[1])]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OriginRecord(Checked):
    """What `init_from` named when the run was made. Users do not set it.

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
    """AdamW with a linear warm-up.

    Attributes:
        steps: 0 takes the weights of `init_from` as they are.
        segments_per_step: A step adds up the gradients of this many consecutive segments.
        seed: Sets the initial weights, the dropout masks and the order of the data.
        schedule_steps: The length of the schedule. The default is the `steps` that the run began with.
        warmup: The share of the schedule spent rising to `learning_rate`.
        final_rate: The share of `learning_rate` at which the cosine ends and stays.
        weight_decay: Applies to the layers' matrices only, so that it is the same for every scheme.
        clip_norm: The largest global norm of the gradient.
        validate_every: Steps between scores on the first `validate_tokens` of the validation split. 0 is never.
        profile_steps: The first and the last step of a profiler trace.
        deterministic: Compile the step in XLA's deterministic mode, so that on a GPU too a run repeats bit for bit.
    """

    steps: Steps = setting(500, Bearing.LATER_STEPS)
    batch_size: Count = setting(16, Bearing.WEIGHTS)
    segment_length: Count = setting(64, Bearing.WEIGHTS)
    segments_per_step: Count = setting(1, Bearing.WEIGHTS)
    seed: Seed = setting(0, Bearing.WEIGHTS)
    learning_rate: Positive = setting(1e-2, Bearing.LATER_STEPS)
    schedule: Literal["cosine", "constant"] = setting("cosine", Bearing.LATER_STEPS)
    schedule_steps: Count | None = setting(None, Bearing.LATER_STEPS)
    warmup: Share = setting(0.05, Bearing.LATER_STEPS)
    final_rate: Share = setting(0.1, Bearing.LATER_STEPS)
    beta1: Rate = setting(0.9, Bearing.LATER_STEPS)
    beta2: Rate = setting(0.99, Bearing.LATER_STEPS)
    weight_decay: NonNegative = setting(0.0, Bearing.LATER_STEPS)
    clip_norm: Positive | None = setting(1.0, Bearing.LATER_STEPS)
    log_every: Count = setting(10, Bearing.SPEED)
    validate_every: Natural = setting(500, Bearing.SPEED)
    validate_tokens: Count = setting(8192, Bearing.SPEED)
    checkpoint_every: Count = setting(1000, Bearing.SPEED)
    keep_checkpoints: TwoOrMore = setting(3, Bearing.SPEED)
    tensorboard: bool = setting(False, Bearing.SPEED)
    profile_steps: FirstAndLast | None = setting(None, Bearing.SPEED)
    deterministic: bool = setting(False, Bearing.SPEED)

    @property
    def step_length(self) -> int:
        """The tokens that a step reads from each lane."""
        return self.segment_length * self.segments_per_step


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig(Checked):
    """What to measure.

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
    """

    protocols: Protocols = setting(("chunked", "memory"), Bearing.MEASUREMENT)
    lengths: Lengths | None = setting(None, Bearing.MEASUREMENT)
    split: Literal["train", "validation", "test", "all"] = setting("test", Bearing.MEASUREMENT)
    max_tokens: Count | None = setting(None, Bearing.MEASUREMENT)
    problems: Count = setting(256, Bearing.MEASUREMENT)
    batch_size: Count | None = setting(None, Bearing.SPEED)
    stride: Count | None = setting(None, Bearing.MEASUREMENT)
    segment_length: Count | None = setting(None, Bearing.MEASUREMENT)
    source: str | None = setting(None, Bearing.MEASUREMENT)
    model: Settings = made_setting(dict, Bearing.MEASUREMENT)
    checkpoint: Checkpoint = setting("newest", Bearing.MEASUREMENT)
    short_length: Count | None = setting(None, Bearing.MEASUREMENT)
    key_tokens_from: str | None = setting(None, Bearing.MEASUREMENT)
