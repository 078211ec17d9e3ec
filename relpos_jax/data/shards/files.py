"""Files of token ids, on a disk or in a bucket:

.npy    one axis of integers
.bin    little-endian uint16, as nanoGPT writes them
.bin    the same after llm.c's header of 256 int32s: a magic number, a version, and the count of tokens
"""

import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import fsspec
import numpy as np

from relpos_jax.errors import RelposError

SUFFIXES = (".npy", ".bin")

_HEADER_BYTES = 1024
_LLM_C: dict[np.dtype, tuple[int, int]] = {np.dtype("<u2"): (20240520, 1), np.dtype("<u4"): (20240801, 7)}

# Ranges closer than this many tokens are fetched as one, because in a bucket a request costs more than the bytes.
_NEAR = 4096
_TOKENS_AT_A_TIME = 1 << 23


class TokenFile(NamedTuple):
    """`offset` is that of its first token, in bytes. `stamp` changes when the file does."""

    path: str
    dtype: np.dtype
    offset: int
    tokens: int
    stamp: str


def file_system(path: str) -> Any:
    return fsspec.core.url_to_fs(path if "://" in path else "/")[0]


def llm_c_header(dtype: np.dtype, tokens: int) -> bytes:
    return np.array([*_LLM_C[dtype], tokens], "<i4").tobytes().ljust(_HEADER_BYTES, b"\0")


def open_file(path: str, vocab_size: int) -> TokenFile:
    """Reads its header, and checks its size against that."""
    system = file_system(path)
    facts = system.info(path)
    if not (size := facts["size"]):
        raise RelposError(f"{path} is empty.")
    head = system.cat_file(path, start=0, end=min(size, 4 * _HEADER_BYTES))
    dtype, offset, tokens = _read_npy(path, head) if path.lower().endswith(".npy") else _read_bin(path, head, size)
    if size != (expected := offset + tokens * dtype.itemsize):
        fault = "is cut short" if size < expected else "has more than its header says"
        raise RelposError(f"{path} {fault}: {tokens:,} tokens need {expected:,} bytes, and it has {size:,}.")
    if not offset and vocab_size > 2**16:
        raise RelposError(f"{path} has no header, so it is read as uint16, which cannot hold {vocab_size:,} ids.")
    stamp = [facts.get(key) for key in ("size", "mtime", "created", "generation", "ETag")]
    return TokenFile(path, dtype, offset, tokens, str(stamp))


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


def _read_bin(path: str, head: bytes, size: int) -> tuple[np.dtype, int, int]:
    magic, version, tokens = np.frombuffer(head[:12].ljust(12, b"\0"), "<i4").tolist()
    has_a_header = size >= _HEADER_BYTES and not any(head[12:_HEADER_BYTES])
    for dtype, known in _LLM_C.items():
        if (magic, version) == known and tokens >= 0:
            return dtype, _HEADER_BYTES, tokens
        has_a_header |= magic == known[0]
    if has_a_header:
        known_ones = " or ".join(map(str, _LLM_C.values()))
        raise RelposError(f"{path} has a wrong header: it starts ({magic}, {version}), and llm.c's start {known_ones}.")
    if size % 2:
        raise RelposError(f"{path} is cut short: it is read as uint16, and has an odd number of bytes, {size:,}.")
    return np.dtype("<u2"), 0, size // 2


class TokenFiles:
    """Several files, as one sequence of tokens of `dtype`."""

    def __init__(self, files: Sequence[TokenFile], dtype: np.dtype) -> None:
        self.files, self.dtype = files, dtype
        self._ends = np.cumsum([file.tokens for file in files])
        self._system = file_system(files[0].path)

    def in_chunks(self) -> Iterator[tuple[TokenFile, int, np.ndarray]]:
        """Each part of each file in the type that it is stored in, with its place in that file."""
        for file in self.files:
            for at in range(0, file.tokens, _TOKENS_AT_A_TIME):
                yield file, at, self._fetch([(file, at, min(at + _TOKENS_AT_A_TIME, file.tokens))])[0]

    def read(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """These ranges, end to end. They are in order, and do not overlap."""
        opens = np.append(True, starts[1:] - stops[:-1] > _NEAR)
        lows, highs = starts[opens], stops[np.roll(opens, -1)]
        parts = self._fetch([part for low, high in zip(lows, highs, strict=True) for part in self._by_file(low, high)])
        fetched = np.concatenate(parts, dtype=self.dtype, casting="unsafe")
        skipped = (highs - np.cumsum(highs - lows))[np.cumsum(opens) - 1]
        return np.concatenate([fetched[a:b] for a, b in zip(starts - skipped, stops - skipped, strict=True)])

    def _by_file(self, low: int, high: int) -> Iterator[tuple[TokenFile, int, int]]:
        for i in range(np.searchsorted(self._ends, low, side="right"), np.searchsorted(self._ends, high) + 1):
            start = self._ends[i] - (file := self.files[i]).tokens
            if file.tokens:
                yield file, int(max(low - start, 0)), int(min(high - start, file.tokens))

    def _fetch(self, ranges: list[tuple[TokenFile, int, int]]) -> list[np.ndarray]:
        """In a bucket, all at once."""
        firsts = [file.offset + low * file.dtype.itemsize for file, low, _ in ranges]
        lasts = [file.offset + high * file.dtype.itemsize for file, _, high in ranges]
        found = self._system.cat_ranges([file.path for file, *_ in ranges], firsts, lasts, on_error="return")
        for (file, *_), data, first, last in zip(ranges, found, firsts, lasts, strict=True):
            if isinstance(data, Exception) or len(data) != last - first:
                cause = data if isinstance(data, Exception) else "it has become shorter"
                raise RelposError(f"{file.path} can no longer be read: {cause}")
        return [np.frombuffer(data, file.dtype) for (file, *_), data in zip(ranges, found, strict=True)]
