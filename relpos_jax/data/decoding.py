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

# UTF-32's marks come first, because one of them starts with one of UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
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
    mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
    encoding, offset = _MARKS.get(mark, codecs.lookup(encoding).name), len(mark)
    decoder, newlines = codecs.getincrementaldecoder(encoding)(), io.IncrementalNewlineDecoder(None, translate=True)
    for chunk in itertools.chain([head[len(mark) :]], chunks, [b""]):
        if not mark and not encoding.startswith(("utf-16", "utf-32")) and (at := chunk.find(0)) >= 0:
            likely = "utf-16-le" if (offset + at) % 2 else "utf-16-be"
            problem = f"{path} has the byte 0x00 at byte {offset + at}, so it is UTF-16 with no mark, or not text."
            raise RelposError(f"{problem} {advice.format(likely)}")
        pending = len(decoder.getstate()[0])
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError as error:
            problem = f"{path} is not valid {encoding}"
            if isinstance(error, UnicodeDecodeError):
                problem += f": byte {offset - pending + error.start} is {error.object[error.start]:#04x}"
            raise RelposError(f"{problem}. {advice.format('cp1252')}") from None
        offset += len(chunk)
        yield newlines.decode(text, final=not chunk)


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
            found = f"its keys are {list(record)}" if isinstance(record, dict) else "it is not an object"
            found = f"that holds {record[field]!r:.40}" if isinstance(record, dict) and field in record else found
            raise RelposError(f"{path}, line {number}, has no text under {field!r}: {found}. See data.text_field.")
        try:
            yield re.sub(r"\r\n?", "\n", record[field]).encode()
        except UnicodeEncodeError:
            raise RelposError(f"{path}, line {number}, holds half of a surrogate pair, which is not text.") from None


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
