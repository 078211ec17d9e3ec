"""Compiles and lowers the Triton kernels for each kind of card with no device, and reports what each one needs."""

import argparse
import functools
import re
import subprocess
import sys
import tempfile
from typing import Any, NamedTuple

import jax
from check_kernels import CASES
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import CompiledKernel

import relpos_jax as rp
from relpos_jax import runtime
from relpos_jax.attention.dispatch import Unnamed
from relpos_jax.attention.gpu import backend as gpu
from relpos_jax.attention.gpu import decoding, launch
from relpos_jax.attention.selftest import Case
from relpos_jax.attention.tiled.fused import Plan
from relpos_jax.bench.attention import make_inputs, with_gradients
from relpos_jax.bench.run import BenchConfig

CARDS = {80: "A100", 89: "L4, L40S, RTX 40", 90: "H100", 100: "B200", 120: "RTX 50, RTX PRO 6000"}

_SHAW = ("keys", "values")
_HARDEST = (
    *CASES["triton"],
    Case("float32", 64, 64, _SHAW),
    Case("bfloat16", 256, 256),
    Case("float32", 128, 128, _SHAW, precision="tensorfloat32"),
)


class Needs(NamedTuple):
    """Says what one kernel needs. Registers and spilled bytes are a thread's, and products are a tile's."""

    walk: str
    products: int
    shared_kib: int
    registers: int
    spilled_bytes: int
    serialized: bool

    def __str__(self) -> str:
        return "  {:18}{:9}{:12}{:11}{:15}".format(*self) + f"{'yes' if self.serialized else 'no':>12}"


def needs_of(compiled: CompiledKernel, plan: Plan | decoding.Plan, capability: int) -> Needs:
    """Assembles the kernel again, since Triton does not keep what ptxas says."""
    ptx, name = compiled.asm["ptx"], compiled.metadata.name
    target = re.findall(r"\.target (\w+)", ptx)[0]
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/kernel.ptx", "w") as file:
            file.write(ptx)
        command = [get_ptxas(capability).path, "-v", f"--gpu-name={target}", "kernel.ptx"]
        said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    loop = compiled.asm["ttir"].partition("scf.for")[2].rpartition("scf.yield")[0]
    return Needs(
        walk=_walk_of(name, plan),
        products=loop.count("tt.dot "),
        shared_kib=compiled.metadata.shared // 1024,
        registers=int(re.findall(r"Used (\d+) registers", said)[0]),
        spilled_bytes=int(re.findall(r"(\d+) bytes spill stores", said)[0]),
        serialized="serialized" in said,
    )


def _walk_of(kernel: str, plan: Plan | decoding.Plan) -> str:
    if isinstance(plan, decoding.Plan):
        return kernel
    return "plain " * (not (plan.has_bias or plan.skews)) + kernel.removeprefix("backward_along_")


def lower(name: str, capability: int, make_function: Any, inputs: Any, backend: Any = gpu) -> list[Needs]:
    """Lowers attention with its gradients, and prints what each kernel in the program needs."""
    found: dict[str, Needs] = {}

    def measure_and_launch(*arrays: Any, out_shape: Any, grid: Any, **options: Any) -> Any:
        compiled = launch.compile_kernel(dtypes=tuple(str(x.dtype) for x in (*arrays, *out_shape)), **options)
        if compiled.metadata.global_scratch_size:
            sys.exit(f"A kernel needs global scratch for {options['plan']}.")
        needs = needs_of(compiled, options["plan"], capability)
        found[needs.walk] = needs
        with jax.named_scope(f"<{needs.walk}>"):
            return launch.call(*arrays, out_shape=out_shape, grid=grid, **options)

    function = make_function(functools.partial(backend.attend, call=measure_and_launch, capability=capability))
    program = jax.jit(function).trace(*inputs).lower(lowering_platforms=("cuda",)).as_text(debug_info=True)
    used = [needs for walk, needs in found.items() if f"<{walk}>" in program]
    print(name, *used, sep="\n", flush=True)
    if len(used) < (3 if backend is gpu else 1):
        sys.exit("A walk is missing from the program.")
    return used


def the_benchmark(kind: str, capability: int, head_dim: int) -> list[Needs]:
    bench = BenchConfig(head_dim=head_dim)
    _, variables, *_ = make_inputs(kind, (1, 2, *bench.shape[2:]), 2, bench.dtype)
    x = jax.ShapeDtypeStruct(bench.shape, bench.dtype)

    def make_function(attend: Any) -> Any:
        return with_gradients(rp.RelativeAttention(rp.make_scheme(kind), backend=Unnamed(attend)))

    return lower(f"{kind} at {list(bench.shape)}", capability, make_function, (x, variables, x, x, x))


def under_vmap(capability: int) -> None:
    case = Case("bfloat16", 64, 64, ("bias",))
    inputs = jax.tree.map(lambda x: x[None].repeat(3, axis=0), case.inputs())
    lower("bfloat16 D=64/64 bias, under vmap", capability, lambda attend: jax.vmap(case.with_gradients(attend)), inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="*", type=int, default=list(CARDS))
    parser.add_argument("--schemes", nargs="+", help="compile only these, at the benchmark's shape")
    parser.add_argument("--head-dim", type=int, default=BenchConfig.head_dim)
    arguments = parser.parse_args()
    print(runtime.versions(runtime.KERNEL_PACKAGES))
    for card in arguments.capabilities:
        print(f"\nsm_{card} ({CARDS.get(card)}) has {launch.shared_bytes(card) // 1024} KiB of shared memory.")
        print(f"{'':21}products  shared KiB  registers  spilled bytes  serialized")
        for kind in arguments.schemes or ("none", "alibi", "t5", "shaw", "xl"):
            the_benchmark(kind, card, arguments.head_dim)
        for case in () if arguments.schemes else _HARDEST:
            words = case.precision or case.dtype, f"D={case.head_dim}/{case.value_dim}", *case.tables
            lower(" ".join(words), card, case.with_gradients, case.inputs())
        for case in () if arguments.schemes else CASES["triton_decoding"]:
            name = f"{case.dtype} D={case.head_dim}/{case.value_dim}, {case.queries} x {case.heads_in_a_group} queries"
            lower(name, card, case.with_gradients, case.inputs(), decoding)
    under_vmap(card)


if __name__ == "__main__":
    main()
