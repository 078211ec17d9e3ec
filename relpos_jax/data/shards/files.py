"""Reads files of token ids, on a disk or in a bucket:

.npy    one axis of integers
.bin    ids after llm.c's header of 256 int32s: a magic number, a version, and the count of tokens
.bin    ids that Megatron's .idx file describes
either  bare little-endian ids, as nanoGPT and Dolma write them
"""

import io
import posixpath
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import fsspec
import numpy as np

from relpos_jax.data.shards.megatron import parse_idx
from relpos_jax.errors import RelposError

SUFFIXES = (".npy", ".bin")

_HEADER_BYTES = 1024
_LLM_C: dict[np.dtype, tuple[int, int]] = {np.dtype("<u2"): (20240520, 1), np.dtype("<u4"): (20240801, 7)}

# Ranges closer than this many tokens are fetched as one, because in a bucket a request costs more than the bytes.
_NEAR = 4096

# Files are read in whole blocks of this many tokens, and each has a checksum.
_BLOCK = 1024
_BLOCKS_AT_A_TIME = 8192

# A range is a file's number, and where it starts and stops in that file.
_Range = tuple[int, int, int]


class TokenFile(NamedTuple):
    """Describes a file, whose first token is at the byte `offset`. Its `stamp` changes when it does."""

    path: str
    dtype: np.dtype
    offset: int
    tokens: int
    stamp: str
    idx: str | None = None

    def document_ends(self) -> np.ndarray:
        """Returns where its .idx file says that documents end, if it has one."""
        if self.idx is None:
            return np.zeros(0, np.int64)
        return parse_idx(self.idx, file_system(self.idx).cat_file(self.idx)).document_ends


def file_system(path: str) -> Any:
    return fsspec.core.url_to_fs(path if "://" in path else "/")[0]


def sizes_in(folder: str) -> dict[str, int]:
    """Returns the size of each file in a folder, by its name."""
    system = file_system(folder)
    return {
        posixpath.basename(each["name"]): system.size(each["name"]) if each.get("islink") else each["size"]
        for each in system.ls(folder, detail=True)
        if not each.get("islink") or system.isfile(each["name"])
    }


def llm_c_header(dtype: np.dtype, tokens: int) -> bytes:
    return np.array([*_LLM_C[dtype], tokens], "<i4").tobytes().ljust(_HEADER_BYTES, b"\0")


def open_file(path: str, vocab_size: int, dtype: str | None) -> TokenFile:
    """Reads a file's header, and checks the file's size against that. `dtype` is `data.dtype`."""
    system, idx = file_system(path), posixpath.splitext(path)[0] + ".idx"
    if not (size := system.size(path)):
        raise RelposError(f"{path} is empty.")
    head = system.cat_file(path, start=0, end=min(size, 4 * _HEADER_BYTES))
    given = np.dtype(dtype).newbyteorder("<") if dtype else None
    if has_an_idx := system.exists(idx):
        own, tokens, _ = parse_idx(idx, system.cat_file(idx))
        offset = 0
    else:
        own, offset, tokens = read_header(path, head, size) or _read_bare(path, head, size, vocab_size, given)
    if given is not None and given.name != own.name:
        raise RelposError(f"data.dtype is {dtype}, but {idx if has_an_idx else path} says that the ids are {own.name}.")
    if size != (expected := offset + tokens * own.itemsize):
        fault = "is cut short" if size < expected else "has more than its header says"
        raise RelposError(f"{path} {fault}: {tokens:,} tokens need {expected:,} bytes, and it has {size:,}.")
    stamp = stamp_of(path) + (stamp_of(idx) if has_an_idx else "")
    return TokenFile(path, own, offset, tokens, stamp, idx if has_an_idx else None)


def stamp_of(path: str) -> str:
    facts = file_system(path).info(path)
    return str([facts.get(key) for key in ("size", "mtime", "created", "generation", "ETag")])


def read_header(path: str, head: bytes, size: int) -> tuple[np.dtype, int, int] | None:
    """Returns the ids' type, their offset and their count, if the file has a header."""
    return _read_npy(path, head) if head.startswith(np.lib.format.MAGIC_PREFIX) else _read_llm_c(path, head, size)


def _read_npy(path: str, head: bytes) -> tuple[Any, int, int]:
    formats, stream = np.lib.format, io.BytesIO(head)
    try:
        major, _ = formats.read_magic(stream)
        shape, _, dtype = (formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0)(stream)
    except Exception as error:  # NumPy parses the header as Python, and lets several types through.
        raise RelposError(f"{path} has a wrong header for a .npy file: {error}") from None
    if len(shape) != 1 or dtype.kind not in "iu":
        raise RelposError(f"{path} must hold one axis of token ids, not {dtype}{list(shape)}.")
    return dtype, stream.tell(), shape[0]


def _read_llm_c(path: str, head: bytes, size: int) -> tuple[np.dtype, int, int] | None:
    magic, version, tokens = np.frombuffer(head[:12].ljust(12, b"\0"), "<i4").tolist()
    has_a_header = size >= _HEADER_BYTES and not any(head[12:_HEADER_BYTES])
    for dtype, known in _LLM_C.items():
        if (magic, version) == known and tokens >= 0:
            return dtype, _HEADER_BYTES, tokens
        has_a_header |= magic == known[0]
    if has_a_header:
        known_ones = " or ".join(map(str, _LLM_C.values()))
        raise RelposError(f"{path} has a wrong header: it starts ({magic}, {version}), and llm.c's start {known_ones}.")
    return None


