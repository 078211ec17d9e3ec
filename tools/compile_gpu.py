"""Compiles the Triton kernels for sm_90 with no device, and reports their shared memory and spills."""

import dataclasses
import functools
import itertools
import re
import subprocess
import sys
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import triton
from triton.backends.compiler import GPUTarget

import relpos_jax as rp
from relpos_jax.attention.backends import as_own
from relpos_jax.attention.dropout import make_dropout
from relpos_jax.attention.gpu import backend as gpu
from relpos_jax.attention.operands import Operands
from relpos_jax.bench.attention import with_gradients

SHARED_BYTES = 232_448  # The most that an H100 gives one block. XLA does not check it.
TYPES = {"bfloat16": "*bf16", "float32": "*fp32", "int32": "*i32", "uint32": "*u32"}


def compile_kernel(report: dict[str, str], *arrays: Any, out_shape: list[Any], kernel: Any, **options: Any) -> Any:
    """Stands in for `triton_call`."""
    plan, _ = options.pop("plan"), options.pop("grid")
    pointers = [TYPES[str(x.dtype)] for x in (*arrays, *out_shape)]
    signature = dict(zip(kernel.arg_names, [*pointers, "constexpr"], strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(pointers))}
    source = triton.compiler.ASTSource(kernel, signature, {"plan": plan}, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    if compiled.metadata.shared > SHARED_BYTES:
        sys.exit(f"{kernel.__name__} needs {compiled.metadata.shared} bytes of shared memory for {plan}.")
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    name = ("" if plan.has_bias or plan.has_keys else "plain ") + (
        "forward" if kernel.__name__ == "forward" else plan.along
    )
    report[name] = f"{compiled.metadata.shared // 1024}/{re.findall(r'STACK:([0-9]+)', usage)[0]}"
    return [jnp.zeros(x.shape, x.dtype) for x in out_shape]


def trace(kind: str, head_dim: int, dtype: str, rate: float, call: Any) -> Any:
    @as_own
    def backend(operands: Operands) -> jax.Array:
        dropout = make_dropout(jax.random.key(0), rate, operands.q.shape[:3]) if rate else None
        return gpu.attend(dataclasses.replace(operands, dropout=dropout), call=call)

    layer = rp.RelativeAttention(rp.make_scheme(kind), backend=backend)
    q, k = (jax.ShapeDtypeStruct((1, n, 8, head_dim), dtype) for n in (2048, 4096))
    variables = jax.eval_shape(layer.clone(backend="blockwise").init, jax.random.key(0), q, k, k)
    return jax.jit(with_gradients(layer)).trace(q, variables, q, k, k)


def main() -> None:
    print("For each kernel: KiB of shared memory / bytes spilled by a thread.")
    cases = [(*case, "bfloat16", 0.0) for case in itertools.product(("t5", "xl", "shaw"), (64, 128))]
    for kind, head_dim, dtype, rate in [*cases, ("shaw", 128, "float32", 0.1), ("xl", 64, "bfloat16", 0.1)]:
        report: dict[str, str] = {}
        trace(kind, head_dim, dtype, rate, functools.partial(compile_kernel, report))
        print(
            f"{kind:5} D={head_dim:<4}{dtype:9}dropout={rate} ", *(f"{k} {v} " for k, v in report.items()), flush=True
        )
    traced = trace("xl", 64, "bfloat16", 0.0, functools.partial(gpu.triton_call, compute_capability=90))
    calls = traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @triton_kernel_call")
    print(f"Through jax-triton, Transformer-XL lowers to {calls} kernel calls.")
    sys.exit(calls != 4)


if __name__ == "__main__":
    main()
