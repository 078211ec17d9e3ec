"""What a study found: whether each variant learned, how far it extrapolates, and where it ranks."""

import collections
import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from relpos_jax.evaluation import copying
from relpos_jax.evaluation.copying import Copying
from relpos_jax.evaluation.harness.measuring import PROTOCOL as HARNESS
from relpos_jax.evaluation.metrics import BITS_PER_BYTE, CONTEXT_GAIN, EXACT_MATCH
from relpos_jax.evaluation.results import Results
from relpos_jax.study.analysis import Estimate, Outcome, ScoreTable, conclusion, holm, interval_row, make_tables, show
from relpos_jax.study.text_tables import TextTable
from relpos_jax.tables import Row

COLUMNS: tuple[str, ...] = (
    "variant",
    "corpus",
    "rank",
    "learned",
    "seeds",
    "protocol",
    "holds_to",
    "gains",
    "gain_length",
    "gain",
)
COLUMNS += ("copies", "first_showing", "second_showing")

METHOD = (
    "A run learned a task if its exact match is 0.9 or more at the trained size, or at the shortest if it did not "
    "train on the task. It learned a text if it beats the tokens' frequencies. A variant extrapolates while the mean "
    "of those runs stays at 0.9 or, on text, while the tokens past the training length cost at most 2% more bits than "
    "at that length, under that protocol or, if that is better, in chunks or streaming with the memory that it trained "
    "with. A rank is by the score under the first "
    "protocol, and spans every place that the data allow."
)

COPYING = (
    f" The copying probe shows up to {copying.MOST_TOKENS} random tokens twice, and gives the loss on each showing. "
    "A model copies weakly if the second is a tenth lower, and fully if that also beats an even guess."
)


class Rank(NamedTuple):
    """The places that a variant may have, given those that it is separated from."""

    best: int
    worst: int

    @property
    def exact(self) -> int | None:
        return self.best if self.best == self.worst else None

    def __str__(self) -> str:
        return str(self.exact or f"{self.best} to {self.worst}")


@dataclasses.dataclass(frozen=True)
class Gain:
    """The protocol `context`, at one length."""

    length: int
    bits: Estimate

    @property
    def conclusion(self) -> str:
        if not self.bits.separated:
            return "no"
        return "yes" if self.bits.mean > 0 else "loses"


@dataclasses.dataclass(frozen=True)
class Finding:
    """
    Attributes:
        learned: The seeds that did. None if no length that it trained on was measured, and it fails at the others.
        extrapolates_to: For each protocol, the longest length up to which the mean of those seeds holds.
        ranks: For each protocol and each length, if it has one there.
    """

    variant: str
    corpus: str
    training_length: int
    seeds: int
    learned: tuple[int, ...] | None
    extrapolates_to: dict[str, int | None]
    gain: Gain | None
    copying: dict[int, Copying]
    ranks: dict[str, dict[int, Rank | None]] = dataclasses.field(default_factory=dict)

    @property
    def never_learned(self) -> bool:
        """Whether that is known of any of its runs."""
        return self.learned is not None and len(self.learned) < self.seeds

    @property
    def mark(self) -> str:
        """For beside its name, in a table of scores."""
        if self.learned is None or not self.never_learned:
            return ""
        return f"{self.seeds - len(self.learned)} of {self.seeds} never learned" if self.learned else "never learned"

    @property
    def copies(self) -> str | None:
        """The probe's conclusion, with the count of seeds where they differ."""
        found = collections.Counter(each.conclusion for each in self.copying.values())
        return ", ".join(f"{word} in {n}" if len(found) > 1 else word for word, n in found.most_common()) or None

    @property
    def copying_losses(self) -> Row:
        """Means over the seeds."""
        return {
            f"{name}_showing": statistics.fmean(getattr(each, name) for each in self.copying.values())
            for name in ("first", "second")
            if self.copying
        }

    def is_ranked_at(self, length: int) -> bool:
        return length <= self.training_length or not self.never_learned

    @property
    def first_ranks(self) -> dict[int, Rank | None]:
        return next(iter(self.ranks.values()), {})


