"""Times one part of measure_gpu.py. Its jobs are compiled side by side, and then timed one at a time."""

import argparse
import collections
import dataclasses
import functools
import itertools
import json
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import relpos_jax as rp
from relpos_jax import runtime, storage
from relpos_jax.attention.dispatch import Unnamed
from relpos_jax.bench import baselines
from relpos_jax.bench.attention import Job, attempt, attention_job, median_ms, temporary_mib
from relpos_jax.bench.run import BenchConfig, line_of, step_job, time_step
from relpos_jax.config import parse
from relpos_jax.config.resolve import resolve
from relpos_jax.config.schema import RunConfig
from relpos_jax.model.state import empty_cache
from relpos_jax.model.weights import initial_weights
from relpos_jax.runs.base_models import open_base_model
from relpos_jax.tables import Row
from tools.launches import launches

_REPEATS = 15
_WALKS = "forward", "backward_along_"
_SHORT_BENCH = BenchConfig(batch_size=1, num_heads=2, length=128)
_SHORT_RECIPE = ["model.num_layers=1", "model.d_model=32", "model.num_heads=2", "model.d_ff=64"]
_SHORT_RECIPE += ["train.batch_size=2", "train.segment_length=16", "train.segments_per_step=2"]


def _compiled_together(makers: dict[Any, Callable[[], Job]]) -> dict[Any, Future[Job]]:
    with ThreadPoolExecutor(runtime.usable_cores()) as pool:
        return {name: pool.submit(make) for name, make in makers.items()}


def _row(measured: str, backend: str, measure: Callable[[], Row], is_needed: bool = False) -> Row:
    return {"measured": measured, "backend": backend, "is_needed": is_needed} | attempt(measure, math.inf)


def _time(job: Future[Job]) -> Row:
    return {"ms": median_ms(job.result().run, _REPEATS), "temporary_mib": temporary_mib(job.result().compiled)}


def _attention_maker(kind: str, backend: Any, short: bool) -> Callable[[], Job]:
    bench = _SHORT_BENCH if short else BenchConfig()
    return functools.partial(attention_job, kind, backend, bench.shape, bench.length, bench.dtype)


def _recipe(name: str, short: bool) -> RunConfig:
    path = Path(__file__).parents[1] / "configs" / f"{name}.toml"
    return resolve(parse.read(path, _SHORT_RECIPE if short else []), open_base_model)


def attention(short: bool) -> Iterator[Row]:
    """Times each scheme at the benchmark's shape, and cuDNN with no positions."""
    ours = jax.default_backend()
    makers = {(kind, ours): _attention_maker(kind, ours, short) for kind in BenchConfig.schemes}
    makers["none", "vendor"] = _attention_maker("none", baselines.vendor, short)
    for (kind, backend), job in _compiled_together(makers).items():
        yield _row(kind, backend, functools.partial(_time, job), is_needed=True)


def recipes(short: bool) -> Iterator[Row]:
    """Times and profiles a step of each recipe, on random tokens."""
    configs = {name: _recipe(name, short) for name in ("fineweb", "enwik8")}
    jobs = _compiled_together({name: functools.partial(step_job, config) for name, config in configs.items()})
    for name, job in jobs.items():
        yield _row(name, "auto", lambda name=name, job=job: time_step(configs[name], job.result(), 5), is_needed=True)
    for name, job in jobs.items():
        yield _row(name, "profile", lambda job=job: _profile(job.result()))


def launches_in_time(call: Callable[[], object]) -> Iterator[tuple[str, float]]:
    """Profiles a call, and gives the name and the milliseconds of each thing that the device did."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(call())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    every_line = [line for plane in profile.planes for line in plane.lines]
    streams = [line for line in every_line if line.name.startswith("Stream")]  # A CPU has none.
    return ((event.name, event.duration_ns / 1e6) for line in streams or every_line for event in line.events)


def _profile(job: Job) -> Row:
    """Adds up the device's time by launch, and by part of the model where a launch has its name in the program."""
    known = {re.sub(r"\W", "_", each.name): each for each in launches(job.compiled.as_text() or "")}
    by_launch, by_part = collections.Counter[str](), collections.Counter[str]()
    for event, ms in launches_in_time(job.run):
        if launch := known.get(re.sub(r"\W", "_", event)):
            name, part = f"{launch.shape[:50]} {re.sub(r'layer_[0-9]+', 'layer', launch.scope)[-70:]}", launch.part
        elif jax.default_backend() == "gpu":
            name, part = event[:120], "Triton" if event.startswith(_WALKS) else "cuBLAS and copies"
        else:
            continue
        by_launch[name] += ms
        by_part[part] += ms
    note = ", ".join(f"{part} {ms:.1f}" for part, ms in by_part.most_common())
    return {"ms": by_part.total(), "note": note, "ms_by_launch": dict(by_launch.most_common(60))}


