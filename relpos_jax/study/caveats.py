"""What a reader must know before trusting a study's numbers. Each sentence is drawn from the rows beside it."""

from collections.abc import Iterator, Sequence

from relpos_jax.evaluation.metrics import OF_CONTEXT
from relpos_jax.evaluation.probe import flat_from
from relpos_jax.study.analysis import Outcome, ScoreTable, outlier

# Below this share of tokens past the training length, a score says little about longer ones.
_SMALL_SHARE = 0.25


def caveats(outcomes: Sequence[Outcome], tables: Sequence[ScoreTable]) -> Iterator[str]:
    for outcome in outcomes:
        yield from (f"{outcome.name}, seed {seed}: {failure}" for seed, failure in outcome.failures.items())
        yield from outcome.results.corrections
        yield from _edge_of_the_sweep(outcome)
    yield from _untrained_distances(outcomes)
    yield from _little_extrapolation(outcomes)
    yield from _absolute_under_memory(outcomes)
    yield from _unequal_training(outcomes)
    yield from _unequal_scoring(outcomes)
    yield from _outliers(tables)


def _edge_of_the_sweep(outcome: Outcome) -> Iterator[str]:
    rate = outcome.variant.config.train.learning_rate
    if len(outcome.sweep) > 1 and rate in (min(outcome.sweep), max(outcome.sweep)) and not outcome.failures:
        yield f"{outcome.name}: its best learning rate, {rate:g}, is at the edge of the sweep."


def _untrained_distances(outcomes: Sequence[Outcome]) -> Iterator[str]:
    groups: dict[tuple[int, int, bool], list[str]] = {}
    for outcome in outcomes:
        trained, reached = outcome.trained_distance, outcome.evaluated_distance
        if reached > trained:
            table_end = flat_from(outcome.variant.config.eval_model, reached)
            groups.setdefault((trained, reached, table_end is not None and table_end <= trained), []).append(
                outcome.name
            )
    for (trained, reached, flat), names in groups.items():
        aside = " Their offset terms stop changing within the trained distances." if flat else ""
        yield (
            f"Untrained distances: evaluation reaches {reached:,}, and training never went past {trained:,}, "
            f"for {'; '.join(names)}.{aside}"
        )


def _little_extrapolation(outcomes: Sequence[Outcome]) -> Iterator[str]:
    groups: dict[str, list[str]] = {}
    for outcome in outcomes:
        config = outcome.variant.config
        shares = {
            f"{row['protocol']} {row['length']:,}": row["share_past_training"]
            for row in sorted(outcome.measured, key=lambda row: row["length"])
            if row["length"] > config.training_length and row["share_past_training"] < _SMALL_SHARE
        }
        if shares:
            places = ", ".join(f"{100 * share:.2g}% at {place}" for place, share in shares.items())
            groups.setdefault(places, []).append(outcome.name)
    for places, names in groups.items():
        yield (
            f"Few scored tokens see past the training length, so these scores say little about extrapolation, "
            f"for {'; '.join(names)}: {places}."
        )


def _absolute_under_memory(outcomes: Sequence[Outcome]) -> Iterator[str]:
    for outcome in outcomes:
        variant = outcome.variant
        if not variant.config.model.is_relative and any(r["protocol"] == "memory" for r in outcome.measured):
            yield (
                f"{outcome.name} has absolute positions, which under `memory` start again every "
                f"{variant.evaluator.segment_length:,} tokens. Its scores there depend on that segment."
            )


def _unequal_training(outcomes: Sequence[Outcome]) -> Iterator[str]:
    by_corpus: dict[str, dict[int, list[str]]] = {}
    for outcome in outcomes:
        train = outcome.variant.config.train
        tokens = train.steps * train.batch_size * train.step_length
        by_corpus.setdefault(outcome.variant.measured_on.fingerprint, {}).setdefault(tokens, []).append(outcome.name)
    for by_tokens in by_corpus.values():
        if len(by_tokens) > 1:
            yield f"The variants are trained on different numbers of tokens: {_by_amount(by_tokens)}."


def _unequal_scoring(outcomes: Sequence[Outcome]) -> Iterator[str]:
    cells: dict[tuple[str, str, int], dict[int, dict[str, None]]] = {}
    for outcome in outcomes:
        for row in outcome.measured:
            by_tokens = cells.setdefault((row["corpus"], row["split"], row["length"]), {})
            by_tokens.setdefault(row["tokens"], {})[outcome.name] = None
    unequal = {(corpus, split): each for (corpus, split, _), each in cells.items() if len(each) > 1}
    for by_tokens in unequal.values():
        amounts = _by_amount({tokens: list(names) for tokens, names in by_tokens.items()})
        yield f"The variants are not all scored on the same tokens: {amounts}."


def _by_amount(names: dict[int, list[str]]) -> str:
    return "; ".join(f"{amount:,} for {', '.join(names[amount])}" for amount in sorted(names))


def _outliers(tables: Sequence[ScoreTable]) -> Iterator[str]:
    places: dict[tuple[str, int], list[str]] = {}
    for table in (table for table in tables if table.metric not in OF_CONTEXT):
        for variant, by_length in table.values.items():
            for length, by_seed in by_length.items():
                if (seed := outlier(by_seed)) is not None:
                    places.setdefault((variant, seed), []).append(f"{table.protocol} {length}")
    for (variant, seed), where in places.items():
        yield f"{variant}: seed {seed} is far from the rest, at {', '.join(dict.fromkeys(where))}."
