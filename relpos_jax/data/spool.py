"""Gathers a source's documents in one scratch file, and deals them into train, validation and test."""

import hashlib
import json
import struct
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from relpos_jax.data.config import SPLITS
from relpos_jax.data.decoding import CHUNK
from relpos_jax.data.documents import Document
from relpos_jax.data.tokenizers import character_start

# A document's end in the text, its rank in [0, 1), and the size of its name and split, which follow as JSON.
_RECORD = struct.Struct("<qdi")

# Test takes the lowest ranks, then validation.
_TEST, _VALIDATION = 0.05, 0.1


class _Entry(NamedTuple):
    start: int
    end: int
    rank: float
    name: str
    split: str | None


class Dealt(NamedTuple):
    split: str
    name: str
    chunks: Iterator[bytes]


class Deal(NamedTuple):
    """Read each document before asking for the next. `how` says how they were split, unless they came so."""

    documents: Iterator[Dealt]
    how: str | None = None
    warning: str | None = None


class Spool:
    """Documents on disk, with their index on disk too, so that memory does not grow with their number."""

    def __init__(self, text: IO[bytes], index: IO[bytes], documents: Iterable[Document]) -> None:
        self._text, self._index = text, index
        self.size, self._count, self._ready = 0, 0, False
        for name, identity, split, chunks in documents:
            self._ready = split is not None
            if written := sum(text.write(chunk) for chunk in chunks):
                self.size += written
                self._count += 1
                rank = int.from_bytes(hashlib.sha256(identity).digest()[:6]) / 2**48
                label = json.dumps([name, split]).encode()
                index.write(_RECORD.pack(self.size, rank, len(label)) + label)

    def deal(self, whole_characters: bool) -> Deal:
        """Documents go 90 / 5 / 5 by the hash of their identity, and test and validation get at least one each.

        If that leaves none to train on, as with a single file, the bytes are cut 90 / 5 / 5.
        """
        if self._ready:
            return Deal(Dealt(str(each.split), each.name, self._read(each.start, each.end)) for each in self._entries())

        test = max(_TEST, min(each.rank for each in self._entries()))
        validation = max(_VALIDATION, min((each.rank for each in self._entries() if each.rank > test), default=1))
        if any(each.rank > validation for each in self._entries()):
            how = "by a hash of each document, about 90 / 5 / 5"
            if test > _TEST or validation > _VALIDATION:
                how += ". A held-out split that got none was given the nearest, which may move if others are added"
            return Deal(self._by_rank(test, validation), how)

        warning = None
        if self._count > 1:
            warning = (
                f"{self._count:,} documents are too few or too alike to share out whole. They are cut by bytes, so "
                "one may lie in two splits, and adding one may move test text into train."
            )
        return Deal(self._by_bytes(whole_characters), "by bytes, 90 / 5 / 5", warning)

    def _by_rank(self, test: float, validation: float) -> Iterator[Dealt]:
        for each in self._entries():
            split = SPLITS[(each.rank <= test) + (each.rank <= validation)]
            yield Dealt(split, each.name, self._read(each.start, each.end))

    def _by_bytes(self, whole_characters: bool) -> Iterator[Dealt]:
        cuts = [self.size * percent // 100 for percent in (0, 90, 95, 100)]
        if whole_characters and self.size >= 4:
            cuts[1:3] = [cut - 3 + character_start(next(self._read(cut - 3, cut + 1)), 3) for cut in cuts[1:3]]
        for each in self._entries():
            for split, low, high in zip(SPLITS, cuts, cuts[1:], strict=False):
                start, end = max(each.start, low), min(each.end, high)
                if start < end:
                    name = f"{each.name} from byte {start - each.start:,}" if start > each.start else each.name
                    yield Dealt(split, name, self._read(start, end))

    def _entries(self) -> Iterator[_Entry]:
        self._index.seek(0)
        start = 0
        while record := self._index.read(_RECORD.size):
            end, rank, label_size = _RECORD.unpack(record)
            yield _Entry(start, end, rank, *json.loads(self._index.read(label_size)))
            start = end

    def _read(self, start: int, end: int) -> Iterator[bytes]:
        self._text.seek(start)
        return (self._text.read(min(CHUNK, end - at)) for at in range(start, end, CHUNK))
