"""Calls a Triton kernel from a JAX program.

It goes through jaxlib's launcher, whose interface jaxlib does not promise to keep. The self-test would notice a change.
"""

import functools
import zlib
from collections.abc import Callable, Hashable

import jax
import triton
from jaxlib import gpu_triton
from jaxtyping import Array
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from relpos_jax.errors import RelposError

# Takes the arrays, and by name `out_shape`, `kernel`, `grid`, `plan`, `capability` and Triton's options.
TritonCall = Callable[..., list[Array]]

_POINTERS = {"bfloat16": "*bf16", "float16": "*fp16", "float32": "*fp32", "int32": "*i32", "uint32": "*u32"}
_SHARED_BYTES = {80: 166_912, 87: 166_912, 90: 232_448, 100: 232_448, 103: 232_448}
_TENSOR_MEMORY_COLUMNS = 512  # On Blackwell.

# Triton writes PTX for the assembler that it comes with, but JAX's own, which may be older, is the one that reads it.
_PTX_OF_CUDA_12_8 = {"ptx_version": 87}
_ALIGNMENT = 16  # Bytes. XLA's buffers have it, and with it Triton loads whole vectors.


@functools.cache
def compile_kernel(
    kernel: triton.JITFunction, dtypes: tuple[str, ...], plan: Hashable, capability: int, **options: int | None
) -> CompiledKernel:
    """Compiles a kernel that takes a pointer to each of `dtypes`, and then `plan`. It needs no device."""
    signature = dict(zip(kernel.arg_names, [*(_POINTERS[dtype] for dtype in dtypes), "constexpr"], strict=True))
    aligned = {(i,): [["tt.divisibility", _ALIGNMENT]] for i in range(len(dtypes))}
    source = ASTSource(kernel, signature, {"plan": plan}, aligned)
    target = GPUTarget("cuda", capability, warp_size=32)
    fixed: dict[str, int] = {"enable_fp_fusion": True}  # Its default moves.
    if capability <= 100 or capability == 120:
        fixed |= _PTX_OF_CUDA_12_8
    return triton.compile(source, target=target, options=options | fixed)


def call(
    *arrays: Array,
    out_shape: list[jax.ShapeDtypeStruct],
    kernel: triton.JITFunction,
    grid: tuple[int, int, int],
    plan: Hashable,
    capability: int,
    **options: int | None,
) -> list[Array]:
    """Compiles the kernel while JAX traces, and puts its PTX in the program."""
    dtypes = tuple(str(x.dtype) for x in [*arrays, *out_shape])  # type: ignore[attr-defined]
    compiled = compile_kernel(kernel, dtypes, plan, capability, **options)
    needs, code = compiled.metadata, compiled.asm
    if needs.shared > shared_bytes(capability):  # XLA would only find out at the launch.
        raise NotImplementedError(f"It needs {needs.shared:,} bytes of shared memory, more than sm_{capability} has.")
    if (getattr(needs, "tmem_size", 0) or 0) > _TENSOR_MEMORY_COLUMNS:
        raise NotImplementedError(f"It needs {needs.tmem_size} columns of tensor memory, more than a core has.")

    program = gpu_triton.TritonKernel(
        needs.name, needs.num_warps, needs.num_ctas, needs.shared, code["ptx"], code["ttir"], capability
    )
    pointers = [gpu_triton.create_array_parameter(0, _ALIGNMENT) for _ in dtypes]  # 0 bytes are cleared first.
    message = gpu_triton.TritonKernelCall(program, *grid, pointers).to_proto(needs.name, b"")
    launch = jax.ffi.ffi_call("triton_kernel_call_ffi", out_shape, vmap_method="sequential")
    return list(launch(*arrays, opaque=zlib.compress(message)))


def shared_bytes(capability: int) -> int:
    """Returns the most shared memory that one block may have. Any card that is not listed has at least an L4's."""
    return _SHARED_BYTES.get(capability, 101_376 if capability > 80 else 65_536)


def local_capability() -> int:
    """Returns the compute capability of this host's card, such as 90 for an H100."""
    if jax.default_backend() != "gpu":
        raise RelposError(f"The gpu backend needs a CUDA build of JAX, and its devices are {jax.default_backend()!r}.")
    return int(jax.local_devices()[0].compute_capability.replace(".", ""))
