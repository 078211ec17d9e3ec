"""Timing, and the record of what could not be timed."""

import statistics
import time
from collections.abc import Callable

import jax

from relpos_jax.tables import Row


def median_ms(call: Callable[[], object], repeats: int) -> float:
    """After one call that is not counted."""
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds[1:])


def temporary_mib(compiled: jax.stages.Compiled) -> float:
    analysis = compiled.memory_analysis()
    assert analysis is not None
    return analysis.temp_size_in_bytes / 2**20


def attempt(measure: Callable[[], Row], deadline: float) -> Row:
    """A measurement, or a note of why there is none."""
    if time.monotonic() > deadline:
        return {"note": "Skipped: bench.seconds ran out."}
    try:
        return measure()
    except Exception as error:  # On untried hardware, finding out what fails is the point.
        return {"note": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}
