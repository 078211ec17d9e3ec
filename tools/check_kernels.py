"""Tests this device's kernels anew on the calls that need the most room on a chip, and `blockwise` too.

It prints each verdict as it comes, so a crash loses only the later ones.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax

from relpos_jax import runtime
from relpos_jax.attention import selftest
from relpos_jax.attention.dispatch import as_function
from relpos_jax.attention.kernels import KERNELS, kernels_of
from relpos_jax.attention.selftest import Case, Verdict
from relpos_jax.errors import RelposError

_EVERY_TABLE = ("bias", "keys", "values")
_FOR_OURS = (
    Case("float32", 24, 12, _EVERY_TABLE, key_bias=True, dropout=True),
    Case("bfloat16", 64, 64, ("bias",), causal=False),
    Case("bfloat16", 64, 64, _EVERY_TABLE),
    Case("bfloat16", 64, 64, key_bias=True, skips=True),
    Case("bfloat16", 64, 64, ("bias",), skips=True),
    Case("bfloat16", 128, 64, ("bias",), queries=1),
    Case("bfloat16", 192, 128, causal=False),
    *(Case(dtype, size, size, _EVERY_TABLE) for dtype in ("bfloat16", "float32") for size in (128, 256)),
)
_FOR_A_DECODER = (
    Case("float32", 24, 12, ("bias", "keys"), key_bias=True, queries=3, heads_in_a_group=3),
    Case("bfloat16", 64, 64, queries=1, heads_in_a_group=1),
    Case("bfloat16", 128, 128, ("bias",), queries=16, heads_in_a_group=4),
    Case("float32", 64, 64, ("bias",), queries=16, heads_in_a_group=4),
    Case("float32", 256, 256, ("bias",), queries=8, heads_in_a_group=2),
)
_PLAIN = Case("bfloat16", 64, 64, queries=512, keys=512, window=None, documents_and_padding=False)
_FOR_VENDORS = (_PLAIN, replace(_PLAIN, head_dim=128, window=9), replace(_PLAIN, causal=False))

CASES = {
    "cpu": selftest.CPU_CASES,
    "triton_decoding": _FOR_A_DECODER,
    "cudnn": _FOR_VENDORS,
    "triton": _FOR_OURS,
    "splash": (*_FOR_VENDORS, Case("bfloat16", 64, 64, causal=False, queries=256, keys=640, window=9)),
    "pallas": _FOR_OURS,
    "blockwise": _FOR_OURS[:2],
}


def passes(name: str, case: Case) -> bool:
    try:
        found = (
            selftest.check_kernel(KERNELS[name], case) if name in KERNELS else selftest.check(as_function(name), case)
        )
    except RelposError as error:
        found = Verdict(str(error))
    print(f"{name}, {case}: {found.fault or f'within {found.error:.0e}'}\n", end="", flush=True)
    return not found.fault


def main() -> None:
    names = [*(kernel.name for kernel in kernels_of(jax.default_backend())), "blockwise"]
    with ThreadPoolExecutor(runtime.usable_cores()) as pool:  # Nearly all the time goes on compiling.
        trials = [(name, pool.submit(passes, name, case)) for name in names for case in CASES[name]]
    if failed := {name for name, trial in trials if not trial.result()}:
        sys.exit(f"Some cases failed on {' and '.join(sorted(failed))}.")
    print(f"All {len(trials)} cases passed on {' and '.join(names)}.")


if __name__ == "__main__":
    main()
