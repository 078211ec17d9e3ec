"""What a study found: whether each variant learned, how far it extrapolates, and where it ranks."""

import collections
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from relpos_jax.evaluation.copying import MOST_TOKENS
from relpos_jax.evaluation.harness.measuring import PROTOCOL as HARNESS
from relpos_jax.evaluation.metrics import BITS_PER_BYTE, CONTEXT_GAIN, EXACT_MATCH
from relpos_jax.evaluation.results import Results
from relpos_jax.study import analysis
from relpos_jax.study.analysis import Estimate, Outcome, ScoreTable, conclusion, mean_value, show
from relpos_jax.study.text_tables import TextTable
from relpos_jax.tables import Row

_SLACK = 0.02  # The share by which a loss may rise past the training length.

METHOD = (
    "A run learned a task if its exact match is 0.9 or more at the trained size, or at the shortest if it did not "
    "train on the task. It learned a text if it beats the tokens' frequencies. A variant extrapolates while the mean "
    "of those runs stays at 0.9 or, on text, while the tokens that see past the training length cost at most 2% more "
    "bits than at that length. In chunks, so must the last quarter, which has no cold starts. A length counts only "
    "as far as a query saw. A rank is by the score under the first protocol, and spans every place that the data allow."
)

_COPIES = "copies, in nats"
COPYING = (
    f" The copying probe shows up to {MOST_TOKENS} random tokens twice, and gives the loss on each showing. "
    "A model copies weakly if the second is a tenth lower, and fully if that also beats an even guess."
)


class Rank(NamedTuple):
    """Spans the places that a variant may have, given the variants that it is separated from."""

    best: int
    worst: int

    @property
    def exact(self) -> int | None:
        return self.best if self.best == self.worst else None

    def __str__(self) -> str:
        return str(self.exact or f"{self.best} to {self.worst}")


class Gain(NamedTuple):
    """Holds what the protocol `context` found at one length."""

    length: int
    bits: Estimate

    @property
    def conclusion(self) -> str:
        return ("yes" if self.bits.mean > 0 else "loses") if self.bits.separated else "no"


@dataclasses.dataclass(frozen=True)
class Finding:
    """What a study found of one variant. One that has no values has only a `note`.

    Attributes:
        learned: The seeds that learned. It is None if no trained length was measured, and some fail at the others.
        extrapolates_to: For each protocol, the longest length up to which the mean of those seeds holds.
        ranks: Its rank under each protocol at each length, if it has one there.
    """

    outcome: Outcome
    learned: tuple[int, ...] | None = None
    extrapolates_to: dict[str, int | None] = dataclasses.field(default_factory=dict)
    gain: Gain | None = None
    note: str = ""
    ranks: dict[str, dict[int, Rank | None]] = dataclasses.field(default_factory=dict)

    @property
    def never_learned(self) -> bool:
        """Says whether any of its runs is known not to have learned."""
        return self.learned is not None and len(self.learned) < len(self.outcome.metrics)

    @property
    def learned_in_words(self) -> str:
        if self.learned is None or not self.never_learned:
            return "yes" if self.learned else "not measured"
        return f"{len(self.learned)} of {len(self.outcome.metrics)} seeds" if self.learned else "never"

    @property
    def copying(self) -> Row:
        """Returns the probe's conclusion, with the count of seeds where they differ, and its mean losses."""
        probes = list(self.outcome.copying.values())
        if not (probes and self.outcome.has_values):
            return {}
        found = collections.Counter(each.conclusion for each in probes)
        copies = ", ".join(f"{word} in {n}" if len(found) > 1 else word for word, n in found.most_common())
        losses = {f"{x}_showing": statistics.fmean(getattr(each, x) for each in probes) for x in ("first", "second")}
        return {"copies": copies} | losses


def finding_of(outcome: Outcome, tables: Sequence[ScoreTable]) -> Finding:
    """Returns a variant's finding without its ranks, since those depend on which of the others learned."""
    if not outcome.has_values:
        return Finding(outcome, note=" ".join(dict.fromkeys(row["note"] for row in outcome.results.rows)))
    tables, evaluator = [table for table in tables if outcome.name in table.values], outcome.variant.evaluator
    scores = {table.protocol: table.values[outcome.name] for table in tables if table.metric == evaluator.metrics[0]}
    lengths = sorted(evaluator.lengths)
    # Where no trained length was measured, the shortest stands in. It can show learning, but not a lack of it.
    base = max((length for length in lengths if length <= evaluator.trained_size()), default=lengths[0])

    at_base = [each for by_length in scores.values() for each in by_length[base].items()]
    learned = tuple(sorted({seed for seed, score in at_base if evaluator.shows_learning(score)}))
    is_known = bool(at_base) and (base <= outcome.training_length or len(learned) == len(outcome.metrics))

    reaches = {}
    for protocol in scores:
        longer = (length for length in lengths if length >= base)
        held = itertools.takewhile(functools.partial(_holds, outcome, learned, protocol, base), longer)
        reaches[protocol] = max(map(outcome.seen, held), default=None)

    # The gain is at the longest length at which it holds or, if it was measured at none of those, at the next.
    of_context = [(table, n) for table in tables if table.metric == CONTEXT_GAIN for n in table.lengths]
    gains = [Gain(outcome.seen(n), bits) for table, n in of_context if (bits := table.estimate(outcome.name, n))]
    reach = reaches.get("chunked") or next(iter(reaches.values()), None) or 0
    gain = next((each for each in reversed(gains) if each.length <= reach), next(iter(gains), None))
    return Finding(outcome, learned if is_known else None, reaches, gain)


