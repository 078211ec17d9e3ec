"""Measures a corpus in bits per byte, and how much of its context a model uses."""

import dataclasses
import functools
import math
from typing import Self

import numpy as np

from relpos_jax.data.corpus import Corpus, Split
from relpos_jax.data.tokenizers import load_tokenizer
from relpos_jax.errors import RelposError
from relpos_jax.evaluation import context_use, protocols
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.metrics import (
    BITS_PER_BYTE,
    OF_CONTEXT,
    PERPLEXITY,
    ByPosition,
    Gap,
    Metric,
    Score,
    perplexity,
)
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.runs.origins import Origin, open_origin
from relpos_jax.runs.settings import Settings
from relpos_jax.runs.weights import fitting_weights
from relpos_jax.schemes.base import is_built_in

# A model holds at a length while its bits per byte are within this share of those at the training length.
_SLACK = 0.02

_Readers = tuple[context_use.Reader, context_use.Reader | None]


class TextEvaluator(Evaluator):
    metrics = (BITS_PER_BYTE, PERPLEXITY)
    length_label = "length"
    dataset: Corpus
    _readers: _Readers | None = None

    @property
    def _whole_split(self) -> Split:
        return self.dataset.splits[self.config.eval.split]

    @property
    def _split(self) -> Split:
        return self._whole_split.head(self.config.eval.max_tokens)

    @property
    def _is_capped(self) -> bool:
        return len(self._split) < len(self._whole_split)

    @property
    def _short(self) -> int:
        return self.config.eval.short_length or min(self.config.eval_lengths)

    @property
    def measurements(self) -> list[tuple[str, int]]:
        return [(each, length) for each, length in super().measurements if each != "context" or length > self._short]

    def metrics_of(self, protocol: str) -> tuple[Metric, ...]:
        return OF_CONTEXT if protocol == "context" else self.metrics

    def check(self) -> None:
        if not self.measurements:
            raise RelposError(f"The protocol `context` needs a length above eval.short_length, which is {self._short}.")
        if "context" in self.config.eval.protocols:
            _ = self._selector  # Refuses one with another tokenizer.
        if "memory_length" in self.config.eval.model:
            raise RelposError("On text, eval.lengths sets the memory at evaluation, so model.memory_length would not.")
        super().check()

    def idle_options(self, protocol: str) -> set[str]:
        idle = super().idle_options(protocol) | {"problems"}
        if not self._is_capped:
            idle.add("max_tokens")
        return idle

    def implied_options(self, protocol: str) -> Settings:
        return {"short_length": self._short}

    def depends_on(self, protocol: str, length: int) -> str:
        return self._selector.record.revision if protocol == "context" and self._selector else ""

    def shows_learning(self, headline: float) -> bool:
        """It must beat the best model that looks at no context: the frequencies of the scored tokens."""
        counts = np.unique(self._split.tokens, return_counts=True)[1]
        return bool(headline < -(counts * np.log2(counts / counts.sum())).sum() / self._split.count_bytes())

    def holds(self, headline: float, at_trained_length: float) -> bool:
        return headline <= (1 + _SLACK) * at_trained_length

    def scope(self) -> str | None:
        if not self._is_capped:
            return None
        scored, total = len(self._split), len(self._whole_split)
        return f"Scoring the first {scored} of {total} tokens. eval.max_tokens=none scores all."

    def tokens_at(self, length: int) -> int:
        return length

    def why_unreached(self, length: int) -> str | None:
        longest = self._split.longest_document()
        if length <= longest:
            return None
        within = f" within eval.max_tokens = {self.config.eval.max_tokens}" if self._is_capped else ""
        return f"No query reached this length: the longest document{within} has {longest:,} tokens."

    def measure(self, scorer: Scorer, protocol: str, length: int) -> Score | Gap:
        if protocol == "memory" and not scorer.config.allows_memory:
            return Gap(f"The scheme {scorer.config.kind} has new positions in each call, so it cannot have memory.")
        return super().measure(scorer, protocol, length)

    def within_reach(self) -> Self:
        lengths = {min(length, self._split.longest_document()) for length in self.config.eval_lengths}
        return type(self)(self.config.replaced(eval={"lengths": sorted(lengths)}), self.dataset)

    def describe(self) -> str:
        split, whole = self._split, self._whole_split
        amount = f"the first {len(split):,} of {len(whole):,}" if self._is_capped else f"all {len(whole):,}"
        part = "" if self.config.eval.split == "all" else f"the {self.config.eval.split} split of "
        names = "; ".join(split.names)
        if len(split.names) < len(split.ends):
            names += f"; and {len(split.ends) - len(split.names):,} more"
        return f"{amount} tokens of {part}{self.dataset.name}. The documents: {names.removeprefix('; and ')}"

    def most_keys_in_training(self) -> int:
        if not self.config.train.steps:
            return self.config.most_keys_in_training
        own = min(self.config.training_keys, self.dataset.splits["train"].longest_document())
        return max(own, self.config.keys_at_the_origin)

    def score(self, scorer: Scorer, protocol: str, length: int) -> Score:
        if protocol == "context":
            return self._use_of_context(scorer, length)
        sums = self._add_up(scorer, protocol, length)
        nats, tokens = float(sums.nats.sum()), int(sums.counts.sum())
        loss = nats / tokens
        values = {
            BITS_PER_BYTE: nats / math.log(2) / self._split.count_bytes(),
            PERPLEXITY: perplexity(loss),
        }
        by_reach = self._by_reach(sums, protocol, scorer.config.most_keys(length))
        return Score(values, loss, by_reach, by_position=sums if protocol == "chunked" else None)

    def _by_reach(self, sums: ByPosition, protocol: str, window: int) -> np.ndarray:
        """A token sees back to the start of its chunk or, in a stream, of its document, but only within the window."""
        by_place = sums.counts[: window - 1]
        if protocol == "memory":
            lengths = np.sort(self._split.document_lengths())
            by_place = len(lengths) - np.searchsorted(lengths, np.arange(window - 1), side="right")
        return np.append(by_place, len(self._split) - by_place.sum())

    def _add_up(self, scorer: Scorer, protocol: str, length: int) -> ByPosition:
        split, options = self._split, self.config.eval
        if protocol == "chunked":
            return protocols.score_windows(scorer, split, length, length, options.batch_size)
        if protocol == "sliding":
            stride = options.stride or max(length // 2, 1)
            return protocols.score_windows(scorer, split, length, stride, options.batch_size)
        window = scorer.config.most_keys(length)
        segment_length = self.segment_length
        # Only our own relative schemes are known to score the same in any segments.
        if (
            options.segment_length is None
            and scorer.config.is_relative
            and all(map(is_built_in, scorer.config.schemes))
        ):
            segment_length = max(segment_length, protocols.fastest_segment(split, window))
        return protocols.score_stream(scorer, split, window, segment_length, options.batch_size)

    def _use_of_context(self, scorer: Scorer, length: int) -> Score:
        if self._readers is None or self._readers[0].scorer is not scorer:
            self._readers = self._make_readers(scorer)
        own, other = self._readers
        limit = self._selector and self._selector.model.longest_segment(self._selector.record.segment_length)
        if limit and length > limit:
            return context_use.score(own, length, Gap(f"The model that picks key tokens has only {limit} positions."))
        return context_use.score(own, length, other)

    def _make_readers(self, scorer: Scorer) -> _Readers:
        """Of the model, and of any other that picks the key tokens."""
        own = context_use.Reader(scorer, self._split, self._short, self.config.eval.batch_size)
        if self._selector is None:
            return own, None
        model = self._selector.model
        other = dataclasses.replace(scorer, config=model, params=fitting_weights(self._selector, model, scorer.mesh))
        return own, dataclasses.replace(own, scorer=other)

    @functools.cached_property
    def _selector(self) -> Origin | None:
        name = self.config.eval.key_tokens_from
        if name is None:
            return None
        origin = open_origin(name)
        if load_tokenizer(origin.data.get("tokenizer", "bytes")).definition != self.dataset.tokenizer.definition:
            raise RelposError(f"eval.key_tokens_from: {name} has another tokenizer, so its tokens are not these.")
        return origin
