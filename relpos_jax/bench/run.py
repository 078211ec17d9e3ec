"""Decides what to measure on this device, and reports it."""

import dataclasses
import functools
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

import jax
import numpy as np

from relpos_jax import options, runtime, sharding
from relpos_jax.attention.dispatch import BackendName, OwnBackend
from relpos_jax.bench import attention, baselines
from relpos_jax.bench.attention import Job, attempt, median_ms, temporary_mib
from relpos_jax.config.layering import Settings, merge, nest
from relpos_jax.config.resolve import resolve
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.batch import Batch
from relpos_jax.model.attention import RelativeAttention
from relpos_jax.options import DISTINCT, NOT_EMPTY, Checked, Count, Positive
from relpos_jax.runs.base_models import open_base_model
from relpos_jax.schemes.base import make_scheme
from relpos_jax.tables import Row
from relpos_jax.training.state import initial_state, mesh_of_a_run
from relpos_jax.training.step import Steps, steps_at_once, trace_step
from relpos_jax.training.usage import Usage

FORMAT_VERSION = 1

_Measurement = tuple[str, str, Callable[[], Row]]  # What is measured, on which backend, and how.

_ON_CPU = {"bench.batch_size": 1, "bench.num_heads": 8, "bench.length": 1024, "bench.dtype": "float32"}
_ON_CPU |= {"model.num_layers": 4, "model.d_model": 256, "model.memory_length": 256}
_ON_CPU |= {"train.batch_size": 8, "train.segment_length": 256}
_ELSEWHERE = {"model.num_layers": 12, "model.d_model": 512, "model.num_heads": 8, "model.memory_length": 2048}
_ELSEWHERE |= {"train.segment_length": 2048}
_ROWS_FOR_AN_ACCELERATOR = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchConfig(Checked):
    """The benchmark times causal attention with no memory, forward and backward.

    On a CPU the defaults are smaller.

    Attributes:
        seconds: No measurement starts after this long.
    """

    schemes: Annotated[tuple[str, ...], NOT_EMPTY, DISTINCT] = ("xl", "t5", "alibi", "shaw", "rope", "none")
    batch_size: Count = 4
    num_heads: Count = 16
    length: Count = 8192
    head_dim: Count = 64
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    repeats: Count = 5
    seconds: Positive = 400.0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch_size, self.length, self.num_heads, self.head_dim


def own_backends() -> list[BackendName]:
    kernels: list[BackendName] = ["cpu", "gpu", "tpu"]
    return [*(name for name in kernels if name == jax.default_backend()), "blockwise", "reference"]


def default_settings() -> Settings:
    if jax.default_backend() == "cpu":
        return nest(_ON_CPU)
    return nest(_ELSEWHERE | {"train.batch_size": _ROWS_FOR_AN_ACCELERATOR * jax.device_count()})


def bench(settings: Settings) -> Iterator[dict[str, Any]]:
    """Prints each measurement as it is made, and gives the report so far."""
    on_cpu = jax.default_backend() == "cpu"
    settings = merge(default_settings(), settings)
    config = options.convert(settings.pop("bench", {}), BenchConfig, "bench")
    run = resolve(merge({"model": {"dtype": config.dtype, "scan_layers": not on_cpu}}, settings), open_base_model)
    for kind in config.schemes:
        RelativeAttention(make_scheme(kind))  # Refuses an unknown or an absolute one now.
    print(f"{jax.devices()[0].device_kind}, {config.dtype}, [batch, length, heads, head size] = {list(config.shape)}")
    report = {"format_version": FORMAT_VERSION, "software": runtime.describe(), "bench": options.to_plain(config)}
    rows, deadline = [], time.monotonic() + config.seconds
    for name, backend, measure in _measurements(config, run):
        rows.append({"measured": name, "backend": backend} | attempt(measure, deadline))
        print(line_of(rows[-1]), flush=True)
        yield report | {"training_step": run.to_settings(), "results": rows, "recommended": recommend(rows)}
    print(*(f"For {kind}, set model.backend={backend}." for kind, backend in recommend(rows).items()), sep="\n")


