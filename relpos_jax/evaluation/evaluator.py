"""The one interface behind which text and tasks are measured."""

import abc
import copy
import dataclasses
import functools
import hashlib
import math
from typing import ClassVar, Self

from relpos_jax.config.layering import Settings
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.dataset import Dataset, check_vocabulary
from relpos_jax.errors import RelposError, SeesTargetsError
from relpos_jax.evaluation.metrics import Metric, Missing, Score
from relpos_jax.evaluation.scorer import Scorer


class Evaluator(abc.ABC):
    """Measures what `config.eval` asks for, on one dataset.

    Attributes:
        metrics: What each measurement gives. The first is the headline, which tables show and a sweep picks by.
        length_label: What `eval.lengths` counts.
    """

    metrics: ClassVar[tuple[Metric, ...]]
    length_label: ClassVar[str]

    def __init__(self, config: RunConfig, dataset: Dataset) -> None:
        self.config = config
        self.dataset = dataset

    @functools.cached_property
    def lengths(self) -> tuple[int, ...]:
        return self.config.eval.lengths or self.default_lengths(self.config.training_length)

    def default_lengths(self, training_length: int) -> tuple[int, ...]:
        return tuple(training_length * times for times in (1, 4, 16))

    @property
    def measurements(self) -> list[tuple[str, int]]:
        """Lists the pairs of a protocol and a length that are measured."""
        return [(protocol, length) for protocol in self.config.eval.protocols for length in self.lengths]

    def metrics_of(self, protocol: str) -> tuple[Metric, ...]:
        """Returns the metrics that a protocol gives, in the order of their rows."""
        return self.metrics

    def check(self) -> None:
        """Refuses what `measure` cannot do, before any time is spent on training."""
        stride, shortest = self.config.eval.stride, min(self.lengths)
        if "sliding" in self.config.eval.protocols and stride and stride > shortest:
            raise RelposError(f"eval.stride ({stride}) is above the length {shortest}, and would skip tokens.")
        if "memory" in self.config.eval.protocols and self.tokens_at(shortest) <= self.config.eval_model.sinks:
            raise RelposError(f"eval.lengths: {shortest} leaves no room beside model.sinks.")
        check_vocabulary(self.dataset, self.config.eval_model.vocab_size)

    def measure(self, scorer: Scorer, protocol: str, length: int) -> Score | Missing:
        if protocol == "memory" and not scorer.config.allows_memory:
            return Missing(f"The scheme {scorer.config.kind} has new positions in each call, so it cannot have memory.")
        if reason := self.why_unreached(length):
            return Missing(reason)
        streams = protocol == "memory" or (protocol == "context" and scorer.config.memory_length)
        at_once = self.segment_length if streams else self.tokens_at(length)
        if self.most_positions is not None and at_once > self.most_positions:
            return Missing(f"It needs {at_once} positions, and the scheme has trained {self.most_positions}.")
        try:
            score = self.score(scorer, protocol, length)
        except SeesTargetsError as error:
            return Missing(str(error))
        if not math.isfinite(score.loss):
            return Missing("The model's loss is not finite.")
        return score

    def rehearse(self, scorer: Scorer, protocol: str, length: int) -> str:
        """Goes through a measurement without running the model, and returns a digest of its programs and batches."""
        others = self.depends_on(protocol), self.left_out(), self.share_trained_on()
        digest = hashlib.sha256(repr(others).encode())
        copy.copy(self).measure(dataclasses.replace(scorer, rehearsal=digest.update), protocol, length)
        return digest.hexdigest()

    @property
    def most_positions(self) -> int | None:
        """Returns the most positions in one pass, if the scheme has a limit."""
        return self.config.eval_model.longest_segment(self.config.trained_lengths.positions)

    @property
    def segment_length(self) -> int:
        """Returns the length of a segment under the protocol `memory`."""
        trained = self.config.train.segment_length
        return self.config.eval.segment_length or min(trained, self.most_positions or trained)

    def idle_options(self, protocol: str) -> set[str]:
        """Returns the options under `eval` that have no effect on this protocol's scores here."""
        idle = set()
        if protocol != "sliding":
            idle.add("stride")
        if protocol != "memory" and not (protocol == "context" and self.config.model.memory_length):
            idle.add("segment_length")
        if protocol != "context":
            idle |= {"short_length", "key_tokens_from"}
        if self.config.eval.checkpoint == "newest":
            idle.add("checkpoint")
        return idle

    def implied_options(self, protocol: str) -> Settings:
        """Returns the derived eval settings that belong in a result's key."""
        return {}

    def depends_on(self, protocol: str) -> str:
        """Identifies what else affects a measurement, beside the weights, the programs and the batches."""
        return ""

    def why_unreached(self, length: int) -> str | None:
        """Says why there is nothing to score at this length, if that is so."""
        return None

    def within_reach(self) -> Self:
        """Cuts the lengths to what the data reaches, so that validation has a score. That changes no score."""
        return self

    def left_out(self) -> str | None:
        """Says what is not scored because it was trained on."""
        return None

    def share_trained_on(self) -> float | None:
        """Returns the share of the split's text that was trained on, left out or not. None means that it is unknown."""
        return None

    @abc.abstractmethod
    def score(self, scorer: Scorer, protocol: str, length: int) -> Score: ...

    @abc.abstractmethod
    def tokens_at(self, length: int) -> int:
        """Returns the number of tokens in a chunk or a problem of this length."""

    def trained_size(self) -> int:
        """Returns the length up to which training asked for what is measured."""
        return self.config.training_length

    @abc.abstractmethod
    def shows_learning(self, headline: float) -> bool:
        """Returns whether a model with this score at a trained length has learned."""

    @abc.abstractmethod
    def amount(self, protocol: str) -> str:
        """Says how much is scored, for a table's caption."""

    @abc.abstractmethod
    def describe(self) -> str:
        """Says what is scored, for a report."""
