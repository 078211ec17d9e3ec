"""A study's findings in two or three sentences, all drawn from its first table of scores."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from relpos_jax.study.analysis import Estimate, Outcome, ScoreTable
from relpos_jax.study.findings import Findings, ranks

_MOST_NAMES = 5

Labels = dict[str, str]  # What a sentence calls each variant that it is about.


def summary(outcomes: Sequence[Outcome], found: Findings) -> list[str]:
    table = found.main_table
    outcomes = [each for each in outcomes if table and each.name in table.values]
    if table is None or not any(table.estimate(each.name, n) for each in outcomes for n in table.lengths):
        return ["No variant has a score. The notes under the tables say why."]
    labels, among = {each.name: each.name for each in outcomes}, ""
    pairs = _pairs_that_differ_in_memory(outcomes)
    if 2 * len(pairs) == len(outcomes):  # The first sentence then covers those without memory.
        kinds = {each.name: each.variant.config.model.kind for each, _ in pairs}
        labels = kinds if len(set(kinds.values())) == len(kinds) else {name: name for name in kinds}
        among = "with memory, "
    sentences = [
        _effect_of_memory(pairs, table, labels) or _best(table, found),
        (context := _use_of_context(table, found, labels)) and among + context,
        _extrapolation(table, found, labels, " with memory" if among else ""),
    ]
    return [each[0].upper() + each[1:] for each in sentences if each]


def _pairs_that_differ_in_memory(outcomes: Sequence[Outcome]) -> list[tuple[Outcome, Outcome]]:
    """And in nothing else, but for the rate that a sweep picked. The one with memory is first."""

    def the_rest(outcome: Outcome) -> object:
        config = outcome.variant.config.replaced(model={"memory_length": 0})
        config = config.replaced(train={"learning_rate": 1.0}) if outcome.sweep else config
        return config.model, config.data, config.train, config.eval.model, config.origin

    plain = [each for each in outcomes if not each.variant.config.model.memory_length]
    with_memory = [each for each in outcomes if each.variant.config.model.memory_length]
    return [(a, b) for a in with_memory for b in plain if the_rest(a) == the_rest(b)]


def _effect_of_memory(pairs: list[tuple[Outcome, Outcome]], table: ScoreTable, labels: Labels) -> str | None:
    """At the longest length that was trained on with memory."""
    trained = max((a.variant.config.training_length for a, _ in pairs), default=0)
    length = max((n for n in table.lengths if n <= trained), default=table.lengths[0])
    differences = {labels[a.name]: table.difference(a.name, b.name, length) for a, b in pairs}
    return _effect(f"at length {length:,}, training with memory", differences, table)


def _best(table: ScoreTable, found: Findings) -> str:
    length = max(n for n in table.lengths if any(table.estimate(name, n) for name in table.values))
    scores = {name: each.mean for name in table.values if (each := table.estimate(name, length))}
    best = min(scores, key=lambda name: table.metric.cost(scores[name]))
    score = f"at length {length:,}, {best} scores {scores[best]:.2f} in {table.metric.label}"
    if len(scores) == 1:
        return f"{score}."
    if len(set(scores.values())) == 1:
        return f"at length {length:,}, every variant scores {scores[best]:.2f} in {table.metric.label}."
    rank = ranks(table, found.by_variant)[length].get(best)
    lead = "is clearly the best" if rank and rank.exact == 1 else "its first place is not settled"
    return f"{score}, against {_span(x for name, x in scores.items() if name != best)} for the rest, and {lead}."


def _use_of_context(table: ScoreTable, found: Findings, labels: Labels) -> str | None:
    """Only a stream has no cold starts, which would make any longer chunk look better."""
    learned = {name: found.by_variant[name] for name in labels if found.by_variant[name].learned != ()}
    if table.protocol == "memory" and not table.metric.is_share and len(table.lengths) > 1:
        short, long = table.lengths[0], table.lengths[-1]
        differences = {labels[name]: table.difference(name, name, long, short) for name in learned}
        return _effect(f"a window of {long:,} in place of {short:,}", differences, table)
    gains = {labels[name]: each.gain for name, each in learned.items() if each.gain}
    gaining = {name: gain.bits.mean for name, gain in gains.items() if gain.conclusion == "yes"}
    if not gaining:
        return "no variant clearly gains from a longer context." if gains else None
    return f"a longer context gains {_span(gaining.values())} bits a token for {_which(gaining, gains)}."


def _effect(change: str, differences: dict[str, Estimate | None], table: ScoreTable) -> str | None:
    measured = {name: each for name, each in differences.items() if each and each.margin is not None}
    costs = {name: table.metric.cost(each.mean) for name, each in measured.items() if each.separated}
    clauses: list[str] = []
    for verb, sign in (("improves", -1), ("worsens", 1)):
        if own := {name: abs(cost) for name, cost in costs.items() if sign * cost > 0}:
            what = "it" if clauses else table.metric.label
            clauses.append(f"{verb} {what} by {_span(own.values())} for {_which(own, measured)}")
    return f"{change} {', and '.join(clauses) or 'makes no difference that the data show'}." if measured else None


def _extrapolation(table: ScoreTable, found: Findings, labels: Labels, among: str) -> str | None:
    longest, own = table.lengths[-1], [found.by_variant[name] for name in labels]
    tested = {labels[each.variant]: each for each in own if each.training_length < longest and each.learned}
    if not tested:
        return None if any(each.learned != () for each in own) else f"no variant{among} learned."
    reaching = [name for name, each in tested.items() if each.extrapolates_to.get(table.protocol) == longest]
    trained = " or ".join(f"{n:,}" for n in sorted({each.training_length for each in tested.values()}))
    who = _which(reaching, tested) if reaching else "no variant"  # Not "none", which is a scheme's name.
    who += " extrapolate" if len(reaching) > 1 else " extrapolates"
    rest = [name for name in tested if name not in reaching]
    but = f", but not {_listed(rest)}" if reaching and 0 < len(rest) <= _MOST_NAMES else ""
    return f"trained{among} at length {trained}, {who} to {longest:,}{but}."


def _which(some: Collection[str], every: Collection[str]) -> str:
    if len(some) <= _MOST_NAMES:
        return _listed(some)
    return f"all {len(every)} variants" if len(some) == len(every) else f"{len(some)} of the {len(every)} variants"


def _listed(names: Iterable[str]) -> str:
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last


def _span(values: Iterable[float]) -> str:
    """With another digit where the least would round to zero."""
    ordered = sorted(values)
    digits = 3 if 0 < ordered[0] < 0.005 else 2
    return " to ".join(dict.fromkeys(f"{x:.{digits}f}" for x in (ordered[0], ordered[-1])))


def limits(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """What must be read together with those sentences."""
    if shifted := [each.name for each in outcomes if each.variant.config.model.key_shift]:
        yield (
            f"In {_which(shifted, [each.name for each in outcomes])}, each key is mixed with the one before it "
            "(model.key_shift). That shift is a change to the standard Transformer, and carries some position "
            "information of its own. Without it, very small models seldom learn to copy from earlier text, and so gain "
            "little from context or memory. To see that, set model.key_shift = false."
        )
    if any(len(each.metrics) == 1 and each.variant.config.train.steps for each in outcomes):
        intervals = "Differences have no intervals"
        if any(each.results.by_document for each in outcomes):
            intervals = (
                "Differences are paired by document, and their intervals leave out what another seed would change"
            )
        yield f"There is one seed. {intervals}, so nothing is ranked. Set study.seeds."