def _read_bare(path: str, head: bytes, size: int, vocab_size: int, given: np.dtype | None) -> tuple[np.dtype, int, int]:
    """By default the type is uint16 if that holds every id, and else uint32, as nanoGPT and Dolma choose."""
    dtype = np.dtype("<u2" if vocab_size <= 2**16 else "<u4") if given is None else given
    if size % dtype.itemsize:
        raise RelposError(f"{path} is cut short, or is not {dtype.name}: it has {size:,} bytes. See data.dtype.")
    ids = np.frombuffer(head, dtype)
    if given is None and len(ids) > 3 and ids[::2].any() != ids[1::2].any():
        raise RelposError(
            f"{path} has no header, and as {dtype.name} every second id is 0, so its ids seem to be wider. "
            'Set data.dtype to their type, such as "uint32" or "int64".'
        )
    return dtype, 0, size // dtype.itemsize


class TokenFiles:
    """Reads several files as one sequence of tokens of `dtype`.

    Attributes:
        checksums: One for each block of each file, from when the files were indexed. Every later read is
            checked against them, so a job never sees a file's new tokens.
        highest_id: The highest id that the index found in the files.
    """

    def __init__(self, files: Sequence[TokenFile], dtype: np.dtype) -> None:
        self.files, self.dtype = files, dtype
        self._ends = np.cumsum([file.tokens for file in files])
        self._first_blocks = np.cumsum([0, *(-(-file.tokens // _BLOCK) for file in files)])
        self.checksums = np.zeros(self._first_blocks[-1], np.uint32)
        self.highest_id = 0
        self._system = file_system(files[0].path)

    def in_chunks(self) -> Iterator[tuple[TokenFile, int, np.ndarray]]:
        """Yields each part of each file as it is stored, with its place in that file, and records the checksums."""
        step = _BLOCK * _BLOCKS_AT_A_TIME
        for i, file in enumerate(self.files):
            for at in range(0, file.tokens, step):
                (tokens,) = self._fetch([(i, at, min(at + step, file.tokens))])
                self._checksums_of(i, at, len(tokens))[:] = _checksums(tokens)
                yield file, at, tokens

    def read(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Returns these ranges of tokens, end to end. They must be in order, and must not overlap."""
        if not len(starts):
            return np.zeros(0, self.dtype)
        stops = starts + lengths
        opens = np.append(True, starts[1:] - stops[:-1] > _NEAR)
        lows, highs = starts[opens], stops[np.roll(opens, -1)]
        ranges = [part for low, high in zip(lows, highs, strict=True) for part in self._by_file(low, high)]
        fetched = np.concatenate(self._fetch_checked(ranges), dtype=self.dtype, casting="unsafe")
        skipped = (highs - np.cumsum(highs - lows))[np.cumsum(opens) - 1]
        return np.concatenate([fetched[a:b] for a, b in zip(starts - skipped, stops - skipped, strict=True)])

    def _by_file(self, low: int, high: int) -> Iterator[_Range]:
        for i in range(np.searchsorted(self._ends, low, side="right"), np.searchsorted(self._ends, high) + 1):
            start = self._ends[i] - (file := self.files[i]).tokens
            if file.tokens:
                yield i, int(max(low - start, 0)), int(min(high - start, file.tokens))

    def _checksums_of(self, file: int, low: int, count: int) -> np.ndarray:
        first = self._first_blocks[file] + low // _BLOCK
        return self.checksums[first : first + -(-count // _BLOCK)]

    def _fetch_checked(self, ranges: list[_Range]) -> list[np.ndarray]:
        blocks = [(i, low - low % _BLOCK, min(high + -high % _BLOCK, self.files[i].tokens)) for i, low, high in ranges]
        found = []
        for (i, low, high), (_, first, _), tokens in zip(ranges, blocks, self._fetch(blocks), strict=True):
            if _checksums(tokens) != self._checksums_of(i, first, len(tokens)).tolist():
                raise RelposError(
                    f"{self.files[i].path} has changed since this job began. Put it back to go on, or start a new run."
                )
            found.append(tokens[low - first : high - first])
        return found

    def _fetch(self, ranges: list[_Range]) -> list[np.ndarray]:
        """Reads the ranges. In a bucket, all are requested at once."""
        files = [self.files[i] for i, *_ in ranges]
        firsts = [file.offset + low * file.dtype.itemsize for file, (_, low, _) in zip(files, ranges, strict=True)]
        lasts = [file.offset + high * file.dtype.itemsize for file, (*_, high) in zip(files, ranges, strict=True)]
        found = self._system.cat_ranges([file.path for file in files], firsts, lasts, on_error="return")
        for file, data, first, last in zip(files, found, firsts, lasts, strict=True):
            if isinstance(data, Exception) or len(data) != last - first:
                cause = data if isinstance(data, Exception) else "it has become shorter"
                raise RelposError(f"{file.path} can no longer be read: {cause}")
        return [np.frombuffer(data, file.dtype) for file, data in zip(files, found, strict=True)]


def _checksums(tokens: np.ndarray) -> list[int]:
    return [zlib.crc32(tokens[at : at + _BLOCK].data) for at in range(0, len(tokens), _BLOCK)]
