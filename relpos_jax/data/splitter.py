"""Gathers a source's documents in one scratch file, and splits them into train, validation and test."""

import collections
import hashlib
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

from relpos_jax.data.config import SPLITS
from relpos_jax.data.decoding import CHUNK
from relpos_jax.data.documents import Document
from relpos_jax.data.tokenizers import character_start
from relpos_jax.errors import RelposError

BY_HASH = "by a hash of each document, about 90 / 5 / 5"
BY_BYTES = "by bytes, 90 / 5 / 5"

# A document's hash gives it a rank in [0, 1). Test takes the lowest ranks, and validation the next.
TEST_RANK, VALIDATION_RANK = 0.05, 0.1

# Fewer documents than this are assigned whole only if each split gets at least its share of the bytes.
_FEW = 20
_LEAST_SHARES = {"train": 0.25, "validation": 0.005, "test": 0.005}


class _Entry(NamedTuple):
    """Locates a document in the scratch file. Copies, which differ only in white space, have one `digest`."""

    start: int
    end: int
    rank: float
    digest: bytes
    name: str
    split: str | None
    is_file: bool


class Assigned(NamedTuple):
    split: str
    name: str
    chunks: Iterable[bytes]
    is_file: bool


def check_sizes(name: str, sizes: dict[str, int], copies: int) -> list[str]:
    """Refuses a corpus that has an empty split. Returns a warning if any `copies` were left out of it."""
    if empty := [split for split, size in sizes.items() if not size]:
        aside = f", once {copies:,} copies of other documents are left out" if copies else ""
        raise RelposError(f"data.source: {name} is too short: its {empty[0]} split is empty{aside}.")
    return [f"{copies:,} documents are copies of others, and are left out of training."] if copies else []


def is_lopsided(count: int, sizes: dict[str, int]) -> bool:
    """Returns whether so many documents, with these bytes in each split, leave some split next to nothing."""
    return count < _FEW and any(sizes[split] < least * sum(sizes.values()) for split, least in _LEAST_SHARES.items())


class Splitter:
    """Keeps documents and their index on disk. Memory holds only the digests of files and held-out documents.

    With `leaves_out_copies`, no document is in two splits, and lopsided splits are cut by bytes instead.
    """

    def __init__(
        self, text: IO[bytes], index: IO[bytes], documents: Iterable[Document], leaves_out_copies: bool
    ) -> None:
        self._text, self._index, self._leaves_out_copies = text, index, leaves_out_copies
        self.size, self._count, self._ready = 0, 0, False
        self._left_out: set[int] = set()
        for name, identity, split, chunks, is_file in documents:
            self._ready, start, digest = split is not None, self.size, hashlib.sha256()
            for chunk in chunks:
                self.size += text.write(chunk)
                digest.update(chunk.translate(None, b" \t\r\n"))
            if self.size > start:
                self._count += 1
                rank = int.from_bytes(hashlib.sha256(identity).digest()[:6]) / 2**48
                index.write(pickle.dumps((start, self.size, rank, digest.digest()[:16], name, split, is_file)))

    @property
    def copies(self) -> int:
        return len(self._left_out)

    def assign(self, whole_characters: bool) -> tuple[Iterator[Assigned], str | None]:
        """Returns the documents, each to be read before the next, and how they were split unless they came so.

        They go 90 / 5 / 5 by the hash of their identity, and test and validation get at least one each.
        If that leaves none to train on, as with a single file, the bytes are cut 90 / 5 / 5.
        """
        if self._ready:
            return self._whole(lambda each: str(each.split)), None
        self._keep_one_copy(of=lambda each: each.is_file)

        test = max(TEST_RANK, min(each.rank for each in self._entries()))
        validation = max(VALIDATION_RANK, min((each.rank for each in self._entries() if each.rank > test), default=1))

        def split_of(each: _Entry) -> str:
            return SPLITS[(each.rank <= test) + (each.rank <= validation)]

        sizes: collections.Counter[str] = collections.Counter()
        for each in self._entries():
            sizes[split_of(each)] += each.end - each.start
        if sizes["train"] and not (self._leaves_out_copies and is_lopsided(self._count - self.copies, sizes)):
            how = BY_HASH
            if test > TEST_RANK or validation > VALIDATION_RANK:
                how += ". A held-out split that got none was given the nearest, which may move if others are added"
            return self._whole(split_of), how

        self._keep_one_copy(of=lambda each: True)
        return self._by_bytes(whole_characters), BY_BYTES

    def _keep_one_copy(self, of: Callable[[_Entry], bool]) -> None:
        """Keeps the copy that is fewest folders down, so that a backup inside a source changes nothing."""
        kept: dict[bytes, _Entry] = {}
        for each in filter(of, self._entries()) if self._leaves_out_copies else ():
            first = kept.setdefault(each.digest, each)
            if first is not each:
                kept[each.digest], copy = sorted((first, each), key=lambda entry: entry.name.count("/"))
                self._left_out.add(copy.start)

    def _whole(self, split_of: Callable[[_Entry], str]) -> Iterator[Assigned]:
        """A copy is left out of training, so that the held-out splits stay as they were given."""
        if self._leaves_out_copies:
            held_out = {each.digest for each in self._entries() if split_of(each) in SPLITS[1:]}
            trained = (each for each in self._entries() if split_of(each) == "train")
            self._left_out |= {each.start for each in trained if each.digest in held_out}
        return (
            Assigned(split_of(each), each.name, self._read(each.start, each.end), each.is_file)
            for each in self._entries()
        )

    def _by_bytes(self, whole_characters: bool) -> Iterator[Assigned]:
        size = sum(each.end - each.start for each in self._entries())
        cuts = [self._place_of(size * percent // 100) for percent in (0, 90, 95, 100)]
        if whole_characters and size >= 4:
            cuts[1:3] = [cut - 3 + character_start(next(self._read(cut - 3, cut + 1)), 3) for cut in cuts[1:3]]
        for each in self._entries():
            for split, low, high in zip(SPLITS, cuts, cuts[1:], strict=False):
                start, end = max(each.start, low), min(each.end, high)
                if start < end:
                    name = f"{each.name} from byte {start - each.start:,}" if start > each.start else each.name
                    yield Assigned(split, name, self._read(start, end), each.is_file)

    def _place_of(self, bytes_before: int) -> int:
        """Returns a place in the scratch file, which also holds the documents that are left out."""
        for each in self._entries():
            if bytes_before < each.end - each.start:
                return each.start + bytes_before
            bytes_before -= each.end - each.start
        return self.size

    def _entries(self) -> Iterator[_Entry]:
        self._index.seek(0)
        entries = (_Entry._make(pickle.load(self._index)) for _ in range(self._count))
        yield from (each for each in entries if each.start not in self._left_out)

    def _read(self, start: int, end: int) -> Iterator[bytes]:
        self._text.seek(start)
        return (self._text.read(min(CHUNK, end - at)) for at in range(start, end, CHUNK))
