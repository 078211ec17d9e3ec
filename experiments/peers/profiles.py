"""Where a job's time goes, from `jax.profiler` on a CPU."""

import collections
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.extend

from relpos_jax.attention.cpu import build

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
    jax.clear_caches()  # Another program could have this one's name.
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            job()
        (path,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))

    by_operation = collections.Counter()
    for event in (event for plane in profile.planes for line in plane.lines for event in line.events):
        stats = dict(event.stats)
        if "hlo_op" in stats and not re.match(_NO_WORK_OF_ITS_OWN, event.name):
            by_operation[stats["hlo_module"], event.name] += event.duration_ns / 1e9

    by_kind, products = dict.fromkeys(_KINDS, 0.0), _products_in_cpp()
    for (program, name), seconds in by_operation.items():
        kind = next(kind for kind, pattern in _KINDS.items() if re.match(pattern, name))
        by_kind["matmuls" if (program, name) in products else kind] += seconds
    return by_kind


def _products_in_cpp() -> set[tuple[str, str]]:
    """Their programs and names. A profile does not tell them from attention, which is an `ffi_call` too."""
    compiled = jax.extend.backend.get_backend().live_executables()
    call = re.compile(rf'%(\S+) = .*custom_call_target="(?:{build.target("multiply")}|{build.target("einsum")})"')
    programs = (program for each in compiled for program in each.hlo_modules())
    return {(program.name, name) for program in programs for name in call.findall(program.to_string())}
