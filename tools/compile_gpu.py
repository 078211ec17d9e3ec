"""Compiles and lowers the Triton kernels for sm_90 with no device, and reports their shared memory and spills."""

import functools
import importlib.util
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import triton

import relpos_jax as rp
from relpos_jax import runtime
from relpos_jax.attention.dispatch import Unnamed
from relpos_jax.attention.gpu import backend as gpu
from relpos_jax.attention.gpu import launch
from relpos_jax.attention.selftest import CASES
from relpos_jax.bench.attention import with_gradients

CAPABILITY = 90
SHARED_BYTES = 232_448  # The most that an H100 gives one block. XLA does not check it before the launch.


def measure_and_launch(report: dict[str, str], *arrays: Any, out_shape: list[Any], grid: Any, **options: Any) -> Any:
    kernel, plan = options.pop("kernel"), options.pop("plan")
    dtypes = tuple(str(x.dtype) for x in (*arrays, *out_shape))
    compiled = launch.compile_kernel(kernel, dtypes, plan, CAPABILITY, **options)
    if compiled.metadata.shared > SHARED_BYTES or compiled.metadata.global_scratch_size:
        sys.exit(f"{kernel.__name__} needs global scratch, or {compiled.metadata.shared} shared bytes, for {plan}.")
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)

    name = "forward" if kernel.__name__ == "forward" else plan.along
    if not (plan.has_bias or plan.has_keys):
        name = f"plain {name}"
    report[name] = f"{compiled.metadata.shared // 1024}/{re.findall(r'STACK:([0-9]+)', usage)[0]}"
    return launch.through_jaxlib(
        *arrays, out_shape=out_shape, kernel=kernel, grid=grid, plan=plan, compute_capability=CAPABILITY, **options
    )


def count_calls(function: Callable[..., Any], *arguments: Any) -> int:
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    return lowered.as_text().count("custom_call @triton_kernel_call")


def lower_scheme(kind: str, head_dim: int, dtype: str, call: launch.TritonCall, vmap: bool = False) -> int:
    layer = rp.RelativeAttention(rp.make_scheme(kind), backend=Unnamed(functools.partial(gpu.attend, call=call)))
    q, k = (jax.ShapeDtypeStruct((1, n, 8, head_dim), dtype) for n in (2048, 4096))
    variables = jax.eval_shape(layer.clone(backend="blockwise").init, jax.random.key(0), q, k, k)
    if not vmap:
        return count_calls(with_gradients(layer), q, variables, q, k, k)
    stacked = q.update(shape=(3, *q.shape))
    return count_calls(jax.vmap(with_gradients(layer), (0, None, 0, None, None)), stacked, variables, stacked, k, k)


def show(name: str, lower: Callable[[launch.TritonCall], int], has_tables: bool = True) -> None:
    """The walks are the forward one, rows, columns and, for the gradients of tables, diagonals."""
    report: dict[str, str] = {}
    calls = lower(functools.partial(measure_and_launch, report))
    print(f"{name:34}{calls} calls ", *(f"{kernel} {needs} " for kernel, needs in report.items()), flush=True)
    if calls < 3 + has_tables:
        sys.exit("A walk is missing from the program.")


def main() -> None:
    print(runtime.versions(runtime.KERNEL_PACKAGES))
    print("For each kernel: KiB of shared memory / bytes spilled by a thread.")
    for kind, head_dim in itertools.product(("t5", "xl", "shaw"), (64, 128)):
        show(f"{kind} D={head_dim} bfloat16", functools.partial(lower_scheme, kind, head_dim, "bfloat16"))
    show("xl under vmap", functools.partial(lower_scheme, "xl", 64, "bfloat16", vmap=True))
    with jax.default_matmul_precision("tensorfloat32"):
        show("shaw D=128 tensorfloat32", functools.partial(lower_scheme, "shaw", 128, "float32"))

    for case in CASES["triton"]:

        def lower_case(call: launch.TritonCall, case: Any = case) -> int:
            backend = functools.partial(gpu.attend, call=call)
            return count_calls(case.with_gradients(backend, case.dtype), *case.inputs())

        show(f"the check, D={case.head_dim} {case.dtype}", lower_case, has_tables=bool(case.tables))

    if importlib.util.find_spec("jax_triton"):
        second_route = functools.partial(launch.through_jax_triton, compute_capability=CAPABILITY)
        print(f"Through jax-triton, xl lowers to {lower_scheme('xl', 64, 'bfloat16', second_route)} calls.")


if __name__ == "__main__":
    main()
