"""CSV files of measurements, in which names stay text when a spreadsheet opens them."""

import csv
import io
import logging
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
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, which `read` removes."""
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(columns)
    for row in rows:
        cells = (row.get(column) for column in columns)
        writer.writerow(f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in cells)
    return out.getvalue()


def read(path: epath.Path, required: Sequence[str] = ()) -> list[Row]:
    """The rows of a file, or none if it is missing or unreadable. An empty number is None."""
    try:
        return _read(path, required)
    except DamagedError:
        return []


def replace(path: epath.Path, key: Row, rows: Sequence[Row]) -> list[Row]:
    """Puts `rows` in place of those that have the cells of `key`, and returns those.

    All others stay, and so does an unreadable file.
    """
    if not rows and not path.exists():
        return []
    with locks.lock(path.parent / f".{path.name}.lock"):
        try:
            stored = _read(path, list(key))
        except DamagedError as damage:
            stored, content = [], path.read_bytes()
            copy = path.with_name(f"{path.stem}.damaged-{zlib.crc32(content):08x}.csv")
            storage.write(copy, content)
            log.warning("%s It starts afresh, and the old one is kept as %s.", damage, copy.name)
        kept = [row for row in stored if not key.items() <= row.items()]
        replaced = [row for row in stored if key.items() <= row.items()]
        columns = list(dict.fromkeys(column for row in [*rows, *kept[:1]] for column in row)) or list(key)
        if not stored or to_csv(replaced, columns) != to_csv(rows, columns):
            storage.write(path, to_csv([*kept, *rows], columns))
    return replaced


def _read(path: epath.Path, required: Sequence[str]) -> list[Row]:
    """A last row that was cut short is left out."""
    if not path.exists():
        return []
    try:
        reader = csv.DictReader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline=""))
        if missing := [column for column in required if column not in (reader.fieldnames or ())]:
            raise ValueError(f"it has no column {missing[0]!r}")
        whole = (row for row in reader if None not in row.values())
        return [{column: _parse(column, cell) for column, cell in row.items()} for row in whole]
    except (ValueError, AttributeError, csv.Error) as error:
        raise DamagedError(f"{path} is not as relpos_jax wrote it ({error}).") from None


def _parse(column: str, cell: str) -> object:
    if column in _NUMBERS:
        return _NUMBERS[column](cell) if cell else None
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
