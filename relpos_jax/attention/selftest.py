"""Tests a kernel on a device before it is used there.

The first time that a kind of call is traced, a small call of that kind is compared with the reference: the output and
every gradient. The verdict holds for one kind of device, one set of libraries and one version of the kernel's code, and
is kept in `self-tests` in the cache, as JSON of format 3. No process waits for another's test, so none can hang on it.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from relpos_jax import arrays, runtime, storage
from relpos_jax.attention import reference
from relpos_jax.attention.cpu import build, product
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.kernels import Backend, Kernel
from relpos_jax.attention.key_bias import KeyBias
from relpos_jax.attention.masks import make_mask, visible_offsets
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.reach import may_skip
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import DamagedError, RelposError

log = logging.getLogger(__name__)

FORMAT_VERSION = 3

# These bound the norm of the difference from the float32 reference, over the reference's norm.
TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}

TABLES = ("bias", "keys", "values", "queries")
_BATCH, _HEADS = 2, 2

# One process that dies during a test may have been killed from outside.
_TRIES = 2
_LOCKS: dict[Hashable, threading.Lock] = {}  # Threads that come to a kind of call together share its test.

# XLA would spend longer on optimising a case, and on a GPU on tuning its products, than on all the rest.
_jit = functools.partial(jax.jit, compiler_options=runtime.RUN_ONCE | runtime.untuned("gpu"))


@dataclasses.dataclass(frozen=True)
class Case:
    """A case is a small call. By default it has memory, a window, documents and padding, and ends within a tile.

    Its tables end within sight, so it reaches the tiles that are skewed and those that are not. If it `skips`, they
    do not, and its first head has a bias that falls so steeply that far keys are out of reach. With
    `heads_in_a_group`, the keys lie in a ring buffer that has wrapped round, and so many heads of queries share each.
    """

    dtype: str
    head_dim: int
    value_dim: int
    tables: tuple[str, ...] = ()
    key_bias: bool = False
    dropout: bool = False
    causal: bool = True
    precision: str | None = None
    skips: bool = False
    queries: int = 530
    keys: int = 700
    window: int | None = 600
    documents_and_padding: bool = True
    heads_in_a_group: int | None = None

    @classmethod
    def like(cls, x: Operands) -> Self:
        """Returns the case that has what a kernel of ours is compiled for. To those, the mask is data."""
        tables = tuple(name for name in TABLES if getattr(x.terms, name) is not None)
        extras = x.key_bias is not None, x.dropout is not None, x.mask.offsets[-1] == 0
        return cls(x.q.dtype.name, x.head_dim, x.value_dim, tables, *extras, arrays.chosen_precision(), may_skip(x))

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.dtype if self.precision in (None, "float32", "highest") else "bfloat16"]

    def inputs(self) -> tuple[np.ndarray, PyTree]:
        """Draws the output's gradient, and (q, k, v, terms, a key bias's steps), as float32 that `dtype` holds."""
        rng, farthest = np.random.default_rng(0), self.keys if self.skips else 200
        offsets = range(-farthest, 1 if self.causal else farthest + 1)

        def draw(*shape: int) -> np.ndarray:
            return rng.standard_normal(shape, np.float32).astype(self.dtype).astype(np.float32)

        heads = _HEADS * (self.heads_in_a_group or 1)
        q, k = (draw(_BATCH, *each, self.head_dim) for each in ((self.queries, heads), (self.keys, _HEADS)))
        g, v = (draw(_BATCH, *each, self.value_dim) for each in ((self.queries, heads), (self.keys, _HEADS)))
        widths = {"bias": (), "keys": (self.head_dim,), "values": (self.value_dim,), "queries": (self.head_dim,)}
        tables: PyTree = {name: draw(heads, len(offsets), *widths[name]) for name in self.tables}
        steps = -abs(draw(_BATCH, self.keys, heads)) / 64 if self.key_bias else None
        if self.skips and steps is not None:
            steps[..., 0] *= 32
        elif self.skips:
            tables["bias"][0] -= np.abs(offsets) / 2
        return g, (q, k, v, OffsetTerms(**tables, first_offset=offsets.start), steps)

    def with_gradients(self, backend: Backend) -> Callable[[Array, PyTree], PyTree]:
        """Returns the function from `inputs()` to the output and every gradient."""
        j = np.arange(_BATCH * self.keys).reshape(_BATCH, self.keys)
        # Only the first row has padding, so that the second has tiles which need no mask.
        masks: PyTree = {"key_mask": (j % 7 > 0) | (j >= self.keys), "document_ids": j // (self.keys * 2 // 3)}
        masks = masks if self.documents_and_padding else {}
        seeds = np.random.default_rng(1).integers(2**32, size=(_BATCH, self.queries, _HEADS), dtype=np.uint32)

        def attend(q: Array, k: Array, v: Array, terms: OffsetTerms, steps: Array | None) -> Array:
            mask = make_mask(_BATCH, self.queries, self.keys, causal=self.causal, window=self.window, **masks)
            q, k, v = (x.astype(self.dtype) for x in (q, k, v))
            dropout = Dropout(jnp.asarray(seeds), 0.1) if self.dropout else None
            key_bias = None if steps is None else KeyBias.between(steps).for_the_last(self.queries)
            operands = Operands(q, k, v, terms, mask, dropout, self.head_dim**-0.5, key_bias=key_bias)
            operands = _in_a_ring(operands) if self.heads_in_a_group else operands.plain()
            return backend(operands.prepared()).astype(jnp.float32)

        def run(g: Array, inputs: PyTree) -> PyTree:
            with jax.default_matmul_precision(self.precision):
                out, pull_back = jax.vjp(attend, *inputs)
                return out, pull_back(g)

        return run


def _in_a_ring(x: Operands) -> Operands:
    oldest, room = x.key_length // 5, ((0, 0), (0, 0), (0, 4), (0, 0))
    k, v = (jnp.roll(jnp.pad(each.swapaxes(1, 2), room, constant_values=1), oldest, axis=2) for each in (x.k, x.v))
    return dataclasses.replace(x, k=k, v=v, oldest=jnp.int32(oldest))


# One build of the CPU kernel serves every call. A single query has code of its own, and so has a head's own reach.
CPU_CASES = (
    Case("float32", 24, 20, TABLES, key_bias=True, dropout=True, queries=70),
    Case("float32", 24, 20, queries=1, keys=1100, window=None, documents_and_padding=False),
    Case("float32", 24, 20, ("bias",), skips=True, queries=70, documents_and_padding=False),
)


def case_for(kernel: Kernel, x: Operands) -> Case:
    """Returns the case that stands for this call on a GPU's or a TPU's kernel."""
    case, queries, keys = Case.like(x), x.query_length, x.key_length
    if kernel.reads_packed_keys:
        return dataclasses.replace(case, queries=queries, heads_in_a_group=x.q.shape[2] // x.groups)
    if not kernel.is_vendors:  # A TPU has smaller tiles for fewer queries.
        return dataclasses.replace(case, queries=150) if kernel.platform == "tpu" and queries < 512 else case
    block = math.gcd(queries, keys, 512)
    has_window = x.mask.offsets != visible_offsets(queries, keys, case.causal, None)
    return dataclasses.replace(
        case,
        queries=2 * block,
        keys=(3 if keys > queries else 2) * block,
        window=9 if has_window else None,  # It is short, so that one key too many stands out from the rounding.
        documents_and_padding=not x.mask.by_offset_alone,
    )


class Verdict(NamedTuple):
    """A verdict names a backend's fault or, if it has none, its largest relative difference from the reference."""

    fault: str | None
    error: float | None = None


