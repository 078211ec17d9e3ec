"""Measures a corpus in bits per byte."""

import math

from relpos_jax.data.corpus import Corpus, Split
from relpos_jax.errors import RelposError
from relpos_jax.evaluation import protocols
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.metrics import BITS_PER_BYTE, PERPLEXITY, ByPosition, Score
from relpos_jax.evaluation.scorer import Scorer


class TextEvaluator(Evaluator):
    metrics = (BITS_PER_BYTE, PERPLEXITY)
    length_label = "length"
    dataset: Corpus

    @property
    def _whole_split(self) -> Split:
        return self.dataset.splits[self.config.eval.split]

    @property
    def _split(self) -> Split:
        return self._whole_split.head(self.config.eval.max_tokens)

    @property
    def _is_capped(self) -> bool:
        return len(self._split) < len(self._whole_split)

    def check(self) -> None:
        if "memory_length" in self.config.eval.model:
            raise RelposError("On text, eval.lengths sets the memory at evaluation, so model.memory_length would not.")
        super().check()

    def idle_options(self, protocol: str) -> set[str]:
        idle = super().idle_options(protocol) | {"problems"}
        if not self._is_capped:
            idle.add("max_tokens")
        return idle

    def scope(self) -> str | None:
        if not self._is_capped:
            return None
        scored, total = len(self._split), len(self._whole_split)
        return f"Scoring the first {scored} of {total} tokens. eval.max_tokens=none scores all."

    def tokens_at(self, length: int) -> int:
        return length

    def keys_seen(self, protocol: str, length: int) -> int:
        # `memory` replaces the window that the model was trained with, but not one asked for now.
        if protocol == "memory" and "window" not in self.config.eval.model:
            return length
        return min(length, self.config.eval_model.window or length)

    def score(self, scorer: Scorer, protocol: str, length: int) -> Score:
        sums = self._add_up(scorer, protocol, length)
        nats, tokens = float(sums.nats.sum()), int(sums.counts.sum())
        loss = nats / tokens
        values = {
            BITS_PER_BYTE: nats / math.log(2) / self._split.count_bytes(),
            PERPLEXITY: math.inf if loss > 700 else math.exp(loss),
        }
        return Score(values, loss, tokens, by_position=sums if protocol == "chunked" else None)

    def _add_up(self, scorer: Scorer, protocol: str, length: int) -> ByPosition:
        split, options = self._split, self.config.eval
        if protocol == "chunked":
            return protocols.score_windows(scorer, split, length, length, options.batch_size)
        if protocol == "sliding":
            stride = options.stride or max(length // 2, 1)
            return protocols.score_windows(scorer, split, length, stride, options.batch_size)
        window = self.keys_seen(protocol, length)
        segment_length = self.segment_length
        if options.segment_length is None and scorer.config.scheme.is_relative():
            segment_length = max(segment_length, protocols.fastest_segment(split, window))
        return protocols.score_stream(scorer, split, window, segment_length, options.batch_size)
