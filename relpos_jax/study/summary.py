"""Puts a study's findings in two or three sentences, all drawn from its first table of scores."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from relpos_jax.config.layering import flatten
from relpos_jax.data.held_out import corpora_in
from relpos_jax.study.analysis import LEVEL, MOST_NAMES, Estimate, Outcome, ScoreTable, corrected, grouped
from relpos_jax.study.findings import Findings

# These settings say how a step's tokens are cut up, and so how many keys a query sees. The last records that.
_OF_THE_CUT = ("model.memory_length", "train.batch_size", "train.segment", "data.random_windows", "recorded_lengths")

Pair = tuple[Outcome, Outcome]


def summary(outcomes: Sequence[Outcome], found: Findings) -> list[str]:
    table = found.main_table
    outcomes = [each for each in outcomes if table and table.has_values(each.name)]
    if table is None or not outcomes:
        return ["No variant has a score. The notes under the tables say why."]
    of_memory, of_keys = (_effect_of_training(pairs, table) for pairs in _pairs(outcomes))
    sentences = [
        of_memory or of_keys or _best(outcomes, table, found),
        (of_memory and of_keys) or _use_of_context(outcomes, table, found),
        _extrapolation(outcomes, table, found),
    ]
    return [each[0].upper() + each[1:] for each in sentences if each]


def _pairs(outcomes: Sequence[Outcome]) -> tuple[list[Pair], list[Pair]]:
    """Finds the variants that trained alike, on as many tokens in as many steps, but cut them up differently.

    Returns two lists. In the first, a variant with memory is paired with its fair control, which has none and saw as
    many keys. In the second, a variant is paired with one that saw fewer keys, whatever memory either has.
    """

    def the_rest(outcome: Outcome) -> object:
        free = (*_OF_THE_CUT, "train.learning_rate") if outcome.sweep else _OF_THE_CUT
        settings = flatten(outcome.variant.config.to_settings())
        return outcome.trained_tokens, {key: value for key, value in settings.items() if not key.startswith(free)}

    def is_a_control(outcome: Outcome) -> bool:
        """A variant that reads on through the text, as only a model with memory needs to, is handicapped."""
        corpora = corpora_in([outcome.variant.dataset])
        return not outcome.memory and all(each.shuffles_windows or each.random_windows for each in corpora)

    trained = [(each, the_rest(each)) for each in outcomes if each.trained_tokens]
    alike = [(a, b) for (a, of_a), (b, of_b) in itertools.permutations(trained, 2) if of_a == of_b]
    controlled = [(a, b) for a, b in alike if a.trained_keys == b.trained_keys and a.memory and is_a_control(b)]
    return controlled, [(a, b) for a, b in alike if a.trained_keys > b.trained_keys]


def _effect_of_training(pairs: list[Pair], table: ScoreTable) -> str | None:
    """Compares the pairs that saw the most keys, each side within its training length, so that neither extrapolates."""
    if not pairs:
        return None
    (more, fewer), pairs = max(grouped(((a.trained_keys, b.trained_keys), (a, b)) for a, b in pairs).items())
    at = [max((n for n in table.lengths if n <= each.training_length), default=table.lengths[0]) for each in pairs[0]]
    differences = {a.name: table.difference(a.name, b.name, *at) for a, b in pairs}
    scored = f"{table.scored_how} at {' and '.join(f'{n:,}' for n in dict.fromkeys(at))}"
    change = f"{scored}, training on {more:,} keys in place of {fewer:,}"
    if more == fewer:
        change = f"{scored}, against a control with the same {more:,} keys and as many tokens, training with memory"
        by_kind = {a.variant.config.model.kind: differences[a.name] for a, _ in pairs}
        differences = by_kind if len(by_kind) == len(differences) else differences
    return _effect(change, differences, table, of_two_runs=True)


def _best(outcomes: Sequence[Outcome], table: ScoreTable, found: Findings) -> str:
    length = max(n for n in table.lengths if any(table.estimate(name, n) for name in table.values))
    scores = {name: each.mean for name in table.values if (each := table.estimate(name, length))}
    best = min(scores, key=lambda name: table.metric.cost(scores[name]))
    score = f"at length {length:,}, {best} scores {scores[best]:.2f} in {table.metric.label}"
    if len(set(scores.values())) == 1:
        return f"{score}." if len(scores) == 1 else f"{score}, as every variant does."
    rank = found.rankings[table][length].ranks.get(best)
    lead = "is clearly the best" if rank and rank.exact == 1 else "its first place is not settled"
    amounts = {"keys": {o.trained_keys for o in outcomes}, "tokens": {o.trained_tokens for o in outcomes}}
    if unequal := [what for what, each in amounts.items() if len(each) > 1]:
        lead += f", but they trained on different numbers of {_listed(unequal)}"
    return f"{score}, against {_span([x for name, x in scores.items() if name != best])} for the rest, and {lead}."


def _use_of_context(outcomes: Sequence[Outcome], table: ScoreTable, found: Findings) -> str | None:
    """Only a stream has no cold starts, which would make any longer chunk look better."""
    learned = [each for each in outcomes if found.by_variant[each.name].learned != ()]
    if table.protocol == "memory" and not table.metric.is_share and len(table.lengths) > 1:
        short, long = table.lengths[0], table.lengths[-1]
        differences = {o.name: table.difference(o.name, o.name, long, short) for o in learned if o.seen(long) == long}
        return _effect(f"a window of {long:,} in place of {short:,}", differences, table, of_two_runs=False)
    gains = {each.name: gain for each in learned if (gain := found.by_variant[each.name].gain)}
    gaining = {name: gain.bits.mean for name, gain in gains.items() if gain.conclusion == "yes"}
    if not gaining:
        return "no variant clearly gains from a longer context." if gains else None
    return f"a longer context gains {_span(gaining.values())} bits a token for {_which(gaining, gains)}."


def _effect(change: str, differences: dict[str, Estimate | None], table: ScoreTable, of_two_runs: bool) -> str | None:
    """Says "improves" or "worsens" only of what survives Holm's correction and, between two runs, only over seeds."""
    measured = {name: each for name, each in differences.items() if each}
    if not measured:
        return None
    tested = {name: each for name, each in measured.items() if not (of_two_runs and each.leaves_out_the_seed)}
    p_values = corrected(tested)
    costs = {name: table.metric.cost(each.mean) for name, each in tested.items() if p_values.get(name, 1) < LEVEL}
    clauses: list[str] = []
    for verb, sign in (("improves", -1), ("worsens", 1)):
        if own := {name: abs(cost) for name, cost in costs.items() if sign * cost > 0}:
            what = "it" if clauses else table.metric.label
            clauses.append(f"{verb} {what} by {_span(own.values())} for {_which(own, measured)}")
    if rest := {name: each.mean for name, each in measured.items() if name not in costs}:
        what = "it" if clauses else table.metric.label
        doubt = "the data do not tell from zero" if p_values else "one seed does not settle"
        clauses.append(f"changes {what} by {_span(rest.values(), '+z')} for {_which(rest, measured)}, which {doubt}")
    return f"{change} {', and '.join(clauses)}."