def check(backend: Backend, *cases: Case) -> Verdict:
    """Compares a backend with the reference. An error that says nothing about the backend is raised."""
    errors = []
    for case in cases:
        inputs, exact = case.inputs(), dataclasses.replace(case, dtype="float32", precision=None)
        expected = _jit(exact.with_gradients(lambda x: reference.attend(x.unpacked())))(*inputs)
        try:
            found = jax.block_until_ready(_jit(case.with_gradients(backend))(*inputs))
        except Exception as error:  # On untried hardware, finding out what fails is the point.
            # The device is full, or a library is missing. A TPU's VMEM is the kernel's alone.
            if isinstance(error, RelposError) or (runtime.is_out_of_memory(error) and "vmem" not in f"{error}".lower()):
                raise
            return Verdict(f"{type(error).__name__}: {' '.join(str(error).split())[-600:]}")
        errors.append(relative_error(found, expected))
        if not errors[-1] <= case.tolerance:
            return Verdict(f"it differs from the reference by {errors[-1]:.1e}")
    return Verdict(None, max(errors))


def relative_error(found: PyTree, expected: PyTree) -> float:
    """Returns the largest relative error among the arrays. A NaN in any of them gives NaN."""
    as_float64 = functools.partial(np.asarray, dtype=np.float64)
    pairs = zip(*(map(as_float64, jax.tree.leaves(tree)) for tree in (found, expected)), strict=True)
    return float(np.max([np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in pairs]))


def check_kernel(kernel: Kernel, *cases: Case) -> Verdict:
    """Tests a kernel anew. The matrix products that are built with the CPU kernel share its verdict."""
    if kernel.platform != "cpu":
        return check(kernel.load(), *cases)
    build.start_in_the_background()  # The reference, which takes most of the test's time, compiles meanwhile.
    verdict = check(kernel.load(), *cases)
    rng, shapes = np.random.default_rng(0), ((1, 1, 388), (388, 259), (388, 50), (50, 259))
    x, w, y, g = (rng.standard_normal(shape, np.float32) for shape in shapes)  # x @ w has three uneven shares.
    run = _jit(
        lambda x, w, y, g: (
            product.multiply(x, w),
            product.einsum("ni,no->io", y, w),
            product.einsum("io,no->ni", g, w),
        )
    )
    if (error := relative_error(run(x, w, y, g), (x @ w, y.T @ w, w @ g.T))) <= TOLERANCES["float32"]:
        return verdict
    return Verdict(f"it differs from the reference by {error:.1e} in a product with weights")


