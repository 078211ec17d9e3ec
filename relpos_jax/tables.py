"""CSV files of measurements, in which names stay text when a spreadsheet opens them."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from relpos_jax import storage
from relpos_jax.errors import RelposError

Row = dict[str, Any]

_FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")
_NUMBERS = {"seed": int, "step": int, "length": int, "position": int, "tokens": int, "value": float}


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
    """The rows of a file, if it exists. An empty number is None."""
    if not path.exists():
        return []

    def parse(column: str, cell: str) -> Any:
        if column in _NUMBERS:
            return _NUMBERS[column](cell) if cell else None
        return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell

    try:
        reader = csv.DictReader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline=""), restval="")
        if missing := [column for column in required if column not in (reader.fieldnames or ())]:
            raise ValueError(f"it has no column {missing[0]!r}")
        return [{column: parse(column, cell) for column, cell in row.items()} for row in reader]
    except (ValueError, AttributeError, csv.Error) as error:
        raise RelposError(f"{path} is not as relpos_jax wrote it ({error}). Move it away to start afresh.") from None


def update(path: epath.Path, rows: Sequence[Row], key: Sequence[str]) -> None:
    """Adds `rows` to a file. They replace the rows with the same `key`, and all others stay."""
    with storage.lock(path.parent / f".{path.name}.lock"):
        fresh = {tuple(row[column] for column in key) for row in rows}
        kept = [row for row in read(path, key) if tuple(row[column] for column in key) not in fresh]
        columns = list(dict.fromkeys(column for row in [*rows[:1], *kept[:1]] for column in row))
        storage.write(path, to_csv([*kept, *rows], columns))
