"""Works out whether each variant learned, how far it extrapolates, and where it ranks."""

import collections
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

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


class Gain(NamedTuple):
    """Holds what the protocol `context` found at one length."""

    length: int
    bits: Estimate

    @property
    def conclusion(self) -> str:
        return ("yes" if self.bits.mean > 0 else "loses") if self.bits.separated else "no"


@dataclasses.dataclass(frozen=True)
class Finding:
    """Holds what a study found of one variant. One that has no values has only a `note`.

    Attributes:
        learned: The seeds that learned. It is None if no trained length was measured, and some fail at the others.
        extrapolates_to: For each protocol, the longest length up to which the mean of those seeds holds.
    """

    outcome: Outcome
    learned: tuple[int, ...] | None = None
    extrapolates_to: dict[str, int | None] = dataclasses.field(default_factory=dict)
    gain: Gain | None = None
    note: str = ""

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
    """Says whether a variant learned, how far it extrapolates, and what it gains from a longer context."""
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


class Rank(NamedTuple):
    """Spans the places that a variant may have, given the variants that it is separated from."""

    best: int
    worst: int

    @property
    def exact(self) -> int | None:
        return self.best if self.best == self.worst else None

    def __str__(self) -> str:
        return str(self.exact or f"{self.best} to {self.worst}")


class Ranking:
    """Compares the variants of one table at one length.

    Attributes:
        among: The variants that are ranked. Past its training length, one is left out if any run never learned.
        differences: Each variant minus each later one.
        corrected: The p-value of each pair that is ranked, after Holm's correction.
        separated: The pairs that are told apart after that correction.
        ranks: The rank of each variant that the data tell from at least one other.
    """

    def __init__(self, table: ScoreTable, length: int, findings: Mapping[str, Finding]) -> None:
        scored = [findings[variant] for variant in table.values if table.estimate(variant, length)]
        self.among = [x.outcome.name for x in scored if length <= x.outcome.training_length or not x.never_learned]
        pairs = itertools.combinations(table.values, 2)
        self.differences = {pair: each for pair in pairs if (each := table.difference(*pair, length))}
        self.corrected = analysis.corrected({x: each for x, each in self.differences.items() if {*x} <= {*self.among}})
        self.separated = {pair for pair, p in self.corrected.items() if p < analysis.LEVEL}
        in_order = [
            pair if table.metric.cost(each.mean) < 0 else pair[::-1]
            for pair, each in self.differences.items()
            if pair in self.separated and not each.leaves_out_the_seed
        ]
        better, worse = ([pair[side] for pair in in_order] for side in (0, 1))
        self.ranks = {x: Rank(1 + worse.count(x), len(self.among) - better.count(x)) for x in {*better, *worse}}

    def conclusion(self, pair: tuple[str, str]) -> str:
        difference = self.differences[pair] if pair in self.separated else self.differences[pair]._replace(mean=0)
        return conclusion(difference) if {*pair} <= {*self.among} else "not ranked"


