"""The check that a kernel must pass on a device before `auto` takes it: outputs and gradients, against the reference.

`python -m relpos_jax.attention.conformance NAME` runs it, in a process that a kernel may crash.
"""

import dataclasses
import functools
import json
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from relpos_jax.attention import backends, reference
from relpos_jax.attention.backends import Backend
from relpos_jax.attention.cpu import product
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.kernels import KERNELS
from relpos_jax.attention.key_bias import KeyBias
from relpos_jax.attention.masks import make_mask
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.attention.verdicts import Device, Verdict
from relpos_jax.errors import RelposError
from relpos_jax.runtime import is_out_of_memory

# Of the norm of the difference from the float32 reference, over the reference's norm.
TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}

# The line after which a process that dies has been killed by the kernel.
STARTED = "The check has started."

_LANES, _HEADS = 2, 2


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

        g, q, k, v = (draw(_LANES, n, _HEADS, self.head_dim) for n in (self.queries,) * 2 + (self.keys,) * 2)
        rows = (_HEADS, len(self.offsets))
        shapes = {"bias": rows, "keys": (*rows, self.head_dim), "values": (*rows, self.head_dim)}
        tables: PyTree = {name: draw(*shapes[name]) for name in self.tables}
        steps = -abs(draw(_LANES, self.keys, _HEADS)) / 64 if self.key_bias else None
        return g, (q, k, v, OffsetTerms(**tables, first_offset=self.offsets.start), steps)

    def with_gradients(self, backend: Backend, dtype: str) -> Callable[[Array, PyTree], PyTree]:
        """A function of `inputs()` that computes in `dtype`."""
        j = np.arange(_LANES * self.keys).reshape(_LANES, self.keys)
        masks: PyTree = {"key_mask": j % 7 > 0, "document_ids": j // 450} if self.documents_and_padding else {}
        seeds = np.random.default_rng(1).integers(2**32, size=(_LANES, self.queries, _HEADS), dtype=np.uint32)
        dropout = Dropout(jnp.asarray(seeds), self.dropout) if self.dropout else None

        def attend(q: Array, k: Array, v: Array, terms: OffsetTerms, steps: Array | None) -> Array:
            mask = make_mask(_LANES, self.queries, self.keys, causal=self.causal, window=self.window, **masks)
            q, k, v = (x.astype(dtype) for x in (q, k, v))
            key_bias = None if steps is None else KeyBias.between(steps).for_the_last(self.queries)
            operands = Operands(q, k, v, terms, mask, dropout, self.head_dim**-0.5, key_bias=key_bias)
            return backends.attend(operands, backends.Unnamed(backend)).astype(jnp.float32)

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
)

# The window is short, so that one key too many stands out from bfloat16's rounding.
_FOR_VENDORS = (
    Case("bfloat16", 64, queries=512, keys=512),
    Case("bfloat16", 128, queries=512, keys=512, window=9),
    Case("bfloat16", 64, queries=256, keys=256, causal=False),
)

# A single query has code of its own. This one sees more keys than the kernel takes at a time.
_FOR_THE_CPU = (
    dataclasses.replace(_EVERYTHING, queries=150, keys=300, window=200),
    Case("float32", 24, queries=1, keys=1100),
)

CASES = {
    "blockwise": (_EVERYTHING, _BIDIRECTIONAL),
    "cpu": _FOR_THE_CPU,
    "triton": _FOR_OUR_KERNELS,
    "jax-triton": _FOR_OUR_KERNELS,
    "pallas": _FOR_OUR_KERNELS,
    "cudnn": _FOR_VENDORS,
    "splash": (*_FOR_VENDORS, Case("bfloat16", 64, queries=256, keys=640, documents_and_padding=True)),
}


def relative_error(found: PyTree, expected: PyTree) -> float:
    """The largest among the arrays. A NaN in any gives NaN."""
    as_float64 = functools.partial(np.asarray, dtype=np.float64)
    pairs = zip(*(map(as_float64, jax.tree.leaves(tree)) for tree in (found, expected)), strict=True)
    return float(np.max([np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in pairs]))


def check(backend: Backend, cases: tuple[Case, ...]) -> Verdict:
    largest = 0.0
    for case in cases:
        with jax.default_matmul_precision(None):  # A user's lower one would read as a fault.
            found = jax.jit(case.with_gradients(backend, case.dtype))(*case.inputs())
            expected = jax.jit(case.with_gradients(reference.attend, "float32"))(*case.inputs())
        error = relative_error(found, expected)
        if not error <= TOLERANCES[case.dtype]:
            return Verdict(
                f"it differs from the reference by {error:.1e} in {case.dtype}, at head size {case.head_dim}"
            )
        largest = max(largest, error)
    return Verdict(None, largest)


def _check_product() -> Verdict | None:
    """The fault, if any, of the one-token product that is built with the CPU kernel and shares its verdict."""
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((1, 1, 388), (388, 259)))  # In three uneven shares.
    error = relative_error(jax.jit(product.multiply)(x, w), x @ w)
    if error <= TOLERANCES["float32"]:
        return None
    return Verdict(f"it differs from the reference by {error:.1e} in one token's product with weights")


def main(name: str) -> None:
    """Prints the device, `STARTED`, and the verdict. That is null if the kernel could not be tried."""
    print(json.dumps(Device.local()), flush=True)
    if name == "device":
        return
    backend = KERNELS[name].attend if name in KERNELS else backends.load(name)
    jnp.zeros(1).block_until_ready()
    print(STARTED, flush=True)
    verdict: Verdict | None
    try:
        verdict = check(backend, CASES[name])
        if name == "cpu":
            verdict = _check_product() or verdict
    except Exception as error:  # On untried hardware, finding out what fails is the point.
        verdict = Verdict(f"{type(error).__name__}: {' '.join(str(error).split())[-600:]}")
        is_busy = is_out_of_memory(error) and "vmem" not in str(error).lower()  # A TPU's VMEM is the kernel's alone.
        if is_busy or isinstance(error, RelposError):  # The latter is for want of a compiler or a library.
            verdict = None
    print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
