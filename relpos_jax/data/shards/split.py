"""A split whose tokens stay in their files."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from relpos_jax.data.shards.files import TokenFiles
from relpos_jax.data.split import Split
from relpos_jax.data.tokenizers import Tokenizer


class Documents(NamedTuple):
    """Where each starts in the files, how many tokens it has, its digest, and its last token."""

    starts: np.ndarray
    lengths: np.ndarray
    digests: np.ndarray
    last_tokens: np.ndarray

    def at(self, index: np.ndarray | slice) -> "Documents":
        return Documents(*(each[index] for each in self))


@dataclasses.dataclass(frozen=True)
class _Tokens:
    """The documents end to end, without what separates them in the files. It is indexed as an array is."""

    files: TokenFiles
    starts: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        if isinstance(index, slice):
            low, high, _ = index.indices(len(self))
            cuts = np.unique([low, *self.ends[slice(*np.searchsorted(self.ends, [low, high]))], high])
            return self._read(cuts[:-1], cuts[1:])
        wanted, back = np.unique(index % len(self), return_inverse=True)
        opens = (np.diff(wanted, prepend=-2) > 1) | (self.offsets(wanted) == 0)
        return self._read(wanted[opens], wanted[np.roll(opens, -1)] + 1)[back]

    def offsets(self, positions: np.ndarray) -> np.ndarray:
        """Of each in its document."""
        documents = np.searchsorted(self.ends, positions, side="right")
        return positions - np.where(documents > 0, self.ends[documents - 1], 0)

    def _read(self, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        """Each range lies within one document."""
        if not len(highs):
            return np.zeros(0, self.files.dtype)
        starts = self.starts[np.searchsorted(self.ends, lows, side="right")] + self.offsets(lows)
        return self.files.read(starts, starts + highs - lows)


@dataclasses.dataclass(frozen=True)
class _Widths:
    tokens: _Tokens
    tokenizer: Tokenizer

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        positions = np.arange(*index.indices(len(self.tokens))) if isinstance(index, slice) else index
        return self.tokenizer.widths_of(self.tokens[index], opens_a_document=self.tokens.offsets(positions) == 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardSplit(Split):
    files: TokenFiles
    documents: Documents
    tokenizer: Tokenizer

    @classmethod
    def of(cls, files: TokenFiles, documents: Documents, tokenizer: Tokenizer) -> Self:
        tokens: Any = _Tokens(files, documents.starts, ends := np.cumsum(documents.lengths))
        widths: Any = None if tokenizer.definition is None else _Widths(tokens, tokenizer)
        return cls(tokens, ends, tokenizer.start_token, widths, files=files, documents=documents, tokenizer=tokenizer)

    def head(self, count: int | None) -> Split:
        if count is None or count >= len(self):
            return self
        ends = np.append(self.ends[: np.searchsorted(self.ends, count)], count)
        first = self.documents.at(slice(len(ends)))._replace(lengths=np.diff(ends, prepend=0))
        return self.of(self.files, first, self.tokenizer)

    def digests(self) -> np.ndarray:
        """After `head`, the last is still that of the whole document."""
        return self.documents.digests

    def ends_with(self, token: int) -> np.ndarray:
        return self.documents.last_tokens == token
