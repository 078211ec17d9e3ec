"""Reads a split whose tokens stay in their files."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from relpos_jax.data.shards.files import TokenFiles
from relpos_jax.data.split import Ranges, Split, locate
from relpos_jax.data.tokenizers import Tokenizer


class Documents(NamedTuple):
    """Holds, for each document, where it starts in the files, its length, its digest and its last token."""

    starts: np.ndarray
    lengths: np.ndarray
    digests: np.ndarray
    last_tokens: np.ndarray

    def at(self, index: np.ndarray) -> "Documents":
        return Documents(*(each[index] for each in self))


class _Tokens(Ranges):
    """Lays the documents of some `TokenFiles` end to end, without their separators. It reads whole runs."""

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        if isinstance(index, slice):
            low, high, _ = index.indices(len(self))
            cuts = np.unique([low, *self.ends[slice(*np.searchsorted(self.ends, [low, high]))], high])
            return self.whole.read(self.places_of(cuts[:-1]), np.diff(cuts))
        wanted, back = np.unique(self.places_of(index), return_inverse=True)
        (opens,) = np.nonzero(np.diff(wanted, prepend=-2) > 1)
        return self.whole.read(wanted[opens], np.diff(opens, append=len(wanted)))[back]


@dataclasses.dataclass(frozen=True)
class _Widths:
    tokens: _Tokens
    tokenizer: Tokenizer

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        _, offsets = locate(self.tokens.ends, self.tokens.positions(index))
        return self.tokenizer.widths_of(self.tokens[index], opens_a_document=offsets == 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardSplit(Split):
    """Answers from the index whatever would take a pass over the files."""

    files: TokenFiles
    documents: Documents

    @classmethod
    def of(cls, files: TokenFiles, documents: Documents, tokenizer: Tokenizer) -> Self:
        tokens: Any = _Tokens(files, documents.starts, ends := np.cumsum(documents.lengths))
        widths: Any = None if tokenizer.definition is None else _Widths(tokens, tokenizer)
        return cls(tokens, ends, tokenizer.start_token, widths, files=files, documents=documents)

    def highest_id(self) -> int:
        return self.files.highest_id

    def last_tokens(self) -> np.ndarray:
        return self.documents.last_tokens
