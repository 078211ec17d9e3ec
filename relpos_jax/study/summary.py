"""A study's findings in two or three sentences, all drawn from its first table of scores."""

from collections.abc import Iterable, Iterator, Sequence

from relpos_jax.study.analysis import Estimate, Outcome, ScoreTable
from relpos_jax.study.findings import Findings, ranks

_MOST_NAMES = 5


def summary(outcomes: Sequence[Outcome], found: Findings) -> list[str]:
    table = found.main_table
    outcomes = [each for each in outcomes if table and each.name in table.values]
    if table is None or not any(table.estimate(each.name, n) for each in outcomes for n in table.lengths):
        return ["No variant has a score. The notes under the tables say why."]
    comparison = _effect_of_memory(outcomes, table) or _best(table, found)
    return list(filter(None, [comparison, _use_of_context(table, found), _extrapolation(table, found)]))


def _effect_of_memory(outcomes: Sequence[Outcome], table: ScoreTable) -> str | None:
    """Between variants that differ in nothing else, at the longest length that was trained on with memory."""

    def without_memory(outcome: Outcome) -> object:
        config = outcome.variant.config.replaced(model={"memory_length": 0}, train={"learning_rate": 1.0})
        return config.model, config.data, config.train, config.eval.model, config.origin

    plain = [each for each in outcomes if not each.variant.config.model.memory_length]
    with_memory = [each for each in outcomes if each.variant.config.model.memory_length]
    pairs = [(a, b) for a in with_memory for b in plain if without_memory(a) == without_memory(b)]
    if not pairs:
        return None
    trained = max(a.variant.config.training_length for a, _ in pairs)
    length = max((n for n in table.lengths if n <= trained), default=table.lengths[0])
    differences = {a.name: table.difference(a.name, b.name, length) for a, b in pairs}
    return _effect(f"At length {length:,}, training with memory", differences, table, "pairs")


def _best(table: ScoreTable, found: Findings) -> str | None:
    length = max(n for n in table.lengths if any(table.estimate(name, n) for name in table.values))
    scores = {name: each.mean for name in table.values if (each := table.estimate(name, length))}
    best = min(scores, key=lambda name: table.metric.cost(scores[name]))
    if len(scores) == 1:
        return f"At length {length:,}, the {table.metric.label} of {best} is {scores[best]:.2f}."
    rank = ranks(table, found.by_variant)[length].get(best)
    lead = "is separated from all the others" if rank and rank.exact == 1 else "is not a settled first place"
    spread = _span(scores.values())
    return f"At length {length:,} the variants' {table.metric.label} is {spread}, and the best, {best}, {lead}."


def _use_of_context(table: ScoreTable, found: Findings) -> str | None:
    """Only a stream has no cold starts, which would make any longer chunk look better."""
    learned = {name: found.by_variant[name] for name in table.values if found.by_variant[name].learned != ()}
    if table.protocol == "memory" and not table.metric.is_share and len(table.lengths) > 1 and learned:
        short, long = table.lengths[0], table.lengths[-1]
        differences = {name: table.difference(name, name, long, short) for name in learned}
        return _effect(f"A window of {long:,} in place of {short:,}", differences, table, "variants")
    gains = {name: each.gain for name, each in learned.items() if each.gain}
    if not gains:
        return None
    gaining = {name: gain.bits.mean for name, gain in gains.items() if gain.conclusion == "yes"}
    if not gaining:
        return "No variant clearly gains from a longer context."
    return f"A longer context gains {_span(gaining.values(), 3)} bits a token for {_which(gaining, gains, 'variants')}."


def _effect(change: str, differences: dict[str, Estimate | None], table: ScoreTable, noun: str) -> str | None:
    measured = {name: each for name, each in differences.items() if each}
    if not measured:
        return None
    costs = {name: table.metric.cost(each.mean) for name, each in measured.items() if each.separated}
    clauses: list[str] = []
    for verb, sign in (("improves", -1), ("worsens", 1)):
        if own := {name: abs(cost) for name, cost in costs.items() if sign * cost > 0}:
            what = "it" if clauses else table.metric.label
            clauses.append(f"{verb} {what} by {_span(own.values())} for {_which(own, measured, noun)}")
    return f"{change} {', and '.join(clauses) or 'makes no difference that the data can show'}."


def _extrapolation(table: ScoreTable, found: Findings) -> str | None:
    longest = table.lengths[-1]
    own = [found.by_variant[name] for name in table.values]
    tested = {each.variant: each for each in own if each.training_length < longest and each.learned}
    if not tested:
        return None if any(each.learned != () for each in own) else "No variant learned."
    reaching = [name for name, each in tested.items() if each.extrapolates_to.get(table.protocol) == longest]
    trained = _listed(f"{n:,}" for n in sorted({each.training_length for each in tested.values()})).replace("and", "or")
    who = _which(reaching, tested, "variants") if reaching else "no variant"
    verb = "extrapolate" if len(reaching) > 1 else "extrapolates"
    return f"After training at length {trained}, {who} {verb} to {longest:,}."


def _which(some: Iterable[str], every: Iterable[str], noun: str) -> str:
    """Names them, or counts them and names the exceptions."""
    names = list(some)
    others = [name for name in every if name not in names]
    total = len(names) + len(others)
    if not others and total > 1:
        return f"both {noun}" if total == 2 else f"all {total} {noun}"
    if len(names) <= min(_MOST_NAMES, max(len(others), 2)):
        return _listed(names)
    exceptions = f" (not {_listed(others)})" if len(others) <= _MOST_NAMES else ""
    return f"{len(names)} of the {total} {noun}{exceptions}"


def _listed(names: Iterable[str]) -> str:
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last


def _span(values: Iterable[float], digits: int = 2) -> str:
    """With another digit where the least would round to zero."""
    ordered = sorted(values)
    digits += ordered[0] > 0 and not round(ordered[0], digits)
    return " to ".join(dict.fromkeys(f"{x:.{digits}f}" for x in (ordered[0], ordered[-1])))


def limits(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """What must be read together with those sentences."""
    shifted = [each.name for each in outcomes if each.variant.config.model.key_shift]
    if shifted:
        yield (
            f"The keys are shifted (model.key_shift) in {_which(shifted, (each.name for each in outcomes), 'variants')}"
            ": each key is mixed with the one before it. That is a change to the standard Transformer, and carries "
            "some position information of its own. Without it, very small models seldom learn to copy from earlier "
            "text, and so gain little from context or memory. To see that, set model.key_shift = false."
        )
    if any(len(each.metrics) == 1 and each.variant.config.train.steps for each in outcomes):
        over_text = any(each.results.by_document for each in outcomes)
        yield (
            "There is one seed. Differences are paired by document, and their intervals leave out what another seed "
            "would change, so nothing is ranked. Set study.seeds."
            if over_text
            else "There is one seed, so differences have no intervals, and nothing is ranked. Set study.seeds."
        )
