"""What a reader must know before trusting a study's numbers."""

from collections.abc import Iterator, Sequence

from relpos_jax.study.outcome import Outcome
from relpos_jax.study.statistics import outlier
from relpos_jax.study.summary import Table


def cautions(outcomes: Sequence[Outcome], tables: Sequence[Table]) -> Iterator[str]:
    if len(outcomes[0].metrics) == 1:
        yield "There is one seed, so there are no intervals, and no difference counts as separated. Set study.seeds."
    for outcome in outcomes:
        yield from (f"{outcome.name}, seed {seed}: {failure}" for seed, failure in outcome.failures.items())
        rate = outcome.variant.config.train.learning_rate
        if len(outcome.sweep) > 1 and rate in (min(outcome.sweep), max(outcome.sweep)):
            yield f"{outcome.name}: its best learning rate, {rate:g}, is at the edge of the sweep."
    yield from _untrained_distances(outcomes)
    yield from _outliers(tables)
    if len({(o.variant.config.eval.max_tokens, o.variant.config.eval.problems) for o in outcomes}) > 1:
        yield "The variants differ in eval.max_tokens or eval.problems, so they are not scored on the same tokens."


def _untrained_distances(outcomes: Sequence[Outcome]) -> Iterator[str]:
    groups: dict[tuple[int, int, bool], list[str]] = {}
    for outcome in outcomes:
        trained, reached = outcome.trained_distance, outcome.evaluated_distance
        flat_from = outcome.probe["flat_from"] if outcome.probe else None
        flat = flat_from is not None and flat_from <= trained
        if reached > trained:
            groups.setdefault((trained, reached, flat), []).append(outcome.name)
    for (trained, reached, flat), names in groups.items():
        aside = " Their offset terms stop changing within the trained distances, so none is untrained." if flat else ""
        yield (
            f"Untrained distances: evaluation reaches {reached:,}, and training never went past {trained:,}, "
            f"for {'; '.join(names)}.{aside}"
        )


def _outliers(tables: Sequence[Table]) -> Iterator[str]:
    places: dict[tuple[str, int], list[str]] = {}
    for table in tables:
        for variant, by_length in table.values.items():
            for length, by_seed in by_length.items():
                if (seed := outlier(by_seed)) is not None:
                    places.setdefault((variant, seed), []).append(f"{table.protocol} {length}")
    for (variant, seed), where in places.items():
        yield f"{variant}: seed {seed} is far from the rest, at {', '.join(dict.fromkeys(where))}."
