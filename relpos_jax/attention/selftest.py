"""The test that a kernel must pass on a device before it is used there.

The first time that a kind of call is traced, a small call of that kind is compared with the reference: the output and
every gradient. The verdict holds for one kind of device, one set of libraries and one version of this folder's code.

It is kept in `self-tests` in the cache, as JSON of format 3. A test that is under way is stored as a crash with
`tries_left`, so that a kernel which kills its process is ruled out too.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from relpos_jax import arrays, locks, runtime, storage
from relpos_jax.attention import reference
from relpos_jax.attention.cpu import build, product
from relpos_jax.attention.cpu.einsum import einsum
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.kernels import Backend, Kernel, kernels_of
from relpos_jax.attention.key_bias import KeyBias
from relpos_jax.attention.masks import make_mask, visible_offsets
from relpos_jax.attention.operands import Operands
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

# XLA would spend longer on optimising a case, and on a GPU on tuning its products, than on all the rest.
_jit = functools.partial(jax.jit, compiler_options=runtime.RUN_ONCE | {"xla_gpu_autotune_level": 0})


@dataclasses.dataclass(frozen=True)
class Case:
    """A small call. By default it has memory, a window, documents and padding, and no length is a multiple of a tile.

    Its tables end within sight, so it reaches the tiles that are skewed and those that are not.
    """

    dtype: str
    head_dim: int
    value_dim: int
    tables: tuple[str, ...] = ()
    key_bias: bool = False
    dropout: bool = False
    causal: bool = True
    precision: str | None = None
    queries: int = 530
    keys: int = 700
    window: int | None = 600
    documents_and_padding: bool = True

    @classmethod
    def like(cls, x: Operands) -> Self:
        """Returns the case that has what a kernel of ours is compiled for. To those, the mask is data."""
        tables = tuple(name for name in TABLES if getattr(x.terms, name) is not None)
        extras = x.key_bias is not None, x.dropout is not None, x.mask.offsets[-1] == 0
        return cls(x.q.dtype.name, x.head_dim, x.value_dim, tables, *extras, arrays.chosen_precision())

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.dtype if self.precision in (None, "float32", "highest") else "bfloat16"]

    def inputs(self) -> tuple[np.ndarray, PyTree]:
        """Draws the output's gradient, and (q, k, v, terms, a key bias's steps), as float32 that `dtype` holds."""
        rng, offsets = np.random.default_rng(0), range(-200, 1 if self.causal else 201)

        def draw(*shape: int) -> np.ndarray:
            return rng.standard_normal(shape, np.float32).astype(self.dtype).astype(np.float32)

        q, k = (draw(_BATCH, n, _HEADS, self.head_dim) for n in (self.queries, self.keys))
        g, v = (draw(_BATCH, n, _HEADS, self.value_dim) for n in (self.queries, self.keys))
        widths = {"bias": (), "keys": (self.head_dim,), "values": (self.value_dim,), "queries": (self.head_dim,)}
        tables: PyTree = {name: draw(_HEADS, len(offsets), *widths[name]) for name in self.tables}
        steps = -abs(draw(_BATCH, self.keys, _HEADS)) / 64 if self.key_bias else None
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
            return backend(operands.prepared().plain()).astype(jnp.float32)

        def run(g: Array, inputs: PyTree) -> PyTree:
            with jax.default_matmul_precision(self.precision):
                out, pull_back = jax.vjp(attend, *inputs)
                return out, pull_back(g)

        return run


# One build of the CPU kernel serves every call. A single query has code of its own.
CPU_CASES = (
    Case("float32", 24, 20, TABLES, key_bias=True, dropout=True, queries=70),
    Case("float32", 24, 20, queries=1, keys=1100, window=None, documents_and_padding=False),
)


def case_for(kernel: Kernel, x: Operands) -> Case:
    """Returns the case that stands for this call on a GPU's or a TPU's kernel."""
    case, queries, keys = Case.like(x), x.query_length, x.key_length
    if not kernel.is_vendors:  # A TPU has smaller tiles for fewer queries.
        return dataclasses.replace(case, queries=150) if kernel.platform == "tpu" and queries < 512 else case
    block, has_window = (
        math.gcd(queries, keys, 512),
        x.mask.offsets != visible_offsets(queries, keys, case.causal, None),
    )
    return dataclasses.replace(
        case,
        queries=2 * block,
        keys=(3 if keys > queries else 2) * block,
        window=9 if has_window else None,  # It is short, so that one key too many stands out from the rounding.
        documents_and_padding=not x.mask.by_offset_alone,
    )


class Verdict(NamedTuple):
    """What is wrong with a backend, if anything, and otherwise its largest relative difference from the reference."""

    fault: str | None
    error: float | None = None


def check(backend: Backend, *cases: Case) -> Verdict:
    """Compares a backend with the reference. An error that says nothing about the backend is raised."""
    errors = []
    for case in cases:
        inputs, exact = case.inputs(), dataclasses.replace(case, dtype="float32", precision=None)
        expected = _jit(exact.with_gradients(reference.attend))(*inputs)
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
    run = _jit(lambda x, w, y, g: (product.multiply(x, w), einsum("ni,no->io", y, w), einsum("io,no->ni", g, w)))
    if (error := relative_error(run(x, w, y, g), (x @ w, y.T @ w, w @ g.T))) <= TOLERANCES["float32"]:
        return verdict
    return Verdict(f"it differs from the reference by {error:.1e} in a product with weights")


def why_not(kernel: Kernel, operands: Operands | None, may_be_untested: bool = False) -> str | None:
    """Says why a kernel must not be used for this call, if it must not. It tests any kind of call that is new.

    Args:
        operands: The CPU kernel needs none.
        may_be_untested: Whether the kernel may be compiled for a device that is not here.
    """
    if (device := local_device(kernel.platform)) is None:
        advice = f"To compile it untested, ask for the backend {kernel.platform!r}."
        return None if may_be_untested else f"This host has no such device on which to test {kernel.name}. {advice}"
    cases = CPU_CASES if operands is None or kernel.platform == "cpu" else (case_for(kernel, operands),)
    return _why_not(kernel, cases, device)


def ruled_out(platform: str) -> Iterator[str]:
    """Names the platform's kernels that cannot be used at all, and every stored failure of the others."""
    for kernel in kernels_of(platform):
        if (device := local_device(platform)) is None or (platform == "cpu" and why_not(kernel, None)):
            yield kernel.name
            continue
        try:
            names = {path.name for folder in _folders() for path in folder.glob(f"{_prefix(kernel, device)}-*.json")}
            yield from (name for name in names if (stored := _read(name)).get("fault") and not stored["tries_left"])
        except RelposError:
            yield kernel.name


