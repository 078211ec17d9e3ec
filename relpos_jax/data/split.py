"""Documents of tokens, end to end."""

import collections
import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from relpos_jax.data.batch import Batch

_TOKENS_AT_A_TIME = 1 << 22


@dataclasses.dataclass(frozen=True)
class Split:
    """
    Attributes:
        ends: Where each document ends.
        start_token: The input from which a document's first token is predicted.
        widths: The bytes that each token stands for, unless tokens are bytes.
        names: Of the first few documents.
    """

    tokens: np.ndarray
    ends: np.ndarray
    start_token: int
    widths: np.ndarray | None = None
    names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    def head(self, count: int | None) -> "Split":
        """The first `count` tokens."""
        if count is None or count >= len(self):
            return self
        ends = np.append(self.ends[: np.searchsorted(self.ends, count)], count)
        widths = None if self.widths is None else self.widths[:count]
        return Split(self.tokens[:count], ends, self.start_token, widths, self.names[: len(ends)])

    def keep(self, starts: np.ndarray, stops: np.ndarray) -> "Split":
        """Returns these ranges of tokens, each as a document of its own. They are in order, and nothing is copied."""
        ends = np.cumsum(stops - starts)
        if ends[-1:].tolist() == [len(self)]:
            return self
        tokens: Any = _Ranges(self.tokens, starts, ends)
        widths: Any = None if self.widths is None else _Ranges(self.widths, starts, ends)
        documents = np.searchsorted(self.ends, starts, side="right")
        names = tuple(self.names[i] for i in documents[documents < len(self.names)])
        return Split(tokens, ends, self.start_token, widths, names)

    def document_lengths(self) -> np.ndarray:
        return np.diff(self.ends, prepend=0)

    def longest_document(self) -> int:
        return int(self.document_lengths().max(initial=0))

    def digests(self) -> np.ndarray:
        """Of each document."""
        return self.computed_digests()

    def computed_digests(self) -> np.ndarray:
        def digest(start: int, end: int) -> int:
            running = hashlib.sha256()
            for part in _parts(start, end):
                running.update(self.tokens[part].data)
            return digest_of_hash(running)

        return np.fromiter(map(digest, self.ends - self.document_lengths(), self.ends), np.uint64)

    def ends_with(self, token: int) -> np.ndarray:
        """For each document."""
        return self.tokens[self.ends - 1] == token

    def copies_in(self, other: "Split") -> np.ndarray:
        """For each document, whether `other` has it too."""
        return np.isin(self.digests(), other.digests())

    def count_bytes(self) -> int:
        widths = self.widths
        return len(self) if widths is None else sum(int(widths[part].sum()) for part in _parts(0, len(self)))

    def count_tokens(self) -> np.ndarray:
        """How often each token occurs that does."""
        counts: collections.Counter[int] = collections.Counter()
        for part in _parts(0, len(self)):
            counts.update(dict(enumerate(np.bincount(self.tokens[part]).tolist())))
        return np.array(list((+counts).values()))

    def read(self, positions: np.ndarray) -> Batch:
        """The tokens at `positions` as targets. Past the end the split starts again, as new documents."""
        lap, at = np.divmod(positions, len(self))
        document = np.searchsorted(self.ends, at, side="right")
        opens = at == np.where(document > 0, self.ends[document - 1], 0)
        before, here = self.tokens[np.stack([at - 1 + opens, at])]
        inputs = np.where(opens, self.start_token, before)
        ids = (document + lap * len(self.ends)) % 2**31
        inputs, targets, ids = (x.astype(np.int32) for x in (inputs, here, ids))
        return Batch(inputs, targets, ids, np.ones(at.shape, bool))


@dataclasses.dataclass(frozen=True)
class _Ranges:
    """Ranges of an array, end to end. It is indexed as an array is. `starts` count in `whole`, and `ends` in this."""

    whole: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        positions = np.arange(*index.indices(len(self))) if isinstance(index, slice) else index
        if not positions.size:
            return self.whole[:0].reshape(positions.shape)
        numbers = np.searchsorted(self.ends, positions, side="right")
        return self.whole[self.starts[numbers] + positions - np.where(numbers > 0, self.ends[numbers - 1], 0)]


def digest_of(tokens: np.ndarray) -> int:
    return digest_of_hash(hashlib.sha256(tokens.data))


def digest_of_hash(running: "hashlib._Hash") -> int:
    return int.from_bytes(running.digest()[:8])


def _parts(start: int, end: int) -> Iterator[slice]:
    """So that memory does not grow with a split."""
    return (slice(at, min(at + _TOKENS_AT_A_TIME, end)) for at in range(start, end, _TOKENS_AT_A_TIME))
