"""Compiles and lowers the Triton kernels for each kind of card with no device, and reports shared memory and spills."""

import argparse
import functools
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import triton
from check_kernels import CASES

import relpos_jax as rp
from relpos_jax import runtime
from relpos_jax.attention.dispatch import Unnamed
from relpos_jax.attention.gpu import backend as gpu
from relpos_jax.attention.gpu import launch
from relpos_jax.attention.kernels import Backend
from relpos_jax.attention.selftest import Case
from relpos_jax.bench.attention import with_gradients

CARDS = {80: "A100", 89: "L4, L40S, RTX 40", 90: "H100"}


def measure_and_launch(report: dict[str, str], *arrays: Any, out_shape: Any, **options: Any) -> Any:
    results = launch.call(*arrays, out_shape=out_shape, **options)
    kernel, plan, capability, _ = (options.pop(name) for name in ("kernel", "plan", "capability", "grid"))
    compiled = launch.compile_kernel(
        kernel, tuple(str(x.dtype) for x in (*arrays, *out_shape)), plan, capability, **options
    )
    if compiled.metadata.global_scratch_size:
        sys.exit(f"{kernel.__name__} needs global scratch for {plan}.")
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)

    name = "forward" if kernel.__name__ == "forward" else plan.along
    if not (plan.has_bias or plan.has_keys):
        name = f"plain {name}"
    report[name] = f"{compiled.metadata.shared // 1024}/{re.findall(r'STACK:([0-9]+)', usage)[0]}"
    return results


def count_calls(function: Callable[..., Any], *arguments: Any) -> int:
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    return lowered.as_text().count("custom_call @triton_kernel_call")


def lower_scheme(kind: str, head_dim: int, dtype: str, backend: Backend, vmap: bool = False) -> int:
    layer = rp.RelativeAttention(rp.make_scheme(kind), backend=Unnamed(backend))
    q, k = (jax.ShapeDtypeStruct((1, n, 8, head_dim), dtype) for n in (2048, 4096))
    variables = jax.eval_shape(layer.clone(backend="blockwise").init, jax.random.key(0), q, k, k)
    if not vmap:
        return count_calls(with_gradients(layer), q, variables, q, k, k)
    stacked = q.update(shape=(3, *q.shape))
    return count_calls(jax.vmap(with_gradients(layer), (0, None, 0, None, None)), stacked, variables, stacked, k, k)


def lower_case(case: Case, backend: Backend) -> int:
    return count_calls(case.with_gradients(backend), *case.inputs())


def show(capability: int, name: str, lower: Callable[[Backend], int], has_tables: bool = True) -> None:
    """The walks are the forward one, rows, columns and, for the gradients of tables, diagonals."""
    report: dict[str, str] = {}
    call = functools.partial(measure_and_launch, report)
    calls = lower(functools.partial(gpu.attend, call=call, capability=capability))
    print(f"{name:34}{calls} calls ", *(f"{kernel} {needs} " for kernel, needs in report.items()), flush=True)
    if calls < 3 + has_tables:
        sys.exit("A walk is missing from the program.")


def compile_for(capability: int) -> None:
    print(
        f"sm_{capability} ({CARDS.get(capability)}) has {launch.shared_bytes(capability) // 1024} KiB of shared memory."
    )
    for case in CASES["triton"]:
        name = f"self-test, D={case.head_dim} {case.dtype}"
        show(capability, name, functools.partial(lower_case, case), has_tables=bool(case.tables))
    show(capability, "shaw D=64 float32", functools.partial(lower_scheme, "shaw", 64, "float32"))
    show(capability, "rope D=256 bfloat16", functools.partial(lower_scheme, "rope", 256, "bfloat16"), has_tables=False)
    with jax.default_matmul_precision("tensorfloat32"):
        show(capability, "shaw D=128 tensorfloat32", functools.partial(lower_scheme, "shaw", 128, "float32"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="*", type=int, default=list(CARDS))
    capabilities = parser.parse_args().capabilities
    print(runtime.versions(runtime.KERNEL_PACKAGES))
    print("For each kernel: KiB of shared memory / bytes spilled by a thread.")
    for capability in capabilities:
        compile_for(capability)

    last = capabilities[-1]
    for kind, head_dim in itertools.product(("t5", "xl", "shaw"), (64, 128)):
        show(last, f"{kind} D={head_dim} bfloat16", functools.partial(lower_scheme, kind, head_dim, "bfloat16"))
    show(last, "xl under vmap", functools.partial(lower_scheme, "xl", 64, "bfloat16", vmap=True))


if __name__ == "__main__":
    main()