def why_not(kernel: Kernel, operands: Operands | None, may_be_untested: bool = False) -> str | None:
    """Says why a kernel must not be used for this call, if it must not. It tests any kind of call that is new.

    Args:
        operands: The CPU kernel needs none.
        may_be_untested: Whether the kernel may be compiled for a device that is not here.
    """
    cases = CPU_CASES if operands is None or kernel.platform == "cpu" else (case_for(kernel, operands),)
    is_alone = jax.process_count() == 1
    if device := _local_device(kernel.platform):
        with _LOCKS.setdefault((kernel, cases), threading.Lock()):
            reason = _why_not_here(kernel, cases, device)
    elif may_be_untested and is_alone:
        return None
    else:
        advice = f" To compile it untested, ask for the backend {kernel.platform!r}." * is_alone
        reason = f"This host has no such device on which to test {kernel.name}.{advice}"
    return reason if is_alone else _as_on_every_host(f"{kernel.name}-{storage.digest(repr(cases))}", reason)


def _local_device(platform: str) -> jax.Device | None:
    """Finds a device of this process that is of the kind which is being compiled for."""
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError:
        return None
    target = jax.sharding.get_abstract_mesh().abstract_device
    fitting = (each for each in devices if target is None or each.device_kind == target.device_kind)
    return min(fitting, key=lambda each: each != jax.config.values["jax_default_device"], default=None)


def _as_on_every_host(key: str, own: str | None) -> str | None:
    """Returns the reason of the first host that came to this kind of call, since hosts must compile the same program.

    It cannot wait for the others, which may never trace the call. So a host that cannot follow the first raises.
    """
    first = ""
    if (client := jax._src.distributed.global_state.client) is not None:  # type: ignore[attr-defined]
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another host was first.
            client.key_value_set(f"relpos_jax/{key}", f"Process {jax.process_index()}: {own}" if own else "")
        first = client.key_value_try_get(f"relpos_jax/{key}")
    if own and not first:
        raise RelposError(f"{own} Other hosts may be using that kernel. Mend this host, or ask for 'blockwise'.")
    return first or None


@functools.cache
def _why_not_here(kernel: Kernel, cases: tuple[Case, ...], device: jax.Device) -> str | None:
    try:
        kernel.load()
        # The CPU kernel's name covers its source and its compiler. The others are written in this folder's Python.
        code = build.name_of_build() if kernel.platform == "cpu" else [_python(), device.client.platform_version]
        subject = {"format_version": FORMAT_VERSION, "device": device.device_kind, "cases": [*map(vars, cases)]}
        name = storage.digest([subject, code, runtime.versions(runtime.KERNEL_PACKAGES)])[:24]
        path = storage.resolve(storage.cache_folder("self-tests") / f"{kernel.name}-{name}.json")
        try:
            fault = storage.read_json(path)["fault"]
        except (OSError, DamagedError, KeyError):
            with ThreadPoolExecutor(1) as thread:  # Another thread is outside the caller's trace, mesh and settings.
                fault, error = thread.submit(_test, kernel, cases, device, Path(path).with_suffix(".tries")).result()
            with contextlib.suppress(OSError):  # If the cache cannot be written, the verdict lasts for this process.
                storage.write(path, json.dumps(subject | {"fault": fault, "error": error}, indent=2) + "\n")
        if kernel.platform == "cpu":
            build.target()
    except RelposError as missing:  # A library or a compiler is missing.
        return str(missing)
    kind = "" if kernel.platform == "cpu" else f" in {cases[0].dtype} at a head size of {cases[0].head_dim}"
    return fault and f"The kernel {kernel.name} failed its self-test{kind}: {fault}. To test it again, delete {path}."


@functools.cache
def _python() -> str:
    return storage.digest_of_files([*Path(__file__).parent.rglob("*.py"), Path(arrays.__file__)])


def _test(kernel: Kernel, cases: tuple[Case, ...], device: jax.Device, tally: Path) -> Verdict:
    with (
        _counting_deaths(tally) as deaths,
        jax.default_device(device),
        jax.enable_x64(False),
        jax.transfer_guard("allow"),
    ):
        if deaths >= _TRIES:
            return Verdict(f"{deaths} processes crashed or were killed while they tested it")
        log.info("Testing the kernel %s on %s. The result is kept for later jobs.", kernel.name, device.device_kind)
        try:
            return check_kernel(kernel, *cases)
        except Exception as error:
            error.add_note(f"This happened in the self-test of the kernel {kernel.name}. The next call runs it again.")
            raise


@contextlib.contextmanager
def _counting_deaths(tally: Path) -> Iterator[int]:
    """Gives the number of processes that died in this block, each of which left a byte in `tally`.

    Of those that are in it together only one counts, so that a job of many hosts is one death, and the living are none.
    """
    with contextlib.ExitStack() as stack:
        deaths = 0
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            tally.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(tally.open("ab", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(file.truncate, 0)
            deaths = tally.stat().st_size
            file.write(b".")
        yield deaths
