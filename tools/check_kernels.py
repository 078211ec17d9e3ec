"""Tests this device's kernels anew on the calls that need the most room on a chip, and `blockwise` too.

It prints each backend's verdicts as a line of JSON, so a crash loses only those that are to come.
"""

import functools
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax

from relpos_jax import runtime
from relpos_jax.attention import dispatch, selftest
from relpos_jax.attention.kernels import KERNELS, kernels_of
from relpos_jax.attention.selftest import Case, Verdict
from relpos_jax.errors import RelposError

_EVERY_TABLE = ("bias", "keys", "values")
_FOR_OURS = (
    Case("float32", 24, 12, _EVERY_TABLE, key_bias=True, dropout=True),
    Case("bfloat16", 64, 64, ("bias",), causal=False),
    Case("bfloat16", 64, 64, _EVERY_TABLE),
    Case("bfloat16", 64, 64, key_bias=True),
    Case("bfloat16", 128, 64, ("bias",), queries=1),
    Case("bfloat16", 192, 128, causal=False),
    *(Case(dtype, size, size, _EVERY_TABLE) for dtype in ("bfloat16", "float32") for size in (128, 256)),
)
_PLAIN = Case("bfloat16", 64, 64, queries=512, keys=512, window=None, documents_and_padding=False)
_FOR_VENDORS = (_PLAIN, replace(_PLAIN, head_dim=128, window=9), replace(_PLAIN, causal=False))

CASES = {
    "cpu": selftest.CPU_CASES,
    "cudnn": _FOR_VENDORS,
    "triton": _FOR_OURS,
    "splash": (*_FOR_VENDORS, Case("bfloat16", 64, 64, causal=False, queries=256, keys=640, window=9)),
    "pallas": _FOR_OURS,
    "blockwise": _FOR_OURS[:2],
}


def verdict(name: str, case: Case) -> Verdict:
    try:
        if name in KERNELS:
            return selftest.check_kernel(KERNELS[name], case)
        return selftest.check(dispatch.as_function(name), case)
    except RelposError as error:
        return Verdict(str(error))


def main() -> None:
    for name in [*(kernel.name for kernel in kernels_of(jax.default_backend())), "blockwise"]:
        with ThreadPoolExecutor(runtime.usable_cores()) as pool:  # Nearly all the time goes on compiling.
            found = zip(CASES[name], pool.map(functools.partial(verdict, name), CASES[name]), strict=True)
            print(json.dumps({name: [vars(case) | each._asdict() for case, each in found]}), flush=True)


if __name__ == "__main__":
    main()