def _confounds(table: ScoreTable, outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Says what else a difference between two of this table's variants compares."""
    if keys := analysis.if_unequal((each.trained_keys, each.name) for each in outcomes):
        yield f"The variants trained on different numbers of keys, so a difference compares that too: {keys}."
    if table.protocol == "context" and len({bool(each.memory) for each in outcomes}) > 1:
        yield "A variant with memory is streamed here, and one without is scored in chunks, so their gains differ too."


class Findings:
    """Holds all that a study found.

    Attributes:
        rankings: Each table's ranking at each of its lengths.
        main_table: The table of the first protocol that gives a headline score, or else of the harness's first task.
    """

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self._names = {each.corpus: each.variant.measured_on.name for each in outcomes}
        results = Results.join([outcome.results for outcome in outcomes])
        self.tables = analysis.make_tables(results.rows, self._names, results.by_document)
        for table in self.tables:
            scored = [each for each in outcomes if table.has_values(each.name)]
            table.remarks |= dict.fromkeys(_confounds(table, scored))
            if table.protocol != HARNESS:
                table.scored |= {each.variant.evaluator.amount(table.protocol): None for each in scored}
        self.by_variant = {outcome.name: finding_of(outcome, self.tables) for outcome in outcomes}
        self.rankings = {table: {n: Ranking(table, n, self.by_variant) for n in table.lengths} for table in self.tables}
        self._headlines = [each for each in self.tables if each.metric in (BITS_PER_BYTE, EXACT_MATCH)]
        self.main_table = next(iter(self._headlines or [x for x in self.tables if x.protocol == HARNESS]), None)

    def _ranks(self, variant: str) -> dict[str, dict[int, Rank | None]]:
        """Returns a variant's rank by its headline score, under each protocol at each length."""
        own = (table for table in self._headlines if variant in table.values)
        return {table.protocol: {n: x.ranks.get(variant) for n, x in self.rankings[table].items()} for table in own}

    @property
    def score_tables(self) -> list[TextTable]:
        return [table.as_text_table() for table in self.tables]

    @property
    def finding_tables(self) -> list[TextTable]:
        """Holds a table of findings for each corpus."""
        found = [each for each in self.by_variant.values() if each.extrapolates_to or each.gain or each.note]
        by_corpus = analysis.grouped((each.outcome.corpus, each) for each in found)
        several = len(by_corpus) > 1
        return [self._text_table("Findings" + f" on {self._names[x]}" * several, own) for x, own in by_corpus.items()]

    def _text_table(self, title: str, findings: Sequence[Finding]) -> TextTable:
        """A column is left out unless some variant has a cell in it."""
        protocols = dict.fromkeys(protocol for each in findings for protocol in each.extrapolates_to)
        ranks = {each.outcome.name: next(iter(self._ranks(each.outcome.name).values()), {}) for each in findings}
        lengths = sorted({length for own in ranks.values() for length in own})

        def cells(each: Finding) -> dict[str, str | None]:
            row: dict[str, str | None] = {"variant": each.outcome.name, "learned": each.learned_in_words}
            row |= {f"rank at {n:,}": str(ranks[each.outcome.name].get(n) or "") for n in lengths}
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

    def answer_rows(self) -> Iterator[Row]:
        for name, each in self.by_variant.items():
            row: Row = {"variant": name, "corpus": each.outcome.corpus, "seeds": len(each.outcome.metrics)}
            row |= {"learned": None if each.learned is None else len(each.learned), "note": each.note, **each.copying}
            if each.gain:
                row |= {"gains": each.gain.conclusion, "gain_length": each.gain.length, "gain": each.gain.bits.mean}
            for protocol, length in (each.extrapolates_to or {"context" if each.gain else "": None}).items():
                *_, at_the_longest = None, *self._ranks(name).get(protocol, {}).values()
                yield row | {"protocol": protocol, "holds_to": length, "rank": at_the_longest and at_the_longest.exact}

    def summary_rows(self) -> Iterator[Row]:
        for table, by_length in self.rankings.items():
            for variant, length in itertools.product(table.values, by_length):
                row = table.row(length, table.estimate(variant, length)) | {"variant": variant}
                row["note"] = " ".join(table.reasons.get((variant, length), ()))
                rank = by_length[length].ranks.get(variant)
                yield row | ({"rank": rank.exact, "best_rank": rank.best, "worst_rank": rank.worst} if rank else {})

    def difference_rows(self) -> Iterator[Row]:
        """A row's `verdict` is by the pair's own interval, and its `holm_verdict` after the correction."""
        keys = {name: each.outcome.trained_keys for name, each in self.by_variant.items()}
        for table, length, ranking in [(x, *each) for x, own in self.rankings.items() for each in own.items()]:
            for (a, b), each in ranking.differences.items():
                row = table.row(length, each) | {"variant": a, "minus": b, "keys": keys[a], "minus_keys": keys[b]}
                row |= {"p": each.p_value, "verdict": conclusion(each), "holm_p": ranking.corrected.get((a, b))}
                yield row | {"holm_verdict": ranking.conclusion((a, b))}
