"""Reads and writes metrics.jsonl, which has each step once."""

import json
import logging
import math
import os
import re
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from etils import epath

from relpos_jax import storage

log = logging.getLogger(__name__)

# A line holds the step, and what was measured at it.
LogRow = dict[str, float]

_BUCKET_SECONDS = 30


def read_metrics(path: epath.Path, up_to: float = math.inf) -> list[LogRow]:
    """Reads the rows up to a step. It skips a line that a killed job left unfinished, or that a power cut damaged."""
    # Zeros end a line, or the halves on either side of them might join into a row that was never logged.
    lines = re.split(b"[\n\0]", path.read_bytes())[:-1] if path.exists() else []
    rows = [_parse(line) for line in lines if line.strip()]
    if damaged := rows.count(None):
        log.warning("%s has %d damaged lines, which are left out. No checkpoint depends on them.", path, damaged)
    return [row for row in rows if row is not None and row["step"] <= up_to]


def _parse(line: bytes) -> LogRow | None:
    try:
        row = json.loads(line.decode("utf-8-sig"))
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def best_validation(rows: list[LogRow]) -> LogRow | None:
    """Returns the first row with the lowest validation loss, among those that scored as many tokens as the last."""
    validated = [row for row in rows if "validation_loss" in row]
    alike = [row for row in validated if row.get("validation_tokens") == validated[-1].get("validation_tokens")]
    return min(alike, key=lambda row: row["validation_loss"], default=None)


class Tracker(NamedTuple):
    """A tracker takes a copy of each row."""

    add: Callable[[LogRow], None]
    flush: Callable[[], None] = lambda: None


class MetricsLog:
    """Continues a log from `step`, dropping the later rows, which the run is about to produce again."""

    def __init__(self, path: epath.Path, step: int, trackers: Sequence[Tracker] = ()) -> None:
        self._path, self._trackers, self._rows = path, trackers, read_metrics(path, step)
        self._rewrite()

    def add(self, row: LogRow) -> None:
        self._rows.append(row)
        if storage.is_local(self._path):
            with open(self._path, "a") as file:
                file.write(json.dumps(row) + "\n")
        elif time.monotonic() - self._written > _BUCKET_SECONDS:
            self._rewrite()
        for tracker in self._trackers:
            tracker.add(row)

    def amend(self, step: int, values: LogRow) -> None:
        """Adds values to the row of an earlier step."""
        self._rows = [row | values if row["step"] == step else row for row in self._rows]
        self._rewrite()
        for tracker in self._trackers:
            tracker.add({"step": step} | values)

    def flush(self) -> None:
        """Makes the rows so far outlast the machine. A checkpoint must never be ahead of them."""
        if storage.is_local(self._path):
            with open(self._path, "a") as file:
                os.fsync(file.fileno())
        else:
            self._rewrite()
        for tracker in self._trackers:
            tracker.flush()

    def _rewrite(self) -> None:
        # In a bucket, opening a file to append to it would overwrite it.
        storage.write(self._path, "".join(json.dumps(row) + "\n" for row in self._rows))
        self._written = time.monotonic()
