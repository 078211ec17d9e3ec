"""The protocol `context`: what the same tokens gain from a long context over a short one.

The long context is the token's chunk, as under `chunked`. The short one is a window of at most `short` tokens and at
least half that, computed afresh, so that nothing further back reaches it through the layers. Only tokens that have more
than `short` in their chunk are compared, so neither side has a cold start.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy import special

from relpos_jax.data.corpus import Split
from relpos_jax.evaluation import protocols
from relpos_jax.evaluation.metrics import (
    CONTEXT_GAIN,
    KEY_TOKEN_GAIN,
    KEY_TOKEN_PERPLEXITY,
    Gap,
    Mean,
    Metric,
    Score,
    perplexity,
)
from relpos_jax.evaluation.scorer import Scorer

# In nats. LongPPL's thresholds (Fang et al., 2024): a key token gains more than the first, and then loses less.
_KEY_GAIN, _KEY_LOSS = 2.0, 2.0

# In nats. Two float32 programs that compute the same loss can differ by this much, which is no gain.
_ROUNDING = 1e-4

_LEAST_DOCUMENTS = 10
_BLOCKS = 20


class Losses(NamedTuple):
    """Of the tokens that are compared, in nats."""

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
    """One model on one split. Its losses in short windows serve every length."""

    scorer: Scorer
    split: Split
    short: int
    batch_size: int | None
    _in_short_windows: np.ndarray | None = None

    def losses(self, length: int) -> Losses:
        if self._in_short_windows is None:
            self._in_short_windows = self._token_losses(self.short, max(self.short // 2, 1))
        compared = self.places(length) >= self.short
        return Losses(self._in_short_windows[compared], self._token_losses(length, length)[compared])

    def places(self, length: int) -> np.ndarray:
        """Of each token of the split in its chunk."""
        lengths = self.split.document_lengths()
        return (np.arange(len(self.split)) - np.repeat(self.split.ends - lengths, lengths)) % length

    def _token_losses(self, length: int, stride: int) -> np.ndarray:
        return protocols.token_losses(self.scorer, self.split, length, stride, self.batch_size)


def score(reader: Reader, length: int, selector: Reader | Gap | None) -> Score:
    """`selector` is the model that picks the key tokens, if that is another, or why it cannot."""
    own, places = reader.losses(length), reader.places(length)
    (compared,) = np.nonzero(places >= reader.short)
    documents = np.searchsorted(reader.split.ends, compared, side="right")
    units = independent_units(documents)

    means: dict[Metric, Mean | Gap] = {CONTEXT_GAIN: mean_over(units, own.gains / math.log(2))}
    is_key = _key_tokens(own, length, selector)
    if isinstance(is_key, Gap):
        means |= dict.fromkeys((KEY_TOKEN_GAIN, KEY_TOKEN_PERPLEXITY), is_key)
    else:
        means[KEY_TOKEN_GAIN] = mean_over(units[is_key], own.gains[is_key] / math.log(2))
        means[KEY_TOKEN_PERPLEXITY] = mean_over(units[is_key], own.long[is_key]).mapped(perplexity)

    reach = np.minimum(places[compared], reader.scorer.config.most_keys(length) - 1)
    loss = float(own.long.mean(dtype=np.float64)) if np.isfinite(own.short).all() else math.nan
    return Score({}, loss, np.bincount(reach), means=means)


def _key_tokens(own: Losses, length: int, selector: Reader | Gap | None) -> np.ndarray | Gap:
    if isinstance(selector, Gap):
        return selector
    is_key = (selector.losses(length) if selector else own).is_key
    return is_key if is_key.any() else Gap("No token gains enough from the long context to be a key token.")


def independent_units(documents: np.ndarray) -> np.ndarray:
    """For each token, its document or, where there are too few of those, its place among 20 equal blocks."""
    if len(np.unique(documents)) >= _LEAST_DOCUMENTS:
        return documents
    return np.arange(len(documents)) * _BLOCKS // len(documents)


def mean_over(units: np.ndarray, values: np.ndarray) -> Mean:
    """With a 95% Student-t interval that takes the units to be independent, but not the tokens within one."""
    mean = float(values.mean(dtype=np.float64))
    _, numbers = np.unique(units, return_inverse=True)
    residuals = np.bincount(numbers, values - mean)
    count = len(residuals)
    if count < 2:
        return Mean(mean, len(values))
    error = math.sqrt(count / (count - 1) * np.square(residuals).sum()) / len(values)
    margin = float(special.stdtrit(count - 1, 0.975)) * error
    return Mean(mean, len(values), mean - margin, mean + margin)
