"""Reads one column of a CSV or TSV file, as people and spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from relpos_jax.errors import RelposError

# A file may have any of the delimiters of its suffix.
DELIMITERS = {".csv": ",;\t|", ".tsv": "\t", ".tab": "\t"}

_MOST_LINES_ABOVE_THE_HEADER = 20
_MOST_CHARACTERS_IN_A_CELL = 32 << 20


class _Header(NamedTuple):
    """Describes a file's header. `line` counts from 1, and `dialect` holds the options of `csv.reader`."""

    line: int
    names: list[str]
    column: int
    dialect: dict[str, Any]


def read_column(
    path: Path, read_lines: Callable[[], Iterable[str]], delimiters: str, field: str
) -> Iterator[tuple[int, str]]:
    """Yields each row's line number, and its cell in the column `field`. `read_lines` reads the file afresh."""
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_CHARACTERS_IN_A_CELL))
    header = _find_header(path, read_lines(), delimiters, field)
    if delimiters == "\t":
        # Spreadsheets quote a TSV's cells, and many scripts do not. There a quotation mark that opens a cell is text.
        unquoted = header._replace(dialect=header.dialect | {"quoting": csv.QUOTE_NONE})
        as_quoted, as_unquoted = (_count(_cells(path, read_lines(), each)) for each in (header, unquoted))
        if as_unquoted and (not as_quoted or (as_quoted < as_unquoted and len(header.names) > 1)):
            header = unquoted
    return _cells(path, read_lines(), header)


def _count(cells: Iterator[tuple[int, str]]) -> int:
    """Counts the rows, or returns 0 if they do not fit the header."""
    try:
        return sum(1 for _ in cells)
    except RelposError:
        return 0


def _find_header(path: Path, lines: Iterable[str], delimiters: str, field: str) -> _Header:
    """Returns the first row that names the column. Only titles, which have fewer cells, may stand above it."""
    top = list(itertools.islice(lines, _MOST_LINES_ABOVE_THE_HEADER + 1))
    for number, line in enumerate(top):
        for delimiter in sorted(delimiters, key=line.count, reverse=True):
            is_spaced = delimiter != "\t" and line.count(f"{delimiter} ") == line.count(delimiter) > 0
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": is_spaced}
            *above, names = ([cell.strip() for cell in next(csv.reader([x], **dialect), [])] for x in top[: number + 1])
            columns = [i for i, name in enumerate(names) if name == field]
            columns = columns or [i for i, name in enumerate(names) if name.casefold() == field.casefold()]
            if not columns or any(sum(map(bool, row)) >= sum(map(bool, names)) for row in above):
                continue
            if len(columns) > 1:
                raise RelposError(f"{path} has {len(columns)} columns named {field!r}. Rename all but one.")
            if len(names) == 1 and len(delimiters) > 1:  # A single column does not show its delimiter.
                dialect = {"delimiter": "\0"}
            return _Header(number + 1, names, columns[0], dialect)
    first = next((line for line in top if line.strip() and not re.match('"?sep=', line)), "")
    raise RelposError(
        f"{path} has no column named {field!r}. It starts {first.strip()!r:.100}. Name the column of text in "
        'data.text_field, or set data.encoding = "raw" to read the whole file as one text.'
    )


def _cells(path: Path, lines: Iterable[str], header: _Header) -> Iterator[tuple[int, str]]:
    """Passes over empty rows, and the header where it comes again, as it does in files that were joined."""
    rows = csv.reader(itertools.islice(lines, header.line, None), strict=True, **header.dialect)
    advice = "A cell that holds the delimiter, a line break or a quotation mark must be in quotation marks."
    number, width = header.line + 1, len(header.names)
    least = max(i for i, name in enumerate(header.names) if name) + 1
    try:
        for row in rows:
            stripped = [cell.strip() for cell in row]
            if any(stripped) and stripped != header.names:
                if len(row) < least or any(stripped[width:]):
                    raise RelposError(f"{path}, line {number}, has {len(row)} cells for {width} columns. {advice}")
                yield number, row[header.column]
            number = header.line + rows.line_num + 1
    except csv.Error as error:
        raise RelposError(f"{path}, line {number}, is not a row of a table: {error}. {advice}") from None
