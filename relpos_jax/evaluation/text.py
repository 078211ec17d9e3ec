"""Measures a corpus in bits per byte, and how much of its context a model uses."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Self

import jax
import numpy as np

from relpos_jax.config.layering import Settings
from relpos_jax.data.corpus import Corpus, HeldOut
from relpos_jax.data.split import Split
from relpos_jax.data.tokenizers import load_tokenizer
from relpos_jax.errors import RelposError
from relpos_jax.evaluation import context_use, protocols
from relpos_jax.evaluation.batching import longest_that_fits
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.intervals import ByUnit, add_up
from relpos_jax.evaluation.metrics import (
    BITS_PER_BYTE,
    OF_CONTEXT,
    PERPLEXITY,
    Mean,
    Metric,
    Missing,
    Score,
    perplexity,
)
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.model.architectures import build
from relpos_jax.runs.base_models import BaseModel, open_base_model
from relpos_jax.runs.weights import weights_to_measure

_SHORTEST_DEFAULT = 16

_Readers = tuple[context_use.Reader, context_use.Reader | None]


class TextEvaluator(Evaluator):
    metrics = (BITS_PER_BYTE, PERPLEXITY)
    length_label = "length"
    dataset: Corpus
    _readers: _Readers | None = None

    @property
    def _checked(self) -> HeldOut:
        checked = self.dataset.checked(name := self.config.eval.split)
        if self.config.eval.score_trained_text:
            return HeldOut(self.dataset.splits[name], checked.share_trained_on)
        return checked

    @property
    def _whole_split(self) -> Split:
        return self._checked.split

    @property
    def _split(self) -> Split:
        return self._whole_split.head(self.config.eval.max_tokens)

    def default_lengths(self, training_length: int) -> tuple[int, ...]:
        """Lengths that the text or the device cannot reach give way to the longest power of two that they can."""
        model, mesh = self.config.eval_model, self.config.mesh
        fits = (
            longest_that_fits(model, jax.local_devices(), shards=mesh.fsdp * mesh.context * mesh.tensor) * mesh.context
        )
        reach = min(self._split.longest_document() or training_length, fits)
        wanted = super().default_lengths(training_length)
        if wanted[-1] <= reach:
            return wanted
        longest = 2 ** (reach.bit_length() - 1)
        lengths = [n for n in wanted if n <= reach] or [
            n for n in (longest // 16, longest // 4) if n >= _SHORTEST_DEFAULT
        ]
        return (*lengths, longest) if longest > max(lengths, default=0) else tuple(lengths)

    @property
    def _is_capped(self) -> bool:
        return len(self._split) < len(self._whole_split)

    @property
    def _short(self) -> int:
        return self.config.eval.short_length or min(self.lengths)

    @property
    def measurements(self) -> list[tuple[str, int]]:
        return [(each, length) for each, length in super().measurements if each != "context" or length > self._short]

    def metrics_of(self, protocol: str) -> tuple[Metric, ...]:
        return OF_CONTEXT if protocol == "context" else self.metrics

    def check(self) -> None:
        _ = self._whole_split  # Refuses one that the corpus lacks.
        if self.config.eval.protocols and not self.measurements:
            raise RelposError(f"The protocol `context` needs a length above eval.short_length, which is {self._short}.")
        if "context" in self.config.eval.protocols:
            _ = self._selector  # Refuses one with another tokenizer.
        if self.config.eval_model.memory_length != self.config.model.memory_length:
            raise RelposError("model.memory_length has no effect when scoring text. Set eval.lengths.")
        super().check()

    def idle_options(self, protocol: str) -> set[str]:
        idle = super().idle_options(protocol) | {"problems"}
        if not self._is_capped:
            idle.add("max_tokens")
        return idle

    def implied_options(self, protocol: str) -> Settings:
        return {"short_length": self._short}

    def depends_on(self, protocol: str) -> str:
        return self._selector.record.revision if protocol == "context" and self._selector else ""

    def shows_learning(self, headline: float) -> bool:
        """The model must beat the best model that looks at no context: the frequencies of the scored tokens."""
        counts = self._split.count_tokens()
        return bool(headline < -(counts * np.log2(counts / counts.sum())).sum() / self._split.count_bytes())

    def left_out(self) -> str | None:
        return self._checked.note

    def share_trained_on(self) -> float | None:
        return self._checked.share_trained_on

    def tokens_at(self, length: int) -> int:
        return length

    def why_unreached(self, length: int) -> str | None:
        longest = self._split.longest_document()
        if not longest:
            return "Every document was trained on."
        if length <= longest:
            return None
        within = f" within eval.max_tokens = {self.config.eval.max_tokens}" if self._is_capped else ""
        return f"No query reached this length: the longest document{within} has {longest:,} tokens."

    def within_reach(self) -> Self:
        lengths = {min(length, self._split.longest_document() or length) for length in self.lengths}
        return type(self)(self.config.replaced(eval={"lengths": sorted(lengths)}), self.dataset)

    def amount(self, protocol: str) -> str:
        tokens = f"the first {len(self._split):,} tokens (eval.max_tokens)" if self._is_capped else "every token"
        return f"{tokens}, in bits gained over a context of {self._short:,}" if protocol == "context" else tokens

    def describe(self) -> str:
        split, whole = self._split, self._whole_split
        amount = f"the first {len(split):,} of {len(whole):,}" if self._is_capped else f"all {len(whole):,}"
        part = "" if self.config.eval.split == "all" else f"the {self.config.eval.split} split of "
        names = "; ".join(split.names)
        if len(split.names) < len(split.ends):
            names += f"; and {len(split.ends) - len(split.names):,} {'more' if names else 'with no names'}"
        share = self.share_trained_on()
        overlap = self.left_out() or (f"The training text has {100 * share:.2g}% of it too." if share else None)
        sentences = (f"{amount} tokens of {part}{self.dataset.name}.", overlap, "The documents:")
        return " ".join([*filter(None, sentences), names.removeprefix("; and ") or "none"])

    def score(self, scorer: Scorer, protocol: str, length: int) -> Score:
        if protocol == "context":
            return self._use_of_context(scorer, length)
        split, options = self._split, self.config.eval
        stride = length if protocol == "chunked" else options.stride or max(length // 2, 1)
        losses: Iterable[protocols.Losses]
        if protocol == "memory":
            losses = self._stream(scorer, length)
        else:
            losses = protocols.score_windows(scorer, split, length, stride, options.batch_size)
        if ("context", length) in self.measurements:
            losses = self._readers_of(scorer)[0].note(protocol, length, losses)
        sums = add_up(losses, split, length, None if protocol == "memory" else stride)

        bits, loss = ByUnit(sums.nats / math.log(2), sums.bytes), ByUnit(sums.nats, sums.tokens).mean(len(split))
        means: dict[Metric, Mean | Missing] = {
            BITS_PER_BYTE: bits.mean(len(split)),
            PERPLEXITY: loss.mapped(perplexity),
        }
        window, counts = scorer.config.most_keys(length), sums.by_position.counts
        by_reach = np.append(counts[: window - 1], counts[window - 1 :].sum())
        return Score(means, loss.value, by_reach, sums.by_position if protocol == "chunked" else None, by_unit=bits)

    def _stream(self, scorer: Scorer, length: int) -> Iterator[protocols.Losses]:
        options, window = self.config.eval, scorer.config.most_keys(length)
        may_recut = options.segment_length is None
        return protocols.score_memory(scorer, self._split, window, self.segment_length, options.batch_size, may_recut)

    def _use_of_context(self, scorer: Scorer, length: int) -> Score:
        own, other = self._readers_of(scorer)
        limit = self._selector and self._selector.model.longest_segment(self._selector.record.lengths.positions)
        if limit and length > limit:
            return context_use.score(
                own, length, Missing(f"The model that picks key tokens has only {limit} positions.")
            )
        return context_use.score(own, length, other)

    def _readers_of(self, scorer: Scorer) -> _Readers:
        if self._readers is None or self._readers[0].scorer is not scorer:
            self._readers = self._make_readers(scorer)
        return self._readers

    def _make_readers(self, scorer: Scorer) -> _Readers:
        """Returns a reader for the model, and one for any other model that picks the key tokens."""
        own = context_use.Reader(scorer, self._split, self._short, self.config.eval.batch_size, self._stream)
        if self._selector is None:
            return own, None
        model = self._selector.model
        params = weights_to_measure(self._selector, model, scorer.mesh)
        other = dataclasses.replace(scorer, model=build(model), params=params)
        return own, dataclasses.replace(own, scorer=other)

    @functools.cached_property
    def _selector(self) -> BaseModel | None:
        name = self.config.eval.key_tokens_from
        if name is None:
            return None
        base = open_base_model(name)
        if load_tokenizer(base.tokenizer or "bytes").definition != self.dataset.tokenizer.definition:
            raise RelposError(f"eval.key_tokens_from: {name} has another tokenizer, so its tokens are not these.")
        return base