def finding_of(outcome: Outcome, tables: Sequence[ScoreTable]) -> Finding:
    """With no ranks yet, since those depend on which of the others learned."""
    tables = [table for table in tables if outcome.name in table.values]
    name, evaluator = outcome.name, outcome.variant.evaluator
    headline, training_length = evaluator.metrics[0], outcome.variant.config.training_length
    scores = {table.protocol: table.values[name] for table in tables if table.metric == headline}
    lengths = sorted(evaluator.lengths)
    # Where no trained length was measured, the shortest stands in. It can show learning, but not a lack of it.
    base = max((length for length in lengths if length <= evaluator.trained_size()), default=lengths[0])

    at_base = [by_length[base] for by_length in scores.values()]
    learned = [
        seed
        for seed in outcome.metrics
        if any(evaluator.shows_learning(each[seed]) for each in at_base if seed in each)
    ]
    is_known = (any(at_base) or bool(outcome.failures)) and (
        base <= training_length or len(learned) == len(outcome.metrics)
    )

    def mean(protocol: str, length: int) -> float:
        values = [scores[protocol][length].get(seed, math.nan) for seed in learned]
        return statistics.fmean(values) if values else math.nan

    def share_past_training(protocol: str, length: int) -> float:
        rows = [row for row in outcome.measured if (row["protocol"], row["length"]) == (protocol, length)]
        return max((row.get("share_past_training") or 0 for row in rows), default=0)

    def extrapolates(protocol: str, length: int) -> bool:
        # A protocol that already breaks the model at the trained length is no standard for it to keep.
        standard = min((mean(each, base) for each in (protocol, "chunked") if each in scores), key=headline.cost)
        share = share_past_training(protocol, length)
        if "memory" in scores and outcome.variant.config.model.memory_length:
            # A cold start costs such a model so much that having fewer of them would hide a loss past its length.
            standard += share * (min(standard, mean("memory", base), key=headline.cost) - standard)
        return evaluator.extrapolates(mean(protocol, length), standard, share)

    def first_failure(protocol: str) -> int | None:
        return next((n for n in lengths if n >= base and not extrapolates(protocol, n)), None)

    def extrapolates_to(protocol: str) -> int | None:
        return max((n for n in lengths if base <= n < (first_failure(protocol) or math.inf)), default=None)

    reaches = {protocol: extrapolates_to(protocol) for protocol in scores}
    first = next(iter(scores), None)
    return Finding(
        variant=name,
        corpus=outcome.variant.measured_on.fingerprint[:12],
        training_length=training_length,
        seeds=len(outcome.metrics),
        learned=tuple(learned) if is_known else None,
        extrapolates_to=reaches,
        copying=outcome.copying,
        gain=_gain(name, tables, reaches.get("chunked") or reaches.get(first or "")),
    )


def _gain(variant: str, tables: Sequence[ScoreTable], extrapolates_to: int | None) -> Gain | None:
    """At the longest length at which it holds or, if the gain was measured at none of those, at the next."""
    for table in tables:
        if table.metric == CONTEXT_GAIN:
            gains = [Gain(length, bits) for length in table.lengths if (bits := table.estimate(variant, length))]
            held = [each for each in gains if each.length <= (extrapolates_to or 0)]
            return held[-1] if held else next(iter(gains), None)
    return None


def finding_tables(findings: Sequence[Finding], names: dict[str, str]) -> list[TextTable]:
    """One for each corpus. `names` are the corpora's, by fingerprint."""
    corpora = dict.fromkeys(each.corpus for each in findings)
    titles = {corpus: "Findings" + (f" on {names[corpus]}" if len(corpora) > 1 else "") for corpus in corpora}
    return [_text_table(titles[corpus], [each for each in findings if each.corpus == corpus]) for corpus in corpora]


def _text_table(title: str, findings: Sequence[Finding]) -> TextTable:
    protocols = list(dict.fromkeys(protocol for each in findings for protocol in each.extrapolates_to))
    has_gains = any(each.gain for each in findings)
    has_copying = any(each.copying for each in findings)
    ranked_at = sorted({length for each in findings for length, rank in each.first_ranks.items() if rank})

    def cells(finding: Finding) -> Iterator[str]:
        yield from (finding.variant, _learned(finding))
        yield from (str(finding.first_ranks.get(length) or "-") for length in ranked_at)
        yield f"{finding.training_length:,}"
        for protocol in protocols:
            length = finding.extrapolates_to.get(protocol)
            yield f"{length:,}" if length else "-"
        if has_copying:
            losses = " to ".join(f"{nats:.1f}" for nats in finding.copying_losses.values())
            yield f"{finding.copies}: {losses}" if losses else "-"
        if has_gains:
            gain = finding.gain if finding.learned != () else None
            yield f"{gain.conclusion}: {show(gain.bits, '+')} at {gain.length:,}" if gain else "-"

    header = ["variant", "learned", *(f"rank at {length:,}" for length in ranked_at), "trained at"]
    header += [f"extrapolates to, {protocol}" for protocol in protocols]
    if has_copying:
        header.append("copies, in nats")
    if has_gains:
        header.append("gains from length, in bits a token")
    return TextTable(title, [header, *(list(cells(each)) for each in findings)], METHOD + COPYING * has_copying)


def _learned(finding: Finding) -> str:
    if finding.learned is None:
        return "not measured"
    if not finding.never_learned:
        return "yes"
    return f"{len(finding.learned)} of {finding.seeds} seeds" if finding.learned else "never"


