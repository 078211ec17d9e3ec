"""Holds documents of tokens end to end, and reads them in any order."""

import collections
import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from relpos_jax.data.batch import Batch

_TOKENS_AT_A_TIME = 1 << 22


class Order(NamedTuple):
    """Gives an order in which to read a split: the documents' numbers, and where each then ends.

    A document that is one token longer here than in the split has `eos` as its last target.
    """

    documents: np.ndarray
    ends: np.ndarray
    eos: int = 0


@dataclasses.dataclass(frozen=True)
class Split:
    """Holds one split of a corpus. `tokens` and `widths` may be anything that is indexed as an array is.

    Attributes:
        ends: Where each document ends.
        start_token: The input from which a document's first token is predicted.
        widths: The number of bytes that each token stands for, unless tokens are bytes.
        names: The names of the first few documents.
    """

    tokens: np.ndarray
    ends: np.ndarray
    start_token: int
    widths: np.ndarray | None = None
    names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    def head(self, count: int | None) -> "Split":
        """Returns the first `count` tokens."""
        if count is None or count >= len(self):
            return self
        ends = self.ends[: np.searchsorted(self.ends, count)]
        return self.keep(np.append(0, ends), np.append(ends, count))

    def keep(self, starts: np.ndarray, stops: np.ndarray) -> "Split":
        """Returns these ranges of tokens, each as a document of its own. They are in order, and nothing is copied."""
        ends = np.cumsum(stops - starts)
        if ends[-1:].tolist() == [len(self)]:
            return self
        tokens: Any = Ranges(self.tokens, starts, ends)
        widths: Any = None if self.widths is None else Ranges(self.widths, starts, ends)
        documents = np.searchsorted(self.ends, starts, side="right")
        names = tuple(self.names[i] for i in documents[documents < len(self.names)])
        return Split(tokens, ends, self.start_token, widths, names)

    def document_lengths(self) -> np.ndarray:
        return np.diff(self.ends, prepend=0)

    def longest_document(self) -> int:
        return int(self.document_lengths().max(initial=0))

    def highest_id(self) -> int:
        return int(self.tokens.max())

    def last_tokens(self) -> np.ndarray:
        return self.tokens[self.ends - 1]

    def digests(self) -> np.ndarray:
        """Returns a digest of each document's tokens."""

        def digest(start: int, end: int) -> int:
            running = hashlib.sha256()
            for part in _parts(start, end):
                running.update(self.tokens[part].data)
            return digest_of_hash(running)

        return np.fromiter(map(digest, self.ends - self.document_lengths(), self.ends), np.uint64)

    def count_bytes(self) -> int:
        widths = self.widths
        return len(self) if widths is None else sum(int(widths[part].sum()) for part in _parts(0, len(self)))

    def count_tokens(self) -> np.ndarray:
        """Returns how often each id occurs, and leaves out the ids that never do."""
        counts: collections.Counter[int] = collections.Counter()
        for part in _parts(0, len(self)):
            counts.update(dict(enumerate(np.bincount(self.tokens[part]).tolist())))
        return np.array(list((+counts).values()))

    @functools.cached_property
    def as_stored(self) -> Order:
        return Order(np.arange(len(self.ends)), self.ends)

    def read(self, positions: np.ndarray, order: Order | None = None) -> Batch:
        """Returns the tokens at `positions` as targets. Past the end the split starts again, as new documents."""
        documents, ends, eos = order or self.as_stored
        laps, places = np.divmod(positions, ends[-1])
        turns, offsets = locate(ends, places)
        at = _starts(self.ends, documents[turns]) + offsets
        is_first, is_eos = offsets == 0, at == self.ends[documents[turns]]
        before, here = self.tokens[np.stack([at - 1 + is_first, at - is_eos])].astype(np.int32)
        inputs, targets = np.where(is_first, np.int32(self.start_token), before), np.where(is_eos, np.int32(eos), here)
        ids = (turns + laps * len(ends)) % 2**31
        return Batch(inputs, targets, ids.astype(np.int32), np.ones(at.shape, bool))


@dataclasses.dataclass(frozen=True)
class Ranges:
    """Lays ranges of `whole` end to end, to be indexed as an array is. `starts` count in `whole`, and `ends` here."""

    whole: Any
    starts: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        return self.whole[self.places_of(self.positions(index))]

    def positions(self, index: slice | np.ndarray) -> np.ndarray:
        return np.arange(*index.indices(len(self))) if isinstance(index, slice) else index

    def places_of(self, positions: np.ndarray) -> np.ndarray:
        """Returns where these positions lie in `whole`."""
        numbers, offsets = locate(self.ends, positions)
        return self.starts[numbers] + offsets


def locate(ends: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the number of the document that holds each position, and the position's offset in that document."""
    numbers = np.searchsorted(ends, positions, side="right")
    return numbers, positions - _starts(ends, numbers)


def _starts(ends: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return np.where(numbers > 0, ends[numbers - 1], 0)


def digest_of(tokens: np.ndarray) -> int:
    return digest_of_hash(hashlib.sha256(tokens.data))


def digest_of_hash(running: "hashlib._Hash") -> int:
    return int.from_bytes(running.digest()[:8])


def _parts(start: int, end: int) -> Iterator[slice]:
    """Cuts a range into slices of bounded size, so that memory does not grow with a split."""
    return (slice(at, min(at + _TOKENS_AT_A_TIME, end)) for at in range(start, end, _TOKENS_AT_A_TIME))
