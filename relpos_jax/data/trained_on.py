"""A small record of what a run trained on, by which any later score can leave that out, even once the data is gone."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np

from relpos_jax.data.split import Split, digest_of

# A passage is about 128 bytes. Every passage is hashed, and those with the lowest hashes are the sample.
_BYTES_IN_A_PASSAGE, _TOKENS_IN_A_PASSAGE = 128, 32
_PASSAGES_SAMPLED, _LEAST_SHARE_SAMPLED = 2**17, 1 / 256

# A document was trained on if this share of its passages were. A common header or licence is far less.
_SHARE_SEEN = 0.25

_MULTIPLIER = 0x9E3779B97F4A7C15
_TOKENS_AT_A_TIME = 1 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedOn:
    """Of one run.

    Attributes:
        fingerprint: Of its corpus, if the splits of that share no passages but by chance. Otherwise it is empty.
        documents: The digest of each training document, or of each problem that a task drew.
        passages: The hashes of the sampled passages, which are all of those up to `ceiling`.
    """

    fingerprint: str
    documents: np.ndarray
    passages: np.ndarray
    ceiling: int

    @classmethod
    def of_text(cls, train: Split, fingerprint: str, passages: np.ndarray | None = None) -> Self:
        passages = sample_passages(train) if passages is None else passages
        return cls(fingerprint, _distinct(train.digests()), passages, _ceiling(train))

    @classmethod
    def of_problems(cls, digests: Iterable[int]) -> Self:
        return cls("", np.unique(np.fromiter(digests, np.uint64)), np.zeros(0, np.uint64), 0)

    @property
    def is_of_a_task(self) -> bool:
        return self.ceiling == 0

    @functools.cached_property
    def digest(self) -> tuple[str, int]:
        return self.fingerprint, digest_of(self.documents)

    def has_problem(self, digest: int) -> bool:
        place = np.searchsorted(self.documents, np.uint64(digest))
        return bool(self.documents[place : place + 1].tolist() == [digest])

    def has_documents(self, split: Split) -> np.ndarray:
        """For each document, whether it was trained on."""
        is_a_copy = np.isin(split.digests(), self.documents)
        if not self.passages.size:
            return is_a_copy
        documents, hashes = map(np.concatenate, zip(*_sample(split, self.ceiling), strict=True))

        def count(documents: np.ndarray) -> np.ndarray:
            return np.bincount(documents.astype(np.int64), minlength=len(split.ends))

        of_distinct, distinct = np.unique(np.stack([documents.astype(np.uint64), hashes]), axis=1)
        seen = count(of_distinct[np.isin(distinct, self.passages)])
        is_varied = 2 * count(of_distinct) > count(documents)  # One that only repeats itself has too little to go by.
        return is_a_copy | (is_varied & (seen >= _SHARE_SEEN * count(of_distinct)))


def sample_passages(train: Split) -> np.ndarray:
    return _distinct(np.concatenate([np.zeros(0, np.uint64), *(each for _, each in _sample(train, _ceiling(train)))]))


def _distinct(hashes: np.ndarray) -> np.ndarray:
    """`np.unique`, whose hash table takes several times the memory and the time of a sort."""
    ordered = np.sort(hashes)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]


def _ceiling(train: Split) -> int:
    share = min(max(_PASSAGES_SAMPLED / max(len(train), 1), _LEAST_SHARE_SAMPLED), 1)
    return min(int(share * 2**64), 2**64 - 1)


def _sample(split: Split, ceiling: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The document and the hash of each sampled passage. Equal passages are sampled alike, wherever they stand."""
    length = _BYTES_IN_A_PASSAGE if split.widths is None else _TOKENS_IN_A_PASSAGE
    for first in range(0, len(split), _TOKENS_AT_A_TIME):
        hashes = split.tokens[first : first + _TOKENS_AT_A_TIME + length - 1].astype(np.uint64) + np.uint64(1)
        for span in 2 ** np.arange(length.bit_length() - 1):  # A polynomial hash, of twice as many tokens each time.
            hashes = hashes[:-span] * np.uint64(pow(_MULTIPLIER, int(span), 2**64)) + hashes[span:]
        hashes *= np.uint64(_MULTIPLIER)
        (places,) = np.nonzero(hashes <= np.uint64(ceiling))
        documents = np.searchsorted(split.ends, first + places, side="right")
        is_inside = first + places + length <= split.ends[documents]
        yield documents[is_inside], hashes[places[is_inside]]