def local_device(platform: str) -> jax.Device | None:
    """Finds a device of this process that is of the kind which is being compiled for."""
    try:
        devices = sorted(
            jax.local_devices(backend=platform), key=lambda x: x != jax.config.values["jax_default_device"]
        )
    except RuntimeError:
        return None
    target = jax.sharding.get_abstract_mesh().abstract_device
    return next((each for each in devices if target is None or each.device_kind == target.device_kind), None)


def _prefix(kernel: Kernel, device: jax.Device) -> str:
    """Loads the kernel, and names all that its verdicts depend on."""
    kernel.load()
    binary = build.name_of_build() if kernel.platform == "cpu" else device.client.platform_version
    versions = runtime.versions(runtime.KERNEL_PACKAGES)
    return f"{kernel.name}-{storage.digest([FORMAT_VERSION, device.device_kind, binary, versions, _code()])[:12]}"


@functools.cache
def _code() -> str:
    return storage.digest_of_files([*Path(__file__).parent.rglob("*.py"), Path(arrays.__file__)])


@functools.cache
def _why_not(kernel: Kernel, cases: tuple[Case, ...], device: jax.Device) -> str | None:
    try:
        name = f"{_prefix(kernel, device)}-{storage.digest(repr(cases))[:12]}.json"
        if (stored := _read(name)).get(
            "fault", "untested"
        ) is not None:  # A stored crash may be a test that is under way.
            with ThreadPoolExecutor(1) as thread:  # Another thread is outside the caller's trace, mesh and settings.
                stored = thread.submit(_test_once, kernel, cases, device, name).result()
        if kernel.platform == "cpu":
            build.target()
    except RelposError as error:  # A library or a compiler is missing.
        return str(error)
    if stored["fault"] is None:
        return None
    kind = "" if kernel.platform == "cpu" else f" in {cases[0].dtype} at a head size of {cases[0].head_dim}"
    path = next((path for folder in _folders() if (path := folder / name).exists()), name)
    return f"The kernel {kernel.name} failed its self-test{kind}: {stored['fault']}. To test it again, delete {path}."


def _test_once(kernel: Kernel, cases: tuple[Case, ...], device: jax.Device, name: str) -> dict[str, Any]:
    """Runs the test and stores its verdict, unless another process has done so."""
    path = _folders()[0] / name
    subject = {"format_version": FORMAT_VERSION, "device": device.device_kind, "cases": [*map(vars, cases)]}

    def store(verdict: Verdict, tries_left: int) -> dict[str, Any]:
        record = subject | verdict._asdict() | {"tries_left": tries_left}
        with contextlib.suppress(OSError):  # With a full disk, the verdict lasts for this process.
            storage.write(storage.resolve(path), json.dumps(record, indent=2) + "\n")
        return record

    with locks.lock(path.with_suffix(".lock")), jax.default_device(device):
        if not (tries_left := (stored := _read(name)).get("tries_left", _TRIES)):
            return stored
        log.info("Testing the kernel %s on %s. The result is kept for later jobs.", kernel.name, device.device_kind)
        store(Verdict(f"{_TRIES} processes crashed or were killed while they tested it"), tries_left - 1)
        try:
            with jax.enable_x64(False), jax.transfer_guard("allow"):
                return store(check_kernel(kernel, *cases), tries_left=0)
        except Exception as error:
            path.unlink(missing_ok=True)
            error.add_note(f"This happened in the self-test of the kernel {kernel.name}. The next call runs it again.")
            raise


def _folders() -> tuple[Path, Path]:
    """Returns the folder to write in, and the user's own. They differ if the user's is read-only."""
    return storage.writable_cache_folder("self-tests"), storage.cache_folder("self-tests")


def _read(name: str) -> dict[str, Any]:
    """Returns a stored verdict, or nothing if it is missing or damaged."""
    for folder in _folders():
        with contextlib.suppress(OSError, DamagedError):
            if (stored := storage.read_json(folder / name)).keys() >= {"fault", "tries_left"}:
                return stored
    return {}
