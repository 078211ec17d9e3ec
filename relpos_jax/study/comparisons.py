"""Every pair of variants at one length, corrected for how many pairs there are."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from relpos_jax.study.answers import Answer, Rank
from relpos_jax.study.statistics import Estimate, holm
from relpos_jax.study.summary import Table, interval_row, verdict
from relpos_jax.tables import Row

_LEVEL = 0.05


class Comparison(NamedTuple):
    """A pair is not ranked past the training length if a run of either never learned. Then it has no `corrected_p`."""

    difference: Estimate
    is_ranked: bool
    corrected_p: float | None

    @property
    def survives(self) -> bool:
        return self.corrected_p is not None and self.corrected_p < _LEVEL

    @property
    def verdict(self) -> str:
        if not self.is_ranked:
            return "not ranked"
        if self.difference.separated and not self.survives:
            return "not separated"
        return verdict(self.difference)


def ranked(table: Table, length: int, answers: Mapping[str, Answer]) -> list[str]:
    return [variant for variant in table.values if answers[variant].is_ranked_at(length)]


def compare(table: Table, length: int, answers: Mapping[str, Answer]) -> dict[tuple[str, str], Comparison]:
    """Each variant minus each later one."""
    pairs = itertools.combinations(table.values, 2)
    differences = {pair: each for pair in pairs if (each := table.difference(*pair, length))}
    in_the_family = set(itertools.combinations(ranked(table, length, answers), 2))
    p_values = {pair: each.p_value for pair, each in differences.items() if pair in in_the_family}
    corrected = holm({pair: p for pair, p in p_values.items() if p is not None})
    return {pair: Comparison(each, pair in in_the_family, corrected.get(pair)) for pair, each in differences.items()}


def ranks(table: Table, answers: Mapping[str, Answer]) -> dict[int, dict[str, Rank]]:
    """At each length, of the variants that the data tell from at least one other."""
    return {length: _ranks_at(table, length, answers) for length in table.lengths}


def _ranks_at(table: Table, length: int, answers: Mapping[str, Answer]) -> dict[str, Rank]:
    among = [variant for variant in ranked(table, length, answers) if table.estimate(variant, length)]
    separated = [
        (a, b) if table.metric.cost(each.difference.mean) < 0 else (b, a)
        for (a, b), each in compare(table, length, answers).items()
        if each.survives
    ]
    better, worse = ([pair[side] for pair in separated] for side in (0, 1))
    return {each: Rank(1 + worse.count(each), len(among) - better.count(each)) for each in {*better, *worse}}


def summary_rows(tables: Sequence[Table], answers: Mapping[str, Answer]) -> Iterator[Row]:
    for table in tables:
        by_length = ranks(table, answers)
        for variant, length in itertools.product(table.values, table.lengths):
            row = interval_row(table, length, table.estimate(variant, length), variant=variant)
            rank = by_length[length].get(variant)
            yield row | ({"rank": rank.exact, "best_rank": rank.best, "worst_rank": rank.worst} if rank else {})


def difference_rows(tables: Sequence[Table], answers: Mapping[str, Answer]) -> Iterator[Row]:
    """`verdict` is by the pair's own interval, and `holm_verdict` after the correction."""
    for table in tables:
        by_length = {length: compare(table, length, answers) for length in table.lengths}
        for (a, b), length in itertools.product(itertools.combinations(table.values, 2), table.lengths):
            if each := by_length[length].get((a, b)):
                row = interval_row(table, length, each.difference, variant=a, minus=b)
                row |= {"verdict": verdict(each.difference), "p": each.difference.p_value}
                yield row | {"holm_p": each.corrected_p, "holm_verdict": each.verdict}
