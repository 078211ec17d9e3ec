"""Intervals and comparisons over seeds."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import special

BySeed = Mapping[int, float]
Name = TypeVar("Name")


class Estimate(NamedTuple):
    """A mean, and the half-width of its 95% Student-t interval, which one value does not have.

    `documents` is their number, if the interval is over those and not over seeds.
    """

    mean: float
    margin: float | None
    seeds: int
    documents: int = 0

    @property
    def separated(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.margin is not None and abs(self.mean) > self.margin

    @property
    def p_value(self) -> float | None:
        """Of the two-sided t-test that the mean is zero."""
        degrees = (self.documents or self.seeds) - 1
        if self.margin is None or degrees < 1:
            return None
        if self.margin == 0:
            return float(self.mean == 0)
        t = abs(self.mean) / self.margin * special.stdtrit(degrees, 0.975)
        return float(2 * special.stdtr(degrees, -t))


def estimate(values: BySeed) -> Estimate | None:
    x = np.array(list(values.values()), np.float64)
    if len(x) < 2:
        return Estimate(float(x[0]), None, 1) if len(x) else None
    return Estimate(
        float(x.mean()), float(special.stdtrit(len(x) - 1, 0.975) * x.std(ddof=1) / math.sqrt(len(x))), len(x)
    )


def paired_difference(a: BySeed, b: BySeed) -> Estimate | None:
    """a - b over the seeds that both have. A seed gives both the same batches and shared initial weights."""
    return estimate({seed: a[seed] - b[seed] for seed in a if seed in b})


def holm(p_values: Mapping[Name, float]) -> dict[Name, float]:
    """Holm's (1979) correction. The chance that any true null hypothesis comes out below a level is at most that."""
    corrected, floor = {}, 0.0
    for rank, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        floor = corrected[name] = min(max(floor, (len(p_values) - rank) * p_values[name]), 1.0)
    return corrected


def outlier(values: BySeed) -> int | None:
    """A seed further from the others' mean than 4 times their range, and than 5% of that mean or of 1."""
    for seed, value in values.items():
        others = [each for other, each in values.items() if other != seed]
        if len(others) > 1:
            mean = sum(others) / len(others)
            if abs(value - mean) > max(4 * (max(others) - min(others)), 0.05 * max(mean, 1)):
                return seed
    return None
