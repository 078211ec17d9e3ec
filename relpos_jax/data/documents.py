"""Reads the documents in a source's files: plain text, JSON Lines, CSV, TSV or Parquet."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from relpos_jax.data import decoding, tables
from relpos_jax.data.config import DataConfig
from relpos_jax.data.listing import File
from relpos_jax.data.sources import NAMED
from relpos_jax.errors import RelposError, needs_extra

MAX_JSON_LINE = 32 << 20

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_UNREAD_SUFFIXES = (".zip", ".tgz", ".7z", ".rar", ".lz4", ".arrow", ".feather")


class Document(NamedTuple):
    """Holds a file or a record. Its `identity`, a file's name or a record's text, decides its split."""

    name: str
    identity: bytes
    split: str | None
    chunks: Iterable[bytes]
    is_file: bool = True


def suffix_of(name: str) -> str:
    """Returns the suffix that gives a file's format, which stands before any that gives its compression."""
    return Path(decoding.without_compression(name)).suffix.lower()


def settings_read(file: File, config: DataConfig) -> set[str]:
    """Returns which of `encoding` and `text_field` have a say in how `read_documents` reads this file."""
    suffix, is_raw = suffix_of(file.name), config.encoding == "raw"
    if suffix == ".parquet" or (suffix in JSON_SUFFIXES and is_raw):
        return {"text_field"}
    if suffix in JSON_SUFFIXES or (suffix in tables.DELIMITERS and not is_raw):
        return {"text_field", "encoding"}
    return {"encoding"} if is_raw or config.source not in NAMED else set()


def read_documents(file: File, config: DataConfig) -> Iterator[Document]:
    suffix = suffix_of(file.name)
    if suffix in _UNREAD_SUFFIXES or (suffix == ".tar" and config.encoding != "raw"):
        raise RelposError(f"{file.path} is a {suffix} file. Unpack it, or save it as text, JSON Lines or Parquet.")
    if suffix in JSON_SUFFIXES:
        yield from _records(file, "line", _json_lines(file.path, config.encoding), config.text_field)
    elif suffix == ".parquet":
        yield from _records(file, "row", _parquet_rows(file.path, config.text_field), config.text_field)
    elif suffix in tables.DELIMITERS and config.encoding != "raw":
        yield from _records(file, "line", _table_rows(file.path, tables.DELIMITERS[suffix], config), config.text_field)
    else:
        yield as_one_document(file, config)


def as_one_document(file: File, config: DataConfig) -> Document:
    if config.source in NAMED or config.encoding == "raw":
        chunks = decoding.read_bytes(file.path)
    else:
        chunks = (text.encode() for text in decoding.read_text(file.path, config.encoding))
    return Document(file.name, os.fsencode(decoding.without_compression(file.name)), file.split, chunks)


def _records(file: File, unit: str, records: Iterable[tuple[int, object]], field: str) -> Iterator[Document]:
    for number, record in records:
        where = f"{file.path}, {unit} {number},"
        if not isinstance(record, dict) or not isinstance(record.get(field), str):
            raise RelposError(f"{where} has no text under {field!r}: {_instead(record, field)}. See data.text_field.")
        try:
            text = re.sub(r"\r\n?", "\n", record[field]).encode()
        except UnicodeEncodeError:
            raise RelposError(f"{where} holds half of a surrogate pair, which is not text.") from None
        yield Document(f"{file.name}, {unit} {number}", text, file.split, [text], is_file=False)


def _instead(record: object, field: str) -> str:
    if not isinstance(record, dict):
        return "it is not an object"
    if field in record:
        return f"that holds {record[field]!r:.40}"
    return f"its keys are {list(record)}"


def _json_lines(path: Path, encoding: str) -> Iterator[tuple[int, object]]:
    """Yields each line's number and record. Blank lines are passed over."""
    one_per_line = "It must be JSON Lines, with one whole object on each line."
    for number, line in _lines(path, decoding.read_text(path, "utf-8" if encoding == "raw" else encoding)):
        if line.lstrip().startswith("["):
            raise RelposError(f"{path}, line {number}, starts a JSON array. {one_per_line}")
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise RelposError(f"{path}, line {number}, is not JSON: {cause}. {one_per_line}") from None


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


def _table_rows(path: Path, delimiters: str, config: DataConfig) -> Iterator[tuple[int, object]]:
    def read_lines() -> Iterator[str]:
        return (f"{line}\n" for _, line in _lines(path, decoding.read_text(path, config.encoding)))

    for number, cell in tables.read_column(path, read_lines, delimiters, config.text_field):
        yield number, {config.text_field: cell}


def _parquet_rows(path: Path, field: str) -> Iterator[tuple[int, object]]:
    with needs_extra("parquet", f"Reading {path}"):
        import pyarrow.parquet

    try:
        with path.open("rb") as file, pyarrow.parquet.ParquetFile(file) as table:
            columns = [field] if field in table.schema_arrow.names else None  # The error will list them.
            batches = table.iter_batches(batch_size=256, columns=columns)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise RelposError(f"{path} is not a whole Parquet file: {error}") from None
