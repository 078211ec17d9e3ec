"""What a measurement gives."""

import dataclasses
from typing import NamedTuple

import numpy as np


class Metric(NamedTuple):
    """`name` is as results.csv has it. A metric that is a share lies between 0 and 1."""

    name: str
    higher_is_better: bool
    is_share: bool = False

    @property
    def label(self) -> str:
        return self.name.replace("_", " ")

    def cost(self, value: float) -> float:
        """`value`, or a difference of two, with the sign that makes lower better."""
        return -value if self.higher_is_better else value


BITS_PER_BYTE = Metric("bits_per_byte", higher_is_better=False)
PERPLEXITY = Metric("perplexity", higher_is_better=False)
EXACT_MATCH = Metric("exact_match", higher_is_better=True, is_share=True)


class ByPosition(NamedTuple):
    """Float64 sums and integer counts for each position within a window."""

    nats: np.ndarray
    counts: np.ndarray


@dataclasses.dataclass(frozen=True)
class Score:
    """`loss` is in nats for each token. `by_reach[d]` counts the scored tokens whose furthest key was d back."""

    values: dict[Metric, float]
    loss: float
    by_reach: np.ndarray
    by_position: ByPosition | None = None

    @property
    def tokens(self) -> int:
        return int(self.by_reach.sum())

    @property
    def longest_distance(self) -> int:
        return int(np.flatnonzero(self.by_reach)[-1])

    def share_past(self, keys: int) -> float:
        """Of the scored tokens, those that saw more than this many keys."""
        return float(self.by_reach[keys:].sum() / self.tokens)


class Gap(NamedTuple):
    """Stands for a measurement that would mean nothing, and says why."""

    reason: str
