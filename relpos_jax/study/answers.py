"""What a study found, for each variant: whether it learned, how far it holds, and whether it gains from length."""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence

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
    "runs stays at 0.9, or within 2% of its bits per byte at the trained length, under that protocol or in chunks if "
    "that is better. It is ranked by how far it holds under the first protocol, and only if every seed learned."
)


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
        last_cost: The headline's cost under the first protocol, at the first length that does not hold, or the last.
        rank: Among the variants on its corpus, by `holds_to`. It has none unless every seed learned.
    """

    variant: str
    corpus: str
    training_length: int
    seeds: int
    learned: tuple[int, ...] | None
    holds_to: dict[str, int | None]
    last_cost: float
    gain: Gain | None
    rank: int | None = None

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
    def reach(self) -> int:
        """Under the first protocol."""
        return next(iter(self.holds_to.values()), None) or 0


def find_answers(outcomes: Sequence[Outcome], tables: Sequence[Table]) -> list[Answer]:
    """By corpus, and within one from the best down. Variants that hold as far as each other share a rank."""
    by_corpus: dict[str, list[Answer]] = {}
    for outcome in outcomes:
        answer = _answer(outcome, [table for table in tables if outcome.name in table.values])
        by_corpus.setdefault(answer.corpus, []).append(answer)

    answers = []
    for group in by_corpus.values():
        ranked = [each for each in group if each.learned and not each.never_learned]
        for each in sorted(ranked, key=lambda each: (-each.reach, each.last_cost)):
            answers.append(dataclasses.replace(each, rank=1 + sum(other.reach > each.reach for other in ranked)))
        answers += sorted((each for each in group if each not in ranked), key=lambda each: -len(each.learned or ()))
    return answers


def _answer(outcome: Outcome, tables: Sequence[Table]) -> Answer:
    name, evaluator = outcome.name, outcome.variant.evaluator
    headline, training_length = evaluator.metrics[0], outcome.variant.config.training_length
    scores = {table.protocol: table.values[name] for table in tables if table.metric == headline}
    lengths = sorted(outcome.variant.config.eval_lengths)
    # Where no trained length was measured, the shortest stands in. It can show learning, but not a lack of it.
    base = max((length for length in lengths if length <= evaluator.trained_size()), default=lengths[0])

    at_base = [by_length[base] for by_length in scores.values()]
    learned = [
        seed
        for seed in outcome.metrics
        if any(evaluator.shows_learning(each[seed]) for each in at_base if seed in each)
    ]
    is_known = bool(scores) and (base <= training_length or len(learned) == len(outcome.metrics))

    def mean(protocol: str, length: int) -> float:
        values = [scores[protocol][length].get(seed, math.nan) for seed in learned]
        return statistics.fmean(values) if values else math.nan

    def first_failure(protocol: str) -> int | None:
        # A protocol that already breaks the model at the trained length is no standard for it to keep.
        standard = min((mean(each, base) for each in (protocol, "chunked") if each in scores), key=headline.cost)
        onwards = lengths[lengths.index(base) :]
        return next((n for n in onwards if not evaluator.holds(mean(protocol, n), standard)), None)

    def holds_to(protocol: str) -> int | None:
        return max((n for n in lengths if base <= n < (first_failure(protocol) or math.inf)), default=None)

    reaches = {protocol: holds_to(protocol) for protocol in scores}
    first = next(iter(scores), None)
    last_cost = headline.cost(mean(first, first_failure(first) or lengths[-1])) if first else math.nan
    return Answer(
        variant=name,
        corpus=outcome.variant.measured_on.fingerprint[:12],
        training_length=training_length,
        seeds=len(outcome.metrics),
        learned=tuple(learned) if is_known else None,
        holds_to=reaches,
        last_cost=math.inf if math.isnan(last_cost) else last_cost,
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

    def cells(answer: Answer) -> Iterator[str]:
        yield from (answer.variant, str(answer.rank or "none"), _learned(answer))
        for protocol in protocols:
            length = answer.holds_to.get(protocol)
            yield f"{length:,} ({length / answer.training_length:.3g}x)" if length else "-"
        if has_gains:
            gain = answer.gain if answer.learned != () else None
            yield f"{gain.verdict}: {show(gain.bits, '+')} at {gain.length:,}" if gain else "-"

    header = ["variant", "rank", "learned", *(f"holds to, {protocol}" for protocol in protocols)]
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
        row: Row = {"variant": each.variant, "corpus": each.corpus, "rank": each.rank, "seeds": each.seeds}
        row["learned"] = None if each.learned is None else len(each.learned)
        if each.gain:
            row |= {"gains": each.gain.verdict, "gain_length": each.gain.length, "gain": each.gain.bits.mean}
        for protocol, length in (each.holds_to or {"context": None}).items():
            yield row | {"protocol": protocol, "holds_to": length}
