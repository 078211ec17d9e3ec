"""The self-test that a kernel must pass on a device before `auto` takes it.

Outputs and gradients are compared with the reference. Each runs in a process of its own, since a kernel may crash:
`python -m relpos_jax.attention.selftest NAME`.
"""

import dataclasses
import functools
import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from relpos_jax import distributed, locks, runtime, storage
from relpos_jax.attention import dispatch, kernels, reference
from relpos_jax.attention.cpu import build, product
from relpos_jax.attention.cpu.einsum import einsum
from relpos_jax.attention.dispatch import Backend
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.kernels import KERNELS, Device, Kernel, SelfTestResult, SelfTestResults, kernels_of
from relpos_jax.attention.key_bias import KeyBias
from relpos_jax.attention.masks import make_mask
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError
from relpos_jax.runtime import is_out_of_memory

log = logging.getLogger(__name__)

# Of the norm of the difference from the float32 reference, over the reference's norm.
TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}

# The line after which a process that dies has been killed by the kernel.
STARTED = "The self-test has started."

_BATCH, _HEADS = 2, 2

# On a GPU, XLA would spend longer on tuning a case's products than on all the rest.
_jit = functools.partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})


@dataclasses.dataclass(frozen=True)
class Case:
    """By default there is memory, no length is a multiple of a tile, and the tables end within sight."""

    dtype: str
    head_dim: int
    tables: tuple[str, ...] = ()
    offsets: range = range(-40, 1)
    queries: int = 530
    keys: int = 700
    causal: bool = True
    window: int | None = None
    documents_and_padding: bool = False
    dropout: float = 0.0
    key_bias: bool = False

    def inputs(self) -> tuple[np.ndarray, PyTree]:
        """The output's gradient, and (q, k, v, terms, a key bias's steps).

        All are float32, and exact in `dtype`.
        """
        rng = np.random.default_rng(0)

        def draw(*shape: int) -> np.ndarray:
            return rng.standard_normal(shape, np.float32).astype(self.dtype).astype(np.float32)

        g, q, k, v = (draw(_BATCH, n, _HEADS, self.head_dim) for n in (self.queries,) * 2 + (self.keys,) * 2)
        rows = (_HEADS, len(self.offsets))
        tables: PyTree = {name: draw(*rows) if name == "bias" else draw(*rows, self.head_dim) for name in self.tables}
        steps = -abs(draw(_BATCH, self.keys, _HEADS)) / 64 if self.key_bias else None
        return g, (q, k, v, OffsetTerms(**tables, first_offset=self.offsets.start), steps)

    def with_gradients(self, backend: Backend, dtype: str) -> Callable[[Array, PyTree], PyTree]:
        """A function of `inputs()` that computes in `dtype`."""
        j = np.arange(_BATCH * self.keys).reshape(_BATCH, self.keys)
        masks: PyTree = {"key_mask": j % 7 > 0, "document_ids": j // 450} if self.documents_and_padding else {}
        seeds = np.random.default_rng(1).integers(2**32, size=(_BATCH, self.queries, _HEADS), dtype=np.uint32)
        dropout = Dropout(jnp.asarray(seeds), self.dropout) if self.dropout else None

        def attend(q: Array, k: Array, v: Array, terms: OffsetTerms, steps: Array | None) -> Array:
            mask = make_mask(_BATCH, self.queries, self.keys, causal=self.causal, window=self.window, **masks)
            q, k, v = (x.astype(dtype) for x in (q, k, v))
            key_bias = None if steps is None else KeyBias.between(steps).for_the_last(self.queries)
            operands = Operands(q, k, v, terms, mask, dropout, self.head_dim**-0.5, key_bias=key_bias)
            return dispatch.attend(operands, dispatch.Unnamed(backend)).astype(jnp.float32)

        def run(g: Array, inputs: PyTree) -> PyTree:
            out, pull_back = jax.vjp(attend, *inputs)
            return out, pull_back(g)

        return run


_EVERY_TABLE = ("bias", "keys", "values")
_EVERYTHING = Case("float32", 24, _EVERY_TABLE, window=600, documents_and_padding=True, dropout=0.1, key_bias=True)
_BIDIRECTIONAL = Case("bfloat16", 64, ("bias",), range(-40, 41), causal=False)

# A GPU or TPU kernel is compiled anew for each dtype, head size and set of tables. Those that need the most room
# on the chip are here.
_FOR_OUR_KERNELS = (
    _EVERYTHING,
    _BIDIRECTIONAL,
    Case("bfloat16", 64, _EVERY_TABLE, range(-699, 1), documents_and_padding=True),
    Case("bfloat16", 64, key_bias=True),
    Case("bfloat16", 128, _EVERY_TABLE, range(-699, 1)),
    Case("bfloat16", 128, ("bias",), queries=1, documents_and_padding=True),
    Case("float32", 128, _EVERY_TABLE, range(-699, 1)),
    Case("bfloat16", 256, _EVERY_TABLE, range(-699, 1)),
    Case("float32", 256, _EVERY_TABLE, range(-699, 1)),
)

# The window is short, so that one key too many stands out from bfloat16's rounding.
_FOR_VENDORS = (
    Case("bfloat16", 64, queries=512, keys=512),
    Case("bfloat16", 128, queries=512, keys=512, window=9),
    Case("bfloat16", 64, queries=256, keys=256, causal=False),
)

# A single query has code of its own. This one sees more keys than the kernel takes at a time.
_FOR_THE_CPU = (
    dataclasses.replace(_EVERYTHING, tables=(*_EVERY_TABLE, "queries"), queries=150, keys=300, window=200),
    Case("float32", 24, queries=1, keys=1100),
)

CASES = {
    "blockwise": (_EVERYTHING, _BIDIRECTIONAL),
    "cpu": _FOR_THE_CPU,
    "triton": _FOR_OUR_KERNELS,
    "pallas": _FOR_OUR_KERNELS,
    "cudnn": _FOR_VENDORS,
    "splash": (*_FOR_VENDORS, Case("bfloat16", 64, queries=256, keys=640, documents_and_padding=True)),
}


def relative_error(found: PyTree, expected: PyTree) -> float:
    """The largest among the arrays. A NaN in any gives NaN."""
    as_float64 = functools.partial(np.asarray, dtype=np.float64)
    pairs = zip(*(map(as_float64, jax.tree.leaves(tree)) for tree in (found, expected)), strict=True)
    return float(np.max([np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in pairs]))


def check(backend: Backend, cases: tuple[Case, ...]) -> SelfTestResult:
    """A case that cannot run, as for want of shared memory, rules out only itself. A wrong number rules out all."""
    with ThreadPoolExecutor(runtime.usable_cores()) as pool:  # Nearly all the time goes on compiling.
        outcomes = list(pool.map(functools.partial(_try_case, backend), cases))

    errors: list[float] = []
    not_run: dict[str, str | None] = {}
    for case, outcome in zip(cases, outcomes, strict=True):
        not_run.setdefault(name := f"{case.dtype} {case.head_dim}")
        if isinstance(outcome, str):
            not_run[name] = outcome
        elif outcome <= TOLERANCES[case.dtype]:
            errors.append(outcome)
        else:
            return SelfTestResult(
                f"it differs from the reference by {outcome:.1e} in {case.dtype}, at head size {case.head_dim}"
            )
    if all(not_run.values()):
        return SelfTestResult(next(iter(not_run.values())))
    return SelfTestResult(None, max(errors), not_run)


def _try_case(backend: Backend, case: Case) -> float | str:
    """The relative error, or why the case did not run."""
    inputs = case.inputs()
    with jax.default_matmul_precision(None):  # A user's lower one would read as a fault.
        expected = _jit(case.with_gradients(reference.attend, "float32"))(*inputs)
        try:
            found = jax.block_until_ready(_jit(case.with_gradients(backend, case.dtype))(*inputs))
        except Exception as error:  # On untried hardware, finding out what fails is the point.
            if _says_nothing_of_the_kernel(error):
                raise
            return _in_short(error)
    return relative_error(found, expected)


def _says_nothing_of_the_kernel(error: Exception) -> bool:
    """The device is busy, or a compiler or a library is missing. A TPU's VMEM is the kernel's alone."""
    return isinstance(error, RelposError) or (is_out_of_memory(error) and "vmem" not in str(error).lower())


def _in_short(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[-600:]}"


def _check_products() -> SelfTestResult | None:
    """The fault, if any, of the products that are built with the CPU kernel and share its result."""
    rng = np.random.default_rng(0)
    shapes = (1, 1, 388), (388, 259), (388, 50), (50, 259)  # The first product has three uneven shares.
    x, w, y, g = (rng.standard_normal(shape, np.float32) for shape in shapes)

    def products(x: Array, w: Array, y: Array, g: Array) -> PyTree:
        return product.multiply(x, w), einsum("ni,no->io", y, w), einsum("io,no->ni", g, w)

    error = relative_error(jax.jit(products)(x, w, y, g), (x @ w, y.T @ w, w @ g.T))
    if error <= TOLERANCES["float32"]:
        return None
    return SelfTestResult(f"it differs from the reference by {error:.1e} in a product with weights")


MOST_SECONDS = 300


def apart_from_a_pod() -> dict[str, str]:
    """The environment for a process that takes one chip of a TPU slice, and so waits for no other host."""
    one_chip = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1", "TPU_VISIBLE_CHIPS": "0"}
    return {key: value for key, value in os.environ.items() if not key.startswith("MEGASCALE_")} | one_chip


# A process that one of these ends was stopped from outside, which says nothing about the kernel.
_FROM_OUTSIDE = (-signal.SIGINT, -signal.SIGTERM, -signal.SIGKILL)


@functools.cache
def run_on_accelerator() -> None:
    """Call it before this process opens a device, because a TPU serves one process at a time."""
    if runtime.may_have_an_accelerator() and (device := find_device()) and device.platform != "cpu":
        _run_what_is_missing(device)


def agree_on_results(*, run_on_cpu: bool) -> None:
    """Puts in force the results on which all hosts agree, and warns once of the kernels that are ruled out."""
    device = Device.local()
    if run_on_cpu and device.platform == "cpu" and build.name_of_build():
        build.start_in_the_background()  # While the self-test's process starts.
        _run_what_is_missing(device)
    everywhere = distributed.gather(own := kernels.stored_results(device))
    agreed = {name: _worst([each.get(name) for each in everywhere]) for name in own}
    kernels.adopt(agreed)
    if reasons := " ".join(_why_ruled_out(device, agreed)):
        _warn_once(reasons)


def _worst(found: list[SelfTestResult | None]) -> SelfTestResult | None:
    given = [SelfTestResult(*each) for each in found if each is not None]
    failures = [each for each in given if each.fault]
    if failures:
        return failures[0]
    if len(given) < len(found):
        return None
    cases = {name: next(filter(None, (each.cases.get(name) for each in given)), None) for name in given[0].cases}
    return given[0]._replace(cases=cases)


@functools.cache
def _warn_once(reasons: str) -> None:
    log.warning("Where no other kernel serves, attention runs in pure JAX, which is slower. %s", reasons)


def _why_ruled_out(device: Device, agreed: SelfTestResults) -> Iterator[str]:
    for kernel in kernels_of(device.platform):
        result = agreed[kernel.name]
        if result and result.fault:
            record = kernels.path_of_result(kernel, device)
            yield f"{kernel.name} failed its self-test: {result.fault}. To test it again, delete {record}."
        elif result:
            failed = [name.replace(" ", " at head size ") for name, fault in result.cases.items() if fault]
            yield from (f"{kernel.name} does not run here in {name}." for name in failed)
        elif device.platform == "cpu":
            continue
        elif not kernel.is_installed:
            yield f"{kernel.name} needs relpos_jax's extra {kernel.platform!r}."
        else:
            yield f"{kernel.name} has not been tested. Run `relpos bench` while the device is free."


def _run_what_is_missing(device: Device) -> None:
    with locks.lock(storage.writable_cache_folder("self-tests") / ".lock"):  # Jobs that start together wait for one.
        for kernel in kernels_of(device.platform):
            if kernel.is_installed and not kernels.stored_results(device)[kernel.name]:
                run_and_store(kernel, device)


def run_and_store(kernel: Kernel, device: Device, seconds: float = MOST_SECONDS) -> SelfTestResult | None:
    log.info("Testing the kernel %s on %s. This happens once for each set of versions.", kernel.name, device.kind)
    if result := run_in_a_process(kernel.name, device, seconds):
        kernels.store(kernel, device, result)
    return result


def run_in_a_process(name: str, device: Device, seconds: float = MOST_SECONDS) -> SelfTestResult | None:
    """Tests a kernel or a backend. None says that the check could not be made, as on a machine too busy to finish."""
    status, lines, last_words = _in_a_new_process(name, seconds)
    if STARTED not in lines or json.dumps(device) not in lines or status in _FROM_OUTSIDE:
        log.info("%s could not be tested. %s", name, last_words)
        return None
    if status is None:
        log.warning("The test of %s did not finish in %.0f seconds. The next job will try it again.", name, seconds)
        return None
    if status != 0:
        ending = signal.Signals(-status).name if status < 0 else f"status {status}"
        return SelfTestResult(f"it crashed with {ending}" + (f" ({last_words})" if last_words else ""))
    result = json.loads(lines[-1])
    return result and SelfTestResult(*result)


def find_device() -> Device | None:
    """What a new process gets, if it can open a device at all."""
    status, lines, _ = _in_a_new_process("device", MOST_SECONDS)
    return Device(*json.loads(lines[-1])) if status == 0 else None


def _in_a_new_process(argument: str, seconds: float) -> tuple[int | None, list[str], str]:
    """The status, which is None if time ran out, the lines printed, and the last line of any errors."""
    env = apart_from_a_pod() | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_NUM_CPU_DEVICES": "1"}
    env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]  # The first of this job's.
    env["JAX_PLATFORMS"] = jax.config.values["jax_platforms"] or ""
    env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, "-P", "-m", "relpos_jax.attention.selftest", argument]
    done: subprocess.CompletedProcess[bytes] | subprocess.TimeoutExpired
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as timeout:
        done = timeout
    out, errors = ((each or b"").decode(errors="replace").splitlines() for each in (done.stdout, done.stderr))
    return getattr(done, "returncode", None), out, "".join(errors[-1:])[:600]


def main(name: str) -> None:
    """Prints the device, `STARTED`, and the result. That is null if the kernel could not be tried."""
    print(json.dumps(Device.local()), flush=True)
    if name == "device":
        return
    backend = KERNELS[name].attend if name in KERNELS else dispatch.as_function(name)
    jnp.zeros(1).block_until_ready()
    print(STARTED, flush=True)
    result: SelfTestResult | None
    try:
        result = check(backend, CASES[name])
        if name == "cpu":
            result = _check_products() or result
    except Exception as error:
        result = None if _says_nothing_of_the_kernel(error) else SelfTestResult(_in_short(error))
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
