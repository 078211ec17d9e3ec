"""What a measurement gives."""

import dataclasses
import math
from collections.abc import Callable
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
        """Returns `value`, or a difference of two, with the sign that makes lower better."""
        return -value if self.higher_is_better else value


BITS_PER_BYTE = Metric("bits_per_byte", higher_is_better=False)
PERPLEXITY = Metric("perplexity", higher_is_better=False)
EXACT_MATCH = Metric("exact_match", higher_is_better=True, is_share=True)
TOKEN_ACCURACY = Metric("token_accuracy", higher_is_better=True, is_share=True)

# The gains are in bits for each token. The perplexity is LongPPL.
CONTEXT_GAIN = Metric("context_gain", higher_is_better=True)
KEY_TOKEN_GAIN = Metric("key_token_gain", higher_is_better=True)
KEY_TOKEN_PERPLEXITY = Metric("key_token_perplexity", higher_is_better=False)
OF_CONTEXT = (CONTEXT_GAIN, KEY_TOKEN_GAIN, KEY_TOKEN_PERPLEXITY)

# Those that tables show, by name.
TABULATED = {each.name: each for each in (BITS_PER_BYTE, EXACT_MATCH, TOKEN_ACCURACY, CONTEXT_GAIN, KEY_TOKEN_GAIN)}


def at_depth(percent: int) -> Metric:
    return EXACT_MATCH._replace(name=f"exact_match_at_depth_{percent}")


def perplexity(nats: float) -> float:
    return math.inf if nats > 700 else math.exp(nats)


class Missing(NamedTuple):
    """Stands for a measurement that would mean nothing, and says why."""

    reason: str


class Mean(NamedTuple):
    """A value over some of the scored tokens, with its 95% interval if it has one."""

    value: float
    tokens: int
    low: float | None = None
    high: float | None = None

    def mapped(self, rising: Callable[[float], float]) -> "Mean":
        low, high = (None if end is None else rising(end) for end in (self.low, self.high))
        return Mean(rising(self.value), self.tokens, low, high)


class ByPosition(NamedTuple):
    """Float64 sums and integer counts for each position within a window."""

    nats: np.ndarray
    counts: np.ndarray


@dataclasses.dataclass(frozen=True)
class Score:
    """The result of one measurement.

    Attributes:
        loss: The mean loss of a token, in nats.
        by_reach: At d, how many of the scored tokens had their furthest key d back.
        by_unit: The headline's sums and weights in each document, by which two models are paired.
    """

    means: dict[Metric, Mean | Missing]
    loss: float
    by_reach: np.ndarray
    by_position: ByPosition | None = None
    by_unit: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def tokens(self) -> int:
        return int(self.by_reach.sum())

    @property
    def longest_distance(self) -> int:
        return int(np.flatnonzero(self.by_reach)[-1])

    def share_past(self, keys: int) -> float:
        """Returns the share of the scored tokens that saw more than this many keys."""
        return float(self.by_reach[keys:].sum() / self.tokens)
