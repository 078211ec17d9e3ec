"""Gathers a source's documents in one scratch file, and deals them into train, validation and test."""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from typing import IO

from relpos_jax.data.decoding import CHUNK
from relpos_jax.data.sources import SPLITS, Document
from relpos_jax.data.tokenizers import character_start

# A document's end in the text, and its rank in [0, 1). Test takes the lowest ranks, then validation.
_RECORD = struct.Struct("<qd")
_READY_RANKS = {"test": 0.0, "validation": 0.075, "train": 0.5}


class Spool:
    """Documents on disk, with their index on disk too, so that memory does not grow with their number."""

    def __init__(self, text: IO[bytes], index: IO[bytes], documents: Iterable[Document]) -> None:
        self._text, self._index, self.size, self._ready = text, index, 0, False
        for identity, split, chunks in documents:
            self._ready = split is not None
            if written := sum(text.write(chunk) for chunk in chunks):
                self.size += written
                rank = int.from_bytes(hashlib.sha256(identity).digest()[:6]) / 2**48
                index.write(_RECORD.pack(self.size, rank if split is None else _READY_RANKS[split]))

    def deal(self, whole_characters: bool) -> Iterator[tuple[str, Iterator[bytes]]]:
        """Each document's split and bytes. Read one before asking for the next.

        Documents go 90 / 5 / 5 by the hash of their identity, and test and validation get at least one
        each. If that leaves none to train on, as with a single file, the bytes are cut 90 / 5 / 5.
        """
        test, validation = 0.05, 0.1
        if not self._ready:
            test = max(test, min((rank for *_, rank in self._records()), default=0))
            validation = max(validation, min((rank for *_, rank in self._records() if rank > test), default=1))
        if self._ready or any(rank > validation for *_, rank in self._records()):
            for start, end, rank in self._records():
                yield SPLITS[(rank <= test) + (rank <= validation)], self._read(start, end)
            return
        cuts = [self.size * percent // 100 for percent in (0, 90, 95, 100)]
        if whole_characters and self.size >= 4:
            cuts[1:3] = [cut - 3 + character_start(next(self._read(cut - 3, cut + 1)), 3) for cut in cuts[1:3]]
        for start, end, _ in self._records():
            for split, low, high in zip(SPLITS, cuts, cuts[1:], strict=False):
                if max(start, low) < min(end, high):
                    yield split, self._read(max(start, low), min(end, high))

    def _records(self) -> Iterator[tuple[int, int, float]]:
        self._index.seek(0)
        start = 0
        while block := self._index.read(_RECORD.size * 4096):
            for end, rank in _RECORD.iter_unpack(block):
                yield start, end, rank
                start = end

    def _read(self, start: int, end: int) -> Iterator[bytes]:
        self._text.seek(start)
        return (self._text.read(min(CHUNK, end - at)) for at in range(start, end, CHUNK))
