"""Tests one backend against the reference, and times it."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from relpos_jax.attention.dispatch import BackendName, OwnBackend, Unnamed, as_function
from relpos_jax.attention.kernels import kernels_of
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.selftest import Case, Verdict, check
from relpos_jax.model.attention import RelativeAttention
from relpos_jax.runtime import is_out_of_memory
from relpos_jax.schemes.base import make_scheme
from relpos_jax.tables import Row


def median_ms(call: Callable[[], object], repeats: int) -> float:
    """Times `call` in milliseconds, after one call that is not counted."""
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
    """Returns a measurement, or a note of why there is none."""
    if time.monotonic() > deadline:
        return {"note": "Skipped: bench.seconds ran out."}
    try:
        return measure()
    except Exception as error:  # On untried hardware, finding out what fails is the point.
        return {"note": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}


def with_gradients(layer: RelativeAttention, **masks: Array | np.ndarray | None) -> Callable[..., PyTree]:
    """Returns the function from (cotangent, variables, q, k, v) to the output and every gradient."""

    apply: Callable[..., PyTree] = layer.apply

    def attend(variables: PyTree, q: Array, k: Array, v: Array) -> Array:
        return apply(variables, q, k, v, **masks, inputs=_as_inputs(v))

    def run(cotangent: Array, *inputs: PyTree) -> PyTree:
        out, pull_back = jax.vjp(attend, *inputs)
        return out, pull_back(cotangent)

    return run


def make_inputs(kind: str, shape: tuple[int, ...], key_length: int, dtype: str) -> tuple[PyTree, ...]:
    """Draws the arguments of `with_gradients`. The parameters are random too, because some start at zero."""
    rng, key_shape = np.random.default_rng(0), (shape[0], key_length, *shape[2:])
    g, q, k, v = (rng.standard_normal(s, np.float32).astype(dtype) for s in (shape, shape, key_shape, key_shape))
    layer = RelativeAttention(make_scheme(kind), backend="reference")
    shapes = jax.eval_shape(layer.init, jax.random.key(0), q, k, v, inputs=_as_inputs(v))
    variables = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / (*x.shape, 1)[0] ** 0.5, shapes)
    return jax.device_put((g, variables, q, k, v))


def _as_inputs(v: Array | np.ndarray) -> Array | np.ndarray:
    """The values stand for the layer's input, where a scheme reads that."""
    return v.reshape(*v.shape[:2], -1)


def self_test(kind: str, backend: BackendName | OwnBackend, head_dim: int, dtype: str) -> Verdict:
    """Tests a backend anew on a call like the scheme's. A baseline takes no memory and no masks."""
    calls: list[Case] = []

    def note(operands: Operands) -> Array:
        calls.append(Case.like(operands))
        return operands.q[..., : operands.value_dim]

    def attend(x: Operands) -> Array:
        """A kernel is called directly, since `dispatch` would hide one that has failed."""
        kernel = next((each for each in kernels_of(str(backend)) if each.takes(x)), None)
        return (kernel.load() if kernel else as_function(backend))(x)

    layer = RelativeAttention(make_scheme(kind), backend=Unnamed(note))
    jax.eval_shape(with_gradients(layer), *make_inputs(kind, (1, 2, 2, head_dim), 2, dtype))
    masked = calls[0]
    plain = dataclasses.replace(masked, queries=256, keys=256, window=None, documents_and_padding=False)
    # Without tables, the plain case reaches the vendor's kernel, and the masked one ours.
    return check(attend, *([plain] if callable(backend) else [masked] if masked.tables else [plain, masked]))


class Job(NamedTuple):
    """A job is compiled and ready to time. `run` does it once."""

    run: Callable[[], object]
    compiled: jax.stages.Compiled


def attention_job(
    kind: str, backend: BackendName | OwnBackend, shape: tuple[int, ...], key_length: int, dtype: str
) -> Job:
    """Our backends get document ids, as in training. Each row is one document."""
    layer = RelativeAttention(make_scheme(kind), backend=backend)

    @jax.jit
    def run(document_ids: Array | None, *inputs: PyTree) -> PyTree:
        return with_gradients(layer, document_ids=document_ids)(*inputs)

    ids = jax.device_put(np.zeros((shape[0], key_length), np.int32)) if isinstance(backend, str) else None
    inputs = ids, *make_inputs(kind, shape, key_length, dtype)
    compiled = run.lower(*inputs).compile()
    return Job(functools.partial(compiled, *inputs), compiled)


def time_backend(
    kind: str, backend: BackendName | OwnBackend, shape: tuple[int, ...], key_length: int, dtype: str, repeats: int
) -> Row:
    """Times a backend. What does not fit the device is timed on a `share` of the rows and heads, and scaled up."""
    room = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**33) / 2**20
    batch, queries, heads, head_dim = shape
    while True:
        try:
            job = attention_job(kind, backend, (batch, queries, heads, head_dim), key_length, dtype)
            if (size := temporary_mib(job.compiled)) > 0.9 * room:
                raise MemoryError(f"It needs {size:,.0f} MiB.")
            share, ms = batch * heads / (shape[0] * shape[2]), median_ms(job.run, repeats)
            return {"ms": ms / share, "temporary_mib": size / share, "share": share}
        except (MemoryError, jax.errors.JaxRuntimeError) as failure:
            if batch * heads == 1 or not is_out_of_memory(failure):
                raise
            batch, heads = (1, heads) if batch > 1 else (1, max(heads // 4, 1))
