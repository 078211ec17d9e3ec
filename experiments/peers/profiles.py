"""Where a job's time goes, from `jax.profiler` on a CPU."""

import collections
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax

# By the name of XLA's operation. Its matmul library, YNNPACK, also gets large reductions and some elementwise work.
_KINDS = {
    "matmuls": "dot|ynn_fusion",
    "attention": "ffi_call",
    "copies and transposes": ".*(copy|transpose)",
    "waiting for and adding gradients": "all-reduce",
    "the rest": "",
}
_NO_WORK_OF_ITS_OWN = "while|call|cond"


def seconds_by_kind(job: Callable[[], object]) -> dict[str, float]:
    """The time in XLA's operations, added over all threads."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            job()
        (path,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))

    by_operation = collections.Counter()
    for event in (event for plane in profile.planes for line in plane.lines for event in line.events):
        if "hlo_op" in dict(event.stats) and not re.match(_NO_WORK_OF_ITS_OWN, event.name):
            by_operation[event.name] += event.duration_ns / 1e9

    by_kind = dict.fromkeys(_KINDS, 0.0)
    for name, seconds in by_operation.items():
        by_kind[next(kind for kind, pattern in _KINDS.items() if re.match(pattern, name))] += seconds
    return by_kind