def finding_rows(findings: Sequence[Finding]) -> Iterator[Row]:
    for each in findings:
        row: Row = {"variant": each.variant, "corpus": each.corpus, "seeds": each.seeds}
        row["learned"] = None if each.learned is None else len(each.learned)
        row |= {"copies": each.copies, **each.copying_losses}
        if each.gain:
            row |= {"gains": each.gain.conclusion, "gain_length": each.gain.length, "gain": each.gain.bits.mean}
        for protocol, length in (each.extrapolates_to or {"context": None}).items():
            ranks = each.ranks.get(protocol, {})
            at_the_longest = ranks[max(ranks)] if ranks else None
            yield row | {"protocol": protocol, "holds_to": length, "rank": at_the_longest and at_the_longest.exact}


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
    def conclusion(self) -> str:
        if not self.is_ranked:
            return "not ranked"
        return conclusion(self.difference if self.survives else self.difference._replace(mean=0))


def ranked(table: ScoreTable, length: int, findings: Mapping[str, Finding]) -> list[str]:
    return [variant for variant in table.values if findings[variant].is_ranked_at(length)]


def compare(table: ScoreTable, length: int, findings: Mapping[str, Finding]) -> dict[tuple[str, str], Comparison]:
    """Each variant minus each later one."""
    pairs = itertools.combinations(table.values, 2)
    differences = {pair: each for pair in pairs if (each := table.difference(*pair, length))}
    in_the_family = set(itertools.combinations(ranked(table, length, findings), 2))
    p_values = {pair: each.p_value for pair, each in differences.items() if pair in in_the_family}
    corrected = holm({pair: p for pair, p in p_values.items() if p is not None})
    return {pair: Comparison(each, pair in in_the_family, corrected.get(pair)) for pair, each in differences.items()}


def ranks(table: ScoreTable, findings: Mapping[str, Finding]) -> dict[int, dict[str, Rank]]:
    """At each length, of the variants that the data tell from at least one other."""
    return {length: _ranks_at(table, length, findings) for length in table.lengths}


def _ranks_at(table: ScoreTable, length: int, findings: Mapping[str, Finding]) -> dict[str, Rank]:
    among = [variant for variant in ranked(table, length, findings) if table.estimate(variant, length)]
    separated = [
        (a, b) if table.metric.cost(each.difference.mean) < 0 else (b, a)
        for (a, b), each in compare(table, length, findings).items()
        if each.survives and not each.difference.leaves_out_the_seed
    ]
    better, worse = ([pair[side] for pair in separated] for side in (0, 1))
    return {each: Rank(1 + worse.count(each), len(among) - better.count(each)) for each in {*better, *worse}}


def summary_rows(tables: Sequence[ScoreTable], findings: Mapping[str, Finding]) -> Iterator[Row]:
    for table in tables:
        by_length = ranks(table, findings)
        for variant, length in itertools.product(table.values, table.lengths):
            row = interval_row(table, length, table.estimate(variant, length), variant=variant)
            rank = by_length[length].get(variant)
            yield row | ({"rank": rank.exact, "best_rank": rank.best, "worst_rank": rank.worst} if rank else {})


def difference_rows(tables: Sequence[ScoreTable], findings: Mapping[str, Finding]) -> Iterator[Row]:
    """`verdict` is by the pair's own interval, and `holm_verdict` after the correction."""
    for table in tables:
        by_length = {length: compare(table, length, findings) for length in table.lengths}
        for (a, b), length in itertools.product(itertools.combinations(table.values, 2), table.lengths):
            if each := by_length[length].get((a, b)):
                row = interval_row(table, length, each.difference, variant=a, minus=b)
                row |= {"verdict": conclusion(each.difference), "p": each.difference.p_value}
                yield row | {"holm_p": each.corrected_p, "holm_verdict": each.conclusion}


class Findings(NamedTuple):
    """`names` are the corpora's, by fingerprint."""

    tables: list[ScoreTable]
    by_variant: dict[str, Finding]
    names: dict[str, str]

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> Self:
        names = {o.variant.measured_on.fingerprint[:12]: o.variant.measured_on.name for o in outcomes}
        results = Results.join([outcome.results for outcome in outcomes])
        made = make_tables(results.rows, names, results.by_document)
        for table, outcome in itertools.product(made, outcomes):
            if outcome.name in table.values and table.protocol != HARNESS:
                table.scored[outcome.variant.evaluator.amount(table.protocol)] = None
        found = {outcome.name: finding_of(outcome, made) for outcome in outcomes}
        for table in (each for each in made if each.metric in (BITS_PER_BYTE, EXACT_MATCH)):
            by_length = ranks(table, found)
            for name in table.values:
                found[name].ranks[table.protocol] = {length: own.get(name) for length, own in by_length.items()}
        return cls(made, found, names)

    @property
    def main_table(self) -> ScoreTable | None:
        """Of the first protocol that gives a headline score, or else of the harness's first task."""
        headlines = (each for each in self.tables if each.metric in (BITS_PER_BYTE, EXACT_MATCH))
        return next(headlines, None) or next((each for each in self.tables if each.protocol == HARNESS), None)

    @property
    def finding_tables(self) -> list[TextTable]:
        measured = [each for each in self.by_variant.values() if each.extrapolates_to or each.gain]
        return finding_tables(measured, self.names)

    @property
    def score_tables(self) -> list[TextTable]:
        return [table.as_text_table() for table in self.tables]
