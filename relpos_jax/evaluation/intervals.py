"""Means over a text, with intervals. Its documents count as independent, but not the tokens within one."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from relpos_jax.data.split import Split
from relpos_jax.evaluation.metrics import ByPosition, Mean
from relpos_jax.evaluation.protocols import Losses, places

MOST_UNITS = 200
_LEAST_DOCUMENTS, _BLOCKS = 10, 20


def independent_units(documents: np.ndarray) -> np.ndarray:
    """Maps each token, given the number of its document, to the group that counts as one sample."""
    numbers = np.cumsum(np.diff(documents, prepend=documents[:1]) != 0)
    return units_of(numbers, int(numbers[-1]) + 1, np.arange(len(documents)), len(documents))


def units_of(documents: np.ndarray, document_count: int, tokens: np.ndarray, token_count: int) -> np.ndarray:
    """A token's unit is its document or, of very many, its group of neighbours. Too few give way to 20 equal blocks."""
    if document_count < _LEAST_DOCUMENTS:
        return tokens * _BLOCKS // token_count
    return documents * min(document_count, MOST_UNITS) // document_count


class ByUnit(NamedTuple):
    """A mean, as each unit's part of its numerator and of its denominator."""

    sums: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, units: np.ndarray, values: np.ndarray, weights: np.ndarray | None = None) -> Self:
        is_used = np.bincount(units) > 0
        return cls(np.bincount(units, values)[is_used], np.bincount(units, weights)[is_used])

    @property
    def value(self) -> float:
        return float(self.sums.sum() / self.weights.sum())

    @property
    def margin(self) -> float | None:
        """Returns half the width of its 95% Student-t interval."""
        if (count := len(self.sums)) < 2:
            return None
        residuals = self.sums - self.value * self.weights
        error = math.sqrt(count / (count - 1) * np.square(residuals).sum()) / self.weights.sum()
        return float(special.stdtrit(count - 1, 0.975) * error)

    def mean(self, tokens: int) -> Mean:
        value, margin = self.value, self.margin
        return Mean(value, tokens) if margin is None else Mean(value, tokens, value - margin, value + margin)


def mean_over(units: np.ndarray, values: np.ndarray) -> Mean:
    return ByUnit.of(units, values).mean(len(values))


def share_of(are_right: np.ndarray, tokens: int) -> Mean:
    """Returns the share of problems that are right. Wilson's interval is not certain even where none or all are."""
    from scipy import stats  # It takes most of a second to import, and text does not need it.

    low, high = stats.binomtest(int(are_right.sum()), len(are_right)).proportion_ci(method="wilson")
    return Mean(float(are_right.mean()), tokens, float(low), float(high))


class Sums(NamedTuple):
    """A split's totals for each unit that has any tokens, and for each position in a window."""

    nats: np.ndarray
    tokens: np.ndarray
    bytes: np.ndarray
    by_position: ByPosition


def add_up(losses: Iterable[Losses], split: Split, length: int, stride: int | None) -> Sums:
    """Sums the losses in float64, and in memory that does not grow with the split. A stream has no `stride`."""
    by_unit, by_position = np.zeros((3, MOST_UNITS)), ByPosition(np.zeros(length), np.zeros(length, np.int64))
    for positions, nats in losses:
        documents = np.searchsorted(split.ends, positions, side="right")
        units = units_of(documents, len(split.ends), positions, len(split))
        widths = None if split.widths is None else split.widths[positions]
        by_unit += [np.bincount(units, each, MOST_UNITS) for each in (nats, None, widths)]
        before = np.minimum(places(split, positions, stride and length, stride), length - 1)
        np.add.at(by_position.nats, before, nats.astype(np.float64))
        np.add.at(by_position.counts, before, 1)
    if by_position.counts.sum() != len(split):
        raise AssertionError(
            f"Scored {by_position.counts.sum()} tokens of {len(split)}. This is a fault in relpos_jax."
        )
    nats, tokens, size = by_unit[:, by_unit[1] > 0]
    return Sums(nats, tokens, size, by_position)
