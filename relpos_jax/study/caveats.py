"""Says what a reader must know before trusting a study's numbers. Each sentence is drawn from its rows."""

from collections.abc import Iterator, Sequence

from relpos_jax.evaluation.metrics import OF_CONTEXT
from relpos_jax.evaluation.probe import flat_from
from relpos_jax.study.analysis import Outcome, ScoreTable, grouped, if_unequal, outlier

# Below this share of tokens past the training length, a score says little about longer ones.
_SMALL_SHARE = 0.25


def caveats(outcomes: Sequence[Outcome], tables: Sequence[ScoreTable]) -> Iterator[str]:
    for outcome in outcomes:
        yield from (f"{outcome.name}, seed {seed}: {failure}" for seed, failure in outcome.failures.items())
        yield from outcome.results.corrections
    outcomes = [each for each in outcomes if each.has_values]
    # Each of these gives a sentence with a gap for the names of all the variants that it is true of.
    for caveat in (_edge_of_the_sweep, _untrained_distances, _little_extrapolation):
        for sentence, names in grouped((caveat(each), each.name) for each in outcomes).items():
            if sentence:
                yield sentence.format(names="; ".join(names))
    yield from _absolute_under_memory(outcomes)
    yield from _unequal_tokens(outcomes)
    yield from _outliers(tables)


def _edge_of_the_sweep(outcome: Outcome) -> str | None:
    rate = outcome.variant.config.train.learning_rate
    if len(outcome.sweep) < 2 or min(outcome.sweep) < rate < max(outcome.sweep) or outcome.failures:
        return None
    return f"The best learning rate, {rate:g}, is at the edge of the sweep, for {{names}}."


def _untrained_distances(outcome: Outcome) -> str | None:
    trained = outcome.variant.config.trained_lengths.keys - 1
    reached = max((row["longest_distance"] for row in outcome.measured), default=0)
    if reached <= trained:
        return None
    table_end = flat_from(outcome.variant.config.eval_model, reached)
    is_flat = table_end is not None and table_end <= trained
    return (
        f"Untrained distances: evaluation reaches {reached:,}, and training never went past {trained:,}, for {{names}}."
        + " Their offset terms stop changing within the trained distances." * is_flat
    )


def _little_extrapolation(outcome: Outcome) -> str | None:
    shares = {
        f"{row['protocol']} {row['length']:,}": row["share_past_training"]
        for row in sorted(outcome.measured, key=lambda row: row["length"])
        if row["length"] > outcome.training_length and row["share_past_training"] < _SMALL_SHARE
    }
    places = ", ".join(f"{100 * share:.2g}% at {place}" for place, share in shares.items())
    return places and (
        "Few scored tokens see past the training length, so these scores say little about extrapolation, "
        f"for {{names}}: {places}."
    )


def _absolute_under_memory(outcomes: Sequence[Outcome]) -> Iterator[str]:
    for each in outcomes:
        if not each.variant.config.model.is_relative and any(row["protocol"] == "memory" for row in each.measured):
            yield (
                f"{each.name} has absolute positions, which under `memory` start again every "
                f"{each.variant.evaluator.segment_length:,} tokens. Its scores there depend on that segment."
            )


def _unequal_tokens(outcomes: Sequence[Outcome]) -> Iterator[str]:
    trained = grouped((each.corpus, (each.trained_tokens, each.name)) for each in outcomes)
    for amounts in filter(None, map(if_unequal, trained.values())):
        yield f"The variants are trained on different numbers of tokens: {amounts}."
    rows = [(row, each.name) for each in outcomes for row in each.measured]
    scored = grouped(((row["corpus"], row["split"], row["length"]), (row["tokens"], name)) for row, name in rows)
    for amounts in dict.fromkeys(filter(None, map(if_unequal, scored.values()))):
        yield f"The variants are not all scored on the same tokens: {amounts}."


def _outliers(tables: Sequence[ScoreTable]) -> Iterator[str]:
    places = grouped(
        ((variant, seed), f"{table.protocol} {length}")
        for table in tables
        for variant, by_length in table.values.items()
        for length, by_seed in by_length.items()
        if table.metric not in OF_CONTEXT and (seed := outlier(by_seed)) is not None
    )
    for (variant, seed), where in places.items():
        yield f"{variant}: seed {seed} is far from the rest, at {', '.join(dict.fromkeys(where))}."