def _holds(outcome: Outcome, seeds: Sequence[int], protocol: str, base: int, length: int) -> bool:
    """Returns whether the mean of these seeds is still as good at `length` as it must be, having trained at `base`."""
    evaluator = outcome.variant.evaluator

    def rows_at(rows: Sequence[Row], protocol: str, length: int) -> list[Row]:
        return [row for row in rows if (row["protocol"], row["length"]) == (protocol, length) and row["seed"] in seeds]

    def last_quarter(length: int) -> float:
        rows = rows_at(outcome.results.by_position, protocol, length)
        rows = [row for row in rows if row["position"] >= 3 * length // 4 and row["tokens"]]
        return sum(row["value"] * row["tokens"] for row in rows) / max(sum(row["tokens"] for row in rows), 1)

    here, trained = (rows_at(outcome.measured, protocol, n) for n in (length, base))
    if not len(here) == len(trained) == len(seeds) > 0:
        return False
    if evaluator.metrics[0].is_share:
        return evaluator.shows_learning(mean_value(here))
    if protocol == "sliding" and (evaluator.config.eval.stride or 0) > base // 2:
        return False  # Such windows have cold starts too, and no loss by position to tell them apart.
    # A protocol that already breaks the model at the trained length is no standard for it to keep.
    standard = min(mean_value(trained), mean_value(rows_at(outcome.measured, "chunked", base) or trained))
    # The other tokens score as they do at the trained length, so the whole rise is that of this share of them.
    is_level = mean_value(here) <= (1 + _SLACK * (here[0]["share_past_training"] or 1)) * standard
    # Longer chunks have fewer cold starts, and that gain can hide a rise at their far end.
    return is_level and last_quarter(length) <= (1 + _SLACK) * last_quarter(base)


def _text_table(title: str, findings: Sequence[Finding]) -> TextTable:
    """A column is left out unless some variant has a cell in it."""
    protocols = dict.fromkeys(protocol for each in findings for protocol in each.extrapolates_to)
    ranks = {each.outcome.name: next(iter(each.ranks.values()), {}) for each in findings}
    ranked_at = sorted({length for own in ranks.values() for length, rank in own.items() if rank})

    def cells(each: Finding) -> dict[str, str | None]:
        row: dict[str, str | None] = {"variant": each.outcome.name, "learned": each.learned_in_words}
        row |= {f"rank at {n:,}": str(ranks[each.outcome.name].get(n) or "") for n in ranked_at}
        row["trained at"] = f"{each.outcome.training_length:,}"
        row |= {f"extrapolates to, {x}": f"{n:,}" if (n := each.extrapolates_to.get(x)) else "-" for x in protocols}
        row[_COPIES] = "{}: {:.1f} to {:.1f}".format(*each.copying.values()) if each.copying else ""
        gain = each.gain if each.learned != () else None
        gained = gain and f"{gain.conclusion}: {show(gain.bits, '+')} at {gain.length:,}"
        return row | {"gains from length, in bits a token": gained}

    rows = list(map(cells, findings))
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    notes = [f"{each.outcome.name} has no value: {each.note}" for each in findings if each.note]
    method = METHOD + COPYING * (_COPIES in header)
    return TextTable(title, [header, *([row[column] or "-" for column in header] for row in rows)], method, notes)


def finding_rows(findings: Iterable[Finding]) -> Iterator[Row]:
    for each in findings:
        row: Row = {"variant": each.outcome.name, "corpus": each.outcome.corpus, "seeds": len(each.outcome.metrics)}
        row |= {"learned": None if each.learned is None else len(each.learned), "note": each.note, **each.copying}
        if each.gain:
            row |= {"gains": each.gain.conclusion, "gain_length": each.gain.length, "gain": each.gain.bits.mean}
        for protocol, length in (each.extrapolates_to or {"context" if each.gain else "": None}).items():
            ranks = each.ranks.get(protocol, {})
            at_the_longest = ranks[max(ranks)] if ranks else None
            yield row | {"protocol": protocol, "holds_to": length, "rank": at_the_longest and at_the_longest.exact}


class Comparison(NamedTuple):
    """A pair is not ranked past the training length if a run of either never learned. Then it has no `corrected_p`."""

    difference: Estimate
    is_ranked: bool
    corrected_p: float | None

    @property
    def survives(self) -> bool:
        return self.corrected_p is not None and self.corrected_p < analysis.LEVEL

    @property
    def conclusion(self) -> str:
        difference = self.difference if self.survives else self.difference._replace(mean=0)
        return conclusion(difference) if self.is_ranked else "not ranked"


def ranked(table: ScoreTable, length: int, findings: Mapping[str, Finding]) -> list[str]:
    scored = [findings[variant] for variant in table.values if table.estimate(variant, length)]
    return [each.outcome.name for each in scored if length <= each.outcome.training_length or not each.never_learned]


def compare(table: ScoreTable, length: int, findings: Mapping[str, Finding]) -> dict[tuple[str, str], Comparison]:
    """Subtracts from each variant each later one."""
    pairs = itertools.combinations(table.values, 2)
    differences = {pair: each for pair in pairs if (each := table.difference(*pair, length))}
    in_the_family = set(itertools.combinations(ranked(table, length, findings), 2))
    corrected = analysis.corrected({pair: each for pair, each in differences.items() if pair in in_the_family})
    return {pair: Comparison(each, pair in in_the_family, corrected.get(pair)) for pair, each in differences.items()}


def ranks(table: ScoreTable, length: int, findings: Mapping[str, Finding]) -> dict[str, Rank]:
    """Ranks the variants that the data tell from at least one other."""
    among = ranked(table, length, findings)
    separated = [
        (a, b) if table.metric.cost(each.difference.mean) < 0 else (b, a)
        for (a, b), each in compare(table, length, findings).items()
        if each.survives and not each.difference.leaves_out_the_seed
    ]
    better, worse = ([pair[side] for pair in separated] for side in (0, 1))
    return {each: Rank(1 + worse.count(each), len(among) - better.count(each)) for each in {*better, *worse}}


def summary_rows(tables: Sequence[ScoreTable], findings: Mapping[str, Finding]) -> Iterator[Row]:
    for table in tables:
        by_length = {length: ranks(table, length, findings) for length in table.lengths}
        for variant, length in itertools.product(table.values, table.lengths):
            row = table.row(length, table.estimate(variant, length)) | {"variant": variant}
            row["note"] = " ".join(table.reasons.get((variant, length), ()))
            rank = by_length[length].get(variant)
            yield row | ({"rank": rank.exact, "best_rank": rank.best, "worst_rank": rank.worst} if rank else {})


def difference_rows(tables: Sequence[ScoreTable], findings: Mapping[str, Finding]) -> Iterator[Row]:
    """`verdict` is by the pair's own interval, and `holm_verdict` after the correction."""
    for table, length in [(each, n) for each in tables for n in each.lengths]:
        for (a, b), each in compare(table, length, findings).items():
            row = table.row(length, each.difference) | {"variant": a, "minus": b, "p": each.difference.p_value}
            row |= {"verdict": conclusion(each.difference), "holm_p": each.corrected_p, "holm_verdict": each.conclusion}
            yield row | {"keys": findings[a].outcome.trained_keys, "minus_keys": findings[b].outcome.trained_keys}


def _confounds(table: ScoreTable, outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Says what else a difference between two of this table's variants compares."""
    if keys := analysis.if_unequal((each.trained_keys, each.name) for each in outcomes):
        yield f"The variants trained on different numbers of keys, so a difference compares that too: {keys}."
    if table.protocol == "context" and len({bool(each.memory) for each in outcomes}) > 1:
        yield "A variant with memory is streamed here, and one without is scored in chunks, so their gains differ too."


class Findings(NamedTuple):
    """Holds all that a study found. `names` has each corpus's name, by its fingerprint."""

    tables: list[ScoreTable]
    by_variant: dict[str, Finding]
    names: dict[str, str]

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> Self:
        names = {each.corpus: each.variant.measured_on.name for each in outcomes}
        results = Results.join([outcome.results for outcome in outcomes])
        made = analysis.make_tables(results.rows, names, results.by_document)
        for table in made:
            scored = [each for each in outcomes if table.has_values(each.name)]
            table.remarks |= dict.fromkeys(_confounds(table, scored))
            if table.protocol != HARNESS:
                table.scored |= {each.variant.evaluator.amount(table.protocol): None for each in scored}
        found = {outcome.name: finding_of(outcome, made) for outcome in outcomes}
        for table in (each for each in made if each.metric in (BITS_PER_BYTE, EXACT_MATCH)):
            by_length = {length: ranks(table, length, found) for length in table.lengths}
            for name in table.values:
                found[name].ranks[table.protocol] = {length: own.get(name) for length, own in by_length.items()}
        return cls(made, found, names)

    @property
    def main_table(self) -> ScoreTable | None:
        """Returns the table of the first protocol that gives a headline score, or else of the harness's first task."""
        headlines = (each for each in self.tables if each.metric in (BITS_PER_BYTE, EXACT_MATCH))
        return next(headlines, None) or next((each for each in self.tables if each.protocol == HARNESS), None)

    @property
    def finding_tables(self) -> list[TextTable]:
        """Returns a table of findings for each corpus."""
        found = [each for each in self.by_variant.values() if each.extrapolates_to or each.gain or each.note]
        by_corpus = analysis.grouped((each.outcome.corpus, each) for each in found)
        several = len(by_corpus) > 1
        return [_text_table("Findings" + f" on {self.names[x]}" * several, own) for x, own in by_corpus.items()]

    @property
    def score_tables(self) -> list[TextTable]:
        return [table.as_text_table() for table in self.tables]