def decoding(short: bool) -> Iterator[Row]:
    """Times a token of fineweb.toml's model, beside one read of its weights and its KV cache at the device's rate."""
    block = jnp.ones(2**20 if short else 2**30, jnp.float32)
    bytes_a_ms = block.nbytes / median_ms(functools.partial(jax.jit(jnp.sum), block), _REPEATS)
    block.delete()
    model = _recipe("fineweb", short).model
    cases = [(model, 1, 768), (model, 64, 768), (dataclasses.replace(model, num_kv_heads=2), 64, 3840)]
    for config, rows, length in [(model, 2, 16)] if short else cases:
        measure = functools.partial(_time_a_token, config, rows, length, bytes_a_ms)
        yield _row(f"{rows} x {length}", f"{config.kv_heads} heads of keys", measure, is_needed=True)


def _time_a_token(config: rp.ModelConfig, rows: int, length: int, bytes_a_ms: float) -> Row:
    """The difference between a long text and a shorter one leaves out the prompt. Both have the same room."""
    model, prompt, (few, many) = rp.Transformer(config), np.ones((rows, length), np.int32), (16, 256)
    variables = {"params": jax.jit(initial_weights, static_argnums=0)(config, jax.random.key(0))}
    generate = functools.partial(rp.generate, model, variables, prompt, keep_logits=False)
    ms = (median_ms(lambda: generate(many), 3) - median_ms(lambda: generate(few), 3)) / (many - few)
    cache = jax.eval_shape(lambda: empty_cache(config, rows, length + (few + many) // 2))
    read = sum(x.size for x in jax.tree.leaves((variables, cache))) * jnp.dtype(config.dtype).itemsize
    return {"ms": ms, "note": f"{1000 * rows / ms:,.0f} tokens/s, {read / bytes_a_ms / ms:.0%} of the memory limit"}


def peers(short: bool) -> Iterator[Row]:
    """Times what needs PyTorch: GPT-2 under `torch.compile`, and FlexAttention."""

    def plain_gpt2() -> Row:
        from tools import plain_gpt2

        return plain_gpt2.time_step(_recipe("fineweb", short), "cuda" if jax.default_backend() == "gpu" else "cpu")

    yield _row("fineweb", "torch.compile", plain_gpt2)
    bench = _SHORT_BENCH if short else BenchConfig()
    for kind in ("alibi", "t5"):
        yield _row(
            kind, "FlexAttention", functools.partial(baselines.time_flex, kind, bench.shape, bench.dtype, _REPEATS)
        )


def tuning(short: bool) -> Iterator[Row]:
    """Times each walk with other tiles, warps and stages. A scheme's first row has those that the backend picks."""
    trials = [(None, None, None), *itertools.product([64], [4], (1, 2, 3)), *itertools.product([128], [8], (2, 3))]
    for kind in ("xl", "alibi", "none", "shaw", "t5"):
        jobs = _compiled_together({each: _attention_maker(kind, with_options(*each), short) for each in trials})
        for (tile, warps, stages), job in jobs.items():
            options = f"{tile} {warps}w {stages}s" if tile else "as it is"
            yield _row(kind, options, lambda job=job: time_walks(job.result()))


def time_walks(job: Job) -> Row:
    ms, by_walk = median_ms(job.run, _REPEATS), collections.Counter[str]()
    for name, each in launches_in_time(lambda: [job.run() for _ in range(_REPEATS)]):
        by_walk[name.removeprefix(_WALKS[1]) if name.startswith(_WALKS) else "the rest"] += each / _REPEATS
    return {"ms": ms, "note": ", ".join(f"{walk} {each:.2f}" for walk, each in sorted(by_walk.items()))}


def with_options(tile: int | None, warps: int | None, stages: int | None) -> Unnamed:
    from relpos_jax.attention.gpu import backend, launch

    def call(*arrays: jax.Array, **options: Any) -> list[jax.Array]:
        return launch.call(*arrays, **options | ({"num_warps": warps, "num_stages": stages} if tile else {}))

    return Unnamed(functools.partial(backend.attend, tile=tile, call=call))


def main() -> None:
    parts = {each.__name__: each for each in (attention, recipes, decoding, peers, tuning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("output")
    parser.add_argument("--short", action="store_true")
    arguments = parser.parse_args()
    if arguments.part == "peers":
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs the memory.
    runtime.configure(use_every_core=False)  # A stage that is run again finds what it had compiled.
    rows = []
    for row in parts[arguments.part](arguments.short):
        rows.append(row)
        storage.write(storage.resolve(arguments.output), json.dumps({"rows": rows}))
        print(line_of(row), flush=True)


if __name__ == "__main__":
    main()