def _extrapolation(outcomes: Sequence[Outcome], table: ScoreTable, found: Findings) -> str | None:
    """Compares only the variants that have the same way to go, and whose queries went all of it."""
    longest, own = table.lengths[-1], found.by_variant
    reaches = {each.name: own[each.name].extrapolates_to.get(table.protocol) for each in outcomes}
    tested = [each for each in outcomes if reaches[each.name] and each.training_length < longest == each.seen(longest)]
    if not tested:
        return "no variant learned." if all(own[each.name].learned == () for each in outcomes) else None
    trained = max(each.training_length for each in tested)
    names = [each.name for each in tested if each.training_length == trained]
    reaching = [name for name in names if reaches[name] == longest]
    who = _which(reaching, names) if reaching else "no variant"  # Not "none", which is a scheme's name.
    who += " extrapolate" if len(reaching) > 1 else " extrapolates"
    rest = [name for name in names if name not in reaching]
    but = f", but not {_listed(rest)}" if reaching and 0 < len(rest) <= MOST_NAMES else ""
    return f"trained at length {trained:,}, {who} to {longest:,}{but}."


def _which(some: Collection[str], every: Collection[str]) -> str:
    if len(some) <= MOST_NAMES:
        return _listed(some)
    return f"all {len(every)} variants" if len(some) == len(every) else f"{len(some)} of the {len(every)} variants"


def _listed(names: Iterable[str]) -> str:
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last


def _span(values: Collection[float], sign: str = "") -> str:
    """Gives the least and the greatest, with another digit if either would round to zero."""
    ends = min(values), max(values)
    digits = 3 if any(0 < abs(x) < 0.005 for x in ends) else 2
    return " to ".join(dict.fromkeys(f"{x:{sign}.{digits}f}" for x in ends))


def limits(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Says what must be read together with the summary."""
    outcomes = [each for each in outcomes if each.has_values]
    if len({bool(each.memory) for each in outcomes}) > 1 and not _pairs(outcomes)[0]:
        yield (
            "This study does not show what memory is worth. That takes a control with no memory, and with the same "
            "scheme, steps, tokens and keys in view: longer segments in a smaller batch, in shuffled windows."
        )
    if shifted := [each.name for each in outcomes if each.variant.config.model.key_shift]:
        yield (
            f"In {_which(shifted, [each.name for each in outcomes])}, each key is mixed with the one before it "
            "(model.key_shift). That shift is a change to the standard Transformer, and carries some position "
            "information of its own. Without it, very small models seldom learn to copy from earlier text, and so gain "
            "little from context or memory. To see that, set model.key_shift = false."
        )
    if any(len(each.metrics) == 1 and each.trained_tokens for each in outcomes):
        intervals = "have no intervals"
        if any(each.results.by_document for each in outcomes):
            intervals = "are paired by document, and their intervals leave out what another seed would change"
        yield f"There is one seed. Differences {intervals}, so nothing is ranked. Set study.seeds."
