"""The protocol `context`: what the same tokens gain from a long context over a short one.

The long context is the token's chunk, as under `chunked`. The short one is a window of at most `short` tokens and at
least half that, computed afresh, so that nothing further back reaches it through the layers. Only tokens that have more
than `short` in their chunk are compared, so neither side has a cold start.

A model that trained with memory has hardly met a fresh window. For it, both sides stream, as under `memory`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from relpos_jax.data.split import Split
from relpos_jax.evaluation import protocols
from relpos_jax.evaluation.intervals import independent_units, mean_over
from relpos_jax.evaluation.metrics import (
    CONTEXT_GAIN,
    KEY_TOKEN_GAIN,
    KEY_TOKEN_PERPLEXITY,
    Mean,
    Metric,
    Missing,
    Score,
    perplexity,
)
from relpos_jax.evaluation.scorer import Scorer

# In nats. LongPPL's thresholds (Fang et al., 2024): a key token gains more than the first, and then loses less.
_KEY_GAIN, _KEY_LOSS = 2.0, 2.0

# In nats. Two float32 programs that compute the same loss can differ by this much, which is no gain.
_ROUNDING = 1e-4


class Compared(NamedTuple):
    """The losses in nats of the tokens that are compared, with a short context and with a long one."""

    short: np.ndarray
    long: np.ndarray

    @property
    def gains(self) -> np.ndarray:
        gains = self.short.astype(np.float64) - self.long
        return np.where(np.abs(gains) < _ROUNDING, 0, gains)

    @property
    def is_key(self) -> np.ndarray:
        return (self.gains > _KEY_GAIN) & (self.long < _KEY_LOSS)


@dataclasses.dataclass
class Reader:
    """Reads one split with one model. `stream` gives its losses under `memory`, for a window."""

    scorer: Scorer
    split: Split
    short: int
    batch_size: int | None
    stream: Callable[[Scorer, int], Iterator[protocols.Losses]]
    _noted: dict[int, np.ndarray] = dataclasses.field(default_factory=dict, init=False)

    @property
    def streams(self) -> bool:
        return self.scorer.config.memory_length > 0

    def losses(self, length: int) -> Compared:
        compared = self.places(length) >= self.short
        long = self._noted.pop(length) if length in self._noted else self._token_losses(length, length)
        return Compared(self._in_short_windows[compared], long[compared])

    def note(self, protocol: str, length: int, losses: Iterable[protocols.Losses]) -> Iterable[protocols.Losses]:
        """Passes on another protocol's losses, and keeps them if they are those of the long context."""
        if protocol == ("memory" if self.streams else "chunked"):
            losses = list(losses)
            self._noted[length] = protocols.in_order(losses, self.split)
        return losses

    def places(self, length: int | None) -> np.ndarray:
        """Returns the place of each token in its chunk or, with no `length`, in its document."""
        return protocols.places(self.split, np.arange(len(self.split)), length)

    @functools.cached_property
    def _in_short_windows(self) -> np.ndarray:
        return self._token_losses(self.short, max(self.short // 2, 1))

    def _token_losses(self, length: int, stride: int) -> np.ndarray:
        if self.streams:
            return protocols.in_order(self.stream(self.scorer, length), self.split)
        losses = protocols.score_windows(self.scorer, self.split, length, stride, self.batch_size)
        return protocols.in_order(losses, self.split)


def score(reader: Reader, length: int, selector: Reader | Missing | None) -> Score:
    """Measures one length. `selector` is the model that picks the key tokens, if that is another, or why it cannot."""
    own, places = reader.losses(length), reader.places(length)
    (compared,) = np.nonzero(places >= reader.short)
    units = independent_units(np.searchsorted(reader.split.ends, compared, side="right"))

    means: dict[Metric, Mean | Missing] = {CONTEXT_GAIN: mean_over(units, own.gains / math.log(2))}
    is_key = _key_tokens(own, length, selector)
    if isinstance(is_key, Missing):
        means |= dict.fromkeys((KEY_TOKEN_GAIN, KEY_TOKEN_PERPLEXITY), is_key)
    else:
        means[KEY_TOKEN_GAIN] = mean_over(units[is_key], own.gains[is_key] / math.log(2))
        means[KEY_TOKEN_PERPLEXITY] = mean_over(units[is_key], own.long[is_key]).mapped(perplexity)

    before = reader.places(None) if reader.streams else places
    reach = np.minimum(before[compared], reader.scorer.config.most_keys(length) - 1)
    loss = float(own.long.mean(dtype=np.float64)) if np.isfinite(own.short).all() else math.nan
    return Score(means, loss, np.bincount(reach))


def _key_tokens(own: Compared, length: int, selector: Reader | Missing | None) -> np.ndarray | Missing:
    if isinstance(selector, Missing):
        return selector
    is_key = (selector.losses(length) if selector else own).is_key
    return is_key if is_key.any() else Missing("No token gains enough from the long context to be a key token.")