def recommend(rows: list[Row]) -> dict[str, str]:
    """Picks for each scheme the fastest of our backends that passed its check and ran at full size."""
    usable = [row for row in rows if row["backend"] in own_backends() and row.get("passed") and row["share"] == 1]
    return {row["measured"]: row["backend"] for row in sorted(usable, key=lambda row: -row["ms"])}


def _measurements(config: BenchConfig, run: RunConfig) -> Iterator[_Measurement]:
    """Lists what to measure. The kernel and its baselines go first, in case time runs out."""
    kernel, *in_pure_jax = own_backends()
    yield from _of_our_own(config, run, kernel)
    for kind in (kind for kind in config.schemes if kind in ("none", "t5", "alibi")):
        name = "vendor" if kind == "none" else "vendor, dense bias"
        yield kind, name, functools.partial(_attention, config, kind, baselines.vendor)
        if kind != "none" and importlib.util.find_spec("torch"):
            sizes = config.shape, config.dtype, config.repeats
            yield kind, "FlexAttention", functools.partial(baselines.time_flex, kind, *sizes)
    for backend in in_pure_jax:
        yield from _of_our_own(config, run, backend)


def _of_our_own(config: BenchConfig, run: RunConfig, backend: BackendName) -> Iterator[_Measurement]:
    for kind in config.schemes:
        yield kind, backend, functools.partial(_attention, config, kind, backend)
    if backend != "reference":
        yield "training step", backend, functools.partial(_training_step, run, backend, config.repeats)


def _attention(config: BenchConfig, kind: str, backend: BackendName | OwnBackend) -> Row:
    result = attention.self_test(kind, backend, config.head_dim, config.dtype)
    if result.fault:
        return {"passed": False, "note": f"FAILED: {result.fault}."}
    timed = attention.time_backend(kind, backend, config.shape, config.length, config.dtype, config.repeats)
    return {"passed": True, "error": result.error} | timed


def _training_step(config: RunConfig, backend: BackendName, repeats: int) -> Row:
    config = config.replaced(model={"backend": backend})
    return time_step(config, step_job(config), repeats)


def step_job(config: RunConfig) -> Job:
    """Compiles a training step. Each row has a document's end in it, as nearly every batch of packed text has."""
    train, mesh = config.train, mesh_of_a_run(config)
    ids = np.random.default_rng(0).integers(0, config.model.vocab_size, (train.batch_size, train.step_length), np.int32)
    documents = np.broadcast_to(np.arange(train.step_length, dtype=np.int32) >= train.step_length // 3, ids.shape)
    batch = Batch._make(x[sharding.own_rows(mesh, len(ids))] for x in (ids, ids, documents.astype(np.int32), ids >= 0))
    count = steps_at_once(config, mesh)
    steps = Steps.of(count, train.batch_size, mesh, [batch] * count, [0.0] * count)
    states = [initial_state(config, mesh)]
    with jax.set_mesh(mesh):
        compiled = trace_step(config, mesh).lower().compile()

    def step() -> object:
        states.append(compiled(states.pop(), steps)[0])
        return states

    return Job(step, compiled)


def time_step(config: RunConfig, job: Job, repeats: int) -> Row:
    mesh, tokens = mesh_of_a_run(config), config.train.batch_size * config.train.step_length
    ms = median_ms(job.run, repeats) / steps_at_once(config, mesh)
    speed = Usage(config, mesh).speed(1000 * tokens / ms)
    return {"ms": ms, "temporary_mib": temporary_mib(job.compiled)} | speed


def line_of(row: Row) -> str:
    forms = {"ms": "{:9.1f} ms", "temporary_mib": "{:7,.0f} MiB", "error": "error {:.0e}", "note": "{}"}
    forms |= {"tokens_per_second": "{:,.0f} tokens/s", "share_of_peak_flops": "{:.0%} of peak FLOP/s"}
    cells = [form.format(row[key]) for key, form in forms.items() if key in row]
    cells += [f"(scaled up from {row['share']:.0%} of the work)"] if row.get("share", 1) < 1 else []
    return f"{row['measured']:14}{row['backend']:19}" + "  ".join(cells)
