"""The options under [eval]."""

import dataclasses
from typing import Annotated, Any, Literal

from relpos_jax.options import DISTINCT, NOT_EMPTY, Checked, Count

Protocol = Literal["chunked", "sliding", "memory"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig(Checked):
    """What to measure.

    Attributes:
        lengths: The most keys that a query sees or, in a task, the size of the problems. The default
            is 1, 4 and 16 times the training length.
        max_tokens: Score only this many tokens from the start of the split. "none" scores them all.
        problems: How many problems of each size a task is scored on.
        batch_size: It changes only the speed.
        stride: How far `sliding` moves its window. The default is half the length.
        segment_length: The segment of `memory`. The default is the training segment, or a longer one
            where that changes only the speed.
        model: Options of the model that are changed for the evaluation, such as `scheme.clamp_len`.
    """

    protocols: Annotated[tuple[Protocol, ...], NOT_EMPTY, DISTINCT] = ("chunked", "memory")
    lengths: Annotated[tuple[Count, ...], NOT_EMPTY, DISTINCT] | None = None
    split: Literal["train", "validation", "test"] = "test"
    max_tokens: Count | None = 32768
    problems: Count = 256
    batch_size: Count | None = None
    stride: Count | None = None
    segment_length: Count | None = None
    model: dict[str, Any] = dataclasses.field(default_factory=dict)
