"""Reads and writes CSV files of measurements, in which names stay text when a spreadsheet opens them."""

import csv
import io
import logging
import operator
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from relpos_jax import locks, storage
from relpos_jax.errors import DamagedError

log = logging.getLogger(__name__)

Row = dict[str, Any]

_FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")
_INTEGERS = ("seed", "step", "length", "position", "tokens", "longest_distance", "protocol_version", "group")
_FLOATS = ("value", "share_past_training", "share_trained_on", "low", "high", "sum", "weight")
_NUMBERS = dict.fromkeys(_INTEGERS, int) | dict.fromkeys(_FLOATS, float)


def to_csv(rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> str:
    """Returns CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe, which `read` removes."""
    return _text([columns, *_lines(rows, columns)])


def read(path: epath.Path, required: Sequence[str] = ()) -> list[Row]:
    """Returns the rows of a file, or none if it is missing or unreadable. An empty number is None."""
    try:
        columns, lines = _read(path, required)
    except DamagedError:
        return []
    return [_row(columns, line) for line in lines]


def replace(path: epath.Path, key: Row, rows: Sequence[Row]) -> list[Row]:
    """Puts `rows` in place of those that have the cells of `key`, and returns those.

    All others stay, and so does an unreadable file. They are copied as text, since a file may hold very many.
    """
    if not rows and not path.exists():
        return []
    with locks.lock(path.parent / f".{path.name}.lock"):
        try:
            had, lines = _read(path, list(key))
        except DamagedError as damage:
            had, lines, content = list(key), [], path.read_bytes()
            copy = path.with_name(f"{path.stem}.damaged-{zlib.crc32(content):08x}.csv")
            storage.write(copy, content)
            log.warning("%s It starts afresh, and the old one is kept as %s.", damage, copy.name)
        keys = list(zip(*(map(operator.itemgetter(had.index(name)), lines) for name in key), strict=True))
        wanted = {cells for cells in set(keys) if _row(list(key), cells) == key}
        replaced = [_row(had, line) for line, cells in zip(lines, keys, strict=True) if cells in wanted]
        kept = [line for line, cells in zip(lines, keys, strict=True) if cells not in wanted]
        columns = list(dict.fromkeys([*(column for row in rows for column in row), *(had if kept else key)]))
        if not lines or to_csv(replaced, columns) != to_csv(rows, columns):
            if columns != had:
                kept = [[line[had.index(name)] if name in had else "" for name in columns] for line in kept]
            storage.write(path, _text([columns, *kept, *_lines(rows, columns)]))
    return replaced


def _read(path: epath.Path, required: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """Returns the columns and each row's cells, as text. A last row that was cut short is left out."""
    if not path.exists():
        return list(required), []
    try:
        columns, *lines = csv.reader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline=""))
        if missing := [column for column in required if column not in columns]:
            raise ValueError(f"it has no column {missing[0]!r}")
        lines = [line for line in lines if len(line) >= len(columns)]
        for column, cells in zip(columns, zip(*lines, strict=True), strict=True) if lines else ():
            if column in _NUMBERS:  # This raises for a cell that is no number.
                list(map(_NUMBERS[column], filter(None, set(cells))))
    except (ValueError, csv.Error) as error:
        raise DamagedError(f"{path} is not as relpos_jax wrote it ({error}).") from None
    return columns, lines


def _row(columns: Sequence[str], cells: Sequence[str]) -> Row:
    return {column: _parse(column, cell) for column, cell in zip(columns, cells, strict=True)}


def _lines(rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> list[list[Any]]:
    cells = (map(row.get, columns) for row in rows)
    return [[f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in own] for own in cells]


def _text(lines: Iterable[Sequence[Any]]) -> str:
    csv.writer(out := io.StringIO()).writerows(lines)
    return out.getvalue()


def _parse(column: str, cell: str) -> object:
    if column in _NUMBERS:
        return _NUMBERS[column](cell) if cell else None
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
