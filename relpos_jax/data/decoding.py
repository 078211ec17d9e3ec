"""Reads users' text, in bounded memory, as UTF-8 with LF line ends and no byte-order mark."""

import codecs
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from relpos_jax.errors import RelposError

CHUNK = 1 << 20
MAX_JSON_LINE = 32 << 20

# Python's codecs that read a byte-order mark, and drop it.
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_ADVICE = 'Set data.encoding to the file\'s encoding, such as "{}", or to "raw" to take its bytes as they are.'


def read_bytes(path: Path) -> Iterator[bytes]:
    """A file's contents in chunks, unzipped if its name ends in .gz."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield from iter(lambda: file.read(CHUNK), b"")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise RelposError(f"{path} is not a whole gzip file: {error}") from None


def read_text(path: Path, encoding: str = "utf-8", advice: str = _ADVICE) -> Iterator[str]:
    """A file's text in chunks. A byte-order mark overrules `encoding`, and nothing is guessed."""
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


def read_json_lines(path: Path, encoding: str, field: str) -> Iterator[bytes]:
    """The text of each line of a JSON Lines file, in UTF-8. Blank lines are passed over."""
    for number, line in _lines(path, read_text(path, "utf-8" if encoding == "raw" else encoding)):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise RelposError(f"{path}, line {number}, is not JSON: {getattr(error, 'msg', error)}.") from None
        if not isinstance(record, dict) or not isinstance(record.get(field), str):
            found = _in_place_of_text(record, field)
            raise RelposError(f"{path}, line {number}, has no text under {field!r}: {found}. See data.text_field.")
        try:
            yield re.sub(r"\r\n?", "\n", record[field]).encode()
        except UnicodeEncodeError:
            raise RelposError(f"{path}, line {number}, holds half of a surrogate pair, which is not text.") from None


def _in_place_of_text(record: object, field: str) -> str:
    if not isinstance(record, dict):
        return "it is not an object"
    if field in record:
        return f"that holds {record[field]!r:.40}"
    return f"its keys are {list(record)}"


def _lines(path: Path, chunks: Iterable[str]) -> Iterator[tuple[int, str]]:
    number, rest = 1, ""
    for chunk in chunks:
        head, *others = chunk.split("\n")
        if len(rest) + len(head) > MAX_JSON_LINE:
            raise RelposError(f"{path}, line {number}, is over the limit of {MAX_JSON_LINE:,} characters a line.")
        *whole, rest = rest + head, *others
        yield from enumerate(whole, number)
        number += len(whole)
    yield number, rest
