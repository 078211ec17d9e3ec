"""What a study found, for each variant: whether it learned, how far it holds, and whether it gains from length."""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from relpos_jax.evaluation.metrics import CONTEXT_GAIN
from relpos_jax.study.outcome import Outcome
from relpos_jax.study.sheets import Sheet
from relpos_jax.study.statistics import Estimate
from relpos_jax.study.summary import Table, show
from relpos_jax.tables import Row

COLUMNS = ("variant", "corpus", "rank", "learned", "seeds", "protocol", "holds_to", "gains", "gain_length", "gain")

METHOD = (
    "A run learned a task if its exact match is 0.9 or more at the trained size, or at the shortest if it did not "
    "train on the task. It learned a text if it beats the tokens' frequencies. A variant holds while the mean of those "
    "runs stays at 0.9 or, on text, while the tokens past the training length cost at most 2% more bits than at that "
    "length, under that protocol or in chunks if that is better. A rank is by the score under the first protocol, and "
    "spans every place that the data allow."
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
    def verdict(self) -> str:
        if not self.bits.separated:
            return "no"
        return "yes" if self.bits.mean > 0 else "loses"


@dataclasses.dataclass(frozen=True)
class Answer:
    """
    Attributes:
        learned: The seeds that did. None if no length that it trained on was measured, and it fails at the others.
        holds_to: For each protocol, the longest length up to which the mean of those seeds holds.
        ranks: For each protocol and each length, if it has one there.
    """

    variant: str
    corpus: str
    training_length: int
    seeds: int
    learned: tuple[int, ...] | None
    holds_to: dict[str, int | None]
    gain: Gain | None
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

    def is_ranked_at(self, length: int) -> bool:
        return length <= self.training_length or not self.never_learned

    @property
    def first_ranks(self) -> dict[int, Rank | None]:
        return next(iter(self.ranks.values()), {})


def find_answer(outcome: Outcome, tables: Sequence[Table]) -> Answer:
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

    def first_failure(protocol: str) -> int | None:
        # A protocol that already breaks the model at the trained length is no standard for it to keep.
        standard = min((mean(each, base) for each in (protocol, "chunked") if each in scores), key=headline.cost)
        onwards = lengths[lengths.index(base) :]
        holds = {n: evaluator.holds(mean(protocol, n), standard, share_past_training(protocol, n)) for n in onwards}
        return next((n for n in onwards if not holds[n]), None)

    def holds_to(protocol: str) -> int | None:
        return max((n for n in lengths if base <= n < (first_failure(protocol) or math.inf)), default=None)

    reaches = {protocol: holds_to(protocol) for protocol in scores}
    first = next(iter(scores), None)
    return Answer(
        variant=name,
        corpus=outcome.variant.measured_on.fingerprint[:12],
        training_length=training_length,
        seeds=len(outcome.metrics),
        learned=tuple(learned) if is_known else None,
        holds_to=reaches,
        gain=_gain(name, tables, reaches.get("chunked") or reaches.get(first or "")),
    )


def _gain(variant: str, tables: Sequence[Table], holds_to: int | None) -> Gain | None:
    """At the longest length at which it holds or, if the gain was measured at none of those, at the next."""
    for table in tables:
        if table.metric == CONTEXT_GAIN:
            gains = [Gain(length, bits) for length in table.lengths if (bits := table.estimate(variant, length))]
            held = [each for each in gains if each.length <= (holds_to or 0)]
            return held[-1] if held else next(iter(gains), None)
    return None


def answer_sheets(answers: Sequence[Answer], names: dict[str, str]) -> list[Sheet]:
    """One for each corpus. `names` are the corpora's, by fingerprint."""
    corpora = dict.fromkeys(each.corpus for each in answers)
    titles = {corpus: "The answer" + (f" on {names[corpus]}" if len(corpora) > 1 else "") for corpus in corpora}
    return [_sheet(titles[corpus], [each for each in answers if each.corpus == corpus]) for corpus in corpora]


def _sheet(title: str, answers: Sequence[Answer]) -> Sheet:
    protocols = list(dict.fromkeys(protocol for each in answers for protocol in each.holds_to))
    has_gains = any(each.gain for each in answers)
    ranked_at = sorted({length for each in answers for length, rank in each.first_ranks.items() if rank})

    def cells(answer: Answer) -> Iterator[str]:
        yield from (answer.variant, _learned(answer))
        yield from (str(answer.first_ranks.get(length) or "-") for length in ranked_at)
        yield f"{answer.training_length:,}"
        for protocol in protocols:
            length = answer.holds_to.get(protocol)
            yield f"{length:,}" if length else "-"
        if has_gains:
            gain = answer.gain if answer.learned != () else None
            yield f"{gain.verdict}: {show(gain.bits, '+')} at {gain.length:,}" if gain else "-"

    header = ["variant", "learned", *(f"rank at {length:,}" for length in ranked_at), "trained at"]
    header += [f"holds to, {protocol}" for protocol in protocols]
    if has_gains:
        header.append("gains from length, in bits a token")
    return Sheet(title, [header, *(list(cells(each)) for each in answers)], METHOD)


def _learned(answer: Answer) -> str:
    if answer.learned is None:
        return "not measured"
    if not answer.never_learned:
        return "yes"
    return f"{len(answer.learned)} of {answer.seeds} seeds" if answer.learned else "never"


def answer_rows(answers: Sequence[Answer]) -> Iterator[Row]:
    for each in answers:
        row: Row = {"variant": each.variant, "corpus": each.corpus, "seeds": each.seeds}
        row["learned"] = None if each.learned is None else len(each.learned)
        if each.gain:
            row |= {"gains": each.gain.verdict, "gain_length": each.gain.length, "gain": each.gain.bits.mean}
        for protocol, length in (each.holds_to or {"context": None}).items():
            ranks = each.ranks.get(protocol, {})
            at_the_longest = ranks[max(ranks)] if ranks else None
            yield row | {"protocol": protocol, "holds_to": length, "rank": at_the_longest and at_the_longest.exact}
