"""Compiles and lowers the Triton kernels for each kind of card with no device, and reports shared memory and spills."""

import argparse
import functools
import re
import subprocess
import sys
import tempfile
from typing import Any

import jax
import triton
from check_kernels import CASES

from relpos_jax import runtime
from relpos_jax.attention.gpu import backend as gpu
from relpos_jax.attention.gpu import launch
from relpos_jax.attention.selftest import Case

CARDS = {80: "A100", 89: "L4, L40S, RTX 40", 90: "H100"}

_SHAW = ("keys", "values")
_FOR_EVERY_CARD = (
    *CASES["triton"],
    Case("float32", 64, 64, _SHAW),
    Case("bfloat16", 256, 256),
    Case("float32", 128, 128, _SHAW, precision="tensorfloat32"),
)
# These are the tables of T5, Transformer-XL and Shaw.
_FOR_THE_LAST = [Case("bfloat16", n, n, tables) for tables in (("bias",), ("bias", "keys"), _SHAW) for n in (64, 128)]


def measure_and_launch(report: dict[str, str], *arrays: Any, out_shape: Any, grid: Any, **options: Any) -> Any:
    compiled = launch.compile_kernel(dtypes=tuple(str(x.dtype) for x in (*arrays, *out_shape)), **options)
    kernel, plan = options["kernel"].__name__, options["plan"]
    if compiled.metadata.global_scratch_size:
        sys.exit(f"{kernel} needs global scratch for {plan}.")
    with tempfile.NamedTemporaryFile(buffering=0) as binary:
        binary.write(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    name = "plain " * (not (plan.has_bias or plan.has_keys)) + (kernel if kernel == "forward" else plan.along)
    report[name] = f"{name} {compiled.metadata.shared // 1024}/{re.findall(r'STACK:([0-9]+)', usage)[0]} "
    return launch.call(*arrays, out_shape=out_shape, grid=grid, **options)


def show(capability: int, case: Case, vmap: bool = False) -> None:
    """Checks that there is a forward walk, and one along rows, columns and, for the gradients of tables, diagonals."""
    report: dict[str, str] = {}
    call = functools.partial(measure_and_launch, report)
    function, inputs = (
        case.with_gradients(functools.partial(gpu.attend, call=call, capability=capability)),
        case.inputs(),
    )
    if vmap:
        function, inputs = jax.vmap(function), jax.tree.map(lambda x: x[None].repeat(3, axis=0), inputs)
    lowered = jax.jit(function).trace(*inputs).lower(lowering_platforms=("cuda",))
    calls = lowered.as_text().count("custom_call @triton_kernel_call")
    name = " ".join(
        [case.precision or case.dtype, f"D={case.head_dim}/{case.value_dim}", *case.tables, *["vmap"] * vmap]
    )
    print(f"{name:38}{calls} calls ", *report.values(), flush=True)
    if calls < 3 + bool(case.tables):
        sys.exit("A walk is missing from the program.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="*", type=int, default=list(CARDS))
    capabilities = parser.parse_args().capabilities
    print(runtime.versions(runtime.KERNEL_PACKAGES))
    print("Each kernel has its KiB of shared memory / the bytes that a thread spills.")
    for card in capabilities:
        print(f"sm_{card} ({CARDS.get(card)}) has {launch.shared_bytes(card) // 1024} KiB of shared memory.")
        for case in _FOR_EVERY_CARD:
            show(card, case)
    for case in _FOR_THE_LAST:
        show(card, case)
    show(card, _FOR_THE_LAST[2], vmap=True)


if __name__ == "__main__":
    main()
