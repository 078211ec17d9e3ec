"""Reads users' text, in bounded memory, as UTF-8 with LF line ends and no byte-order mark."""

import bz2
import codecs
import gzip
import importlib
import io
import itertools
import json
import lzma
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from relpos_jax.errors import RelposError, needs_extra

CHUNK = 1 << 20

# These codecs of Python's read a byte-order mark, and drop it.
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_ADVICE = (
    'Set data.encoding to the file\'s encoding, such as "{}", or to "raw" to take its bytes as they are. '
    "If it is compressed, end its name in .gz, .bz2, .xz or .zst instead."
)


def _open_zstd(path: Path) -> io.BufferedIOBase:
    with needs_extra("zstd", f"Reading {path}"):
        zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    return zstd.ZstdFile(path)


_COMPRESSIONS: dict[str, tuple[str, Callable[[Path], io.BufferedIOBase]]] = {
    ".gz": ("gzip", gzip.GzipFile),
    ".bz2": ("bzip2", bz2.BZ2File),
    ".xz": ("xz", lzma.LZMAFile),
    ".zst": ("zstd", _open_zstd),
    ".zstd": ("zstd", _open_zstd),
}


def without_compression(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in _COMPRESSIONS else name


def read_bytes(path: Path, unpack: bool = True) -> Iterator[bytes]:
    """Yields a file's contents in chunks, unpacked if its name says that it is compressed."""
    if not unpack or path.suffix.lower() not in _COMPRESSIONS:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(CHUNK), b"")
        return
    kind, open_packed = _COMPRESSIONS[path.suffix.lower()]
    with open_packed(path) as packed:
        try:
            yield from iter(lambda: packed.read(CHUNK), b"")
        except Exception as error:  # Each library has errors of its own.
            raise RelposError(f"{path} is not a whole {kind} file: {error}") from None


def read_text(path: Path, encoding: str = "utf-8", advice: str = _ADVICE) -> Iterator[str]:
    """Yields a file's text in chunks. A byte-order mark overrules `encoding`, and nothing is guessed."""
    chunks = read_bytes(path)
    head = next(chunks, b"")
    marked = json.detect_encoding(head)
    encoding = marked if marked in _MARKED else codecs.lookup(encoding).name
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    bytes_read = 0
    for chunk in itertools.chain([head], chunks, [b""]):
        if marked not in _MARKED and not encoding.startswith(("utf-16", "utf-32")) and 0 in chunk:
            at = bytes_read + chunk.index(0)
            problem = f"{path} has the byte 0x00 at byte {at}, so it is UTF-16 with no mark, or not text."
            raise RelposError(f"{problem} {advice.format('utf-16-le' if at % 2 else 'utf-16-be')}")
        bytes_read += len(chunk)
        try:
            yield decoder.decode(chunk, final=not chunk)
        except UnicodeError as error:
            problem = f"{path} is not valid {encoding.removesuffix('-sig')}"
            if isinstance(error, UnicodeDecodeError):
                at = bytes_read - len(error.object) + error.start
                problem += f": byte {at} is {error.object[error.start]:#04x}"
            raise RelposError(f"{problem}. {advice.format('cp1252')}") from None
