"""Lists the kernels, and says which calls each takes. A kernel's module is imported only when it is needed."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from relpos_jax.arrays import Queries, chosen_precision
from relpos_jax.attention import in_place
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.sharding import checks_vma
from relpos_jax.errors import RelposError

Backend = Callable[[Operands], Queries]

_LARGEST_HEAD = 256
# Of the queries that share a head of keys, as they are padded. More would not fit a small card's shared memory.
_MOST_BYTES_OF_A_DECODERS_QUERIES = 16 << 10
_DTYPES = {"gpu": ("float32", "bfloat16", "float16"), "tpu": ("float32", "bfloat16")}


class Kernel(NamedTuple):
    """A kernel is one fast form of the formula.

    Attributes:
        platform: The kind of device that it runs on, which is also the name of its backend.
        module: The module in this package that has its function `attend`. If the kernel can take a hop in a ring, it
            also has `attend_part`.
        is_vendors: Whether it is NVIDIA's or Google's. Those take the shape of the mask as a static argument.
        reads_packed_keys: Whether it takes a ring buffer, and the shared heads of GQA, as they lie.
    """

    name: str
    platform: str
    module: str
    takes: Callable[[Operands], bool]
    is_vendors: bool = False
    reads_packed_keys: bool = False

    def load(self, function: str = "attend") -> Callable[[Operands], Any]:
        """Imports the kernel. It raises `RelposError` if a library that the kernel needs is missing or has changed."""
        try:
            return getattr(importlib.import_module(f"relpos_jax.attention.{self.module}"), function)
        except (ImportError, AttributeError) as error:
            raise RelposError(f"The kernel {self.name} does not work with this version of JAX ({error}).") from error


def refusal(platform: str, x: Operands) -> str | None:
    """Says why our kernel for a platform does not take this call, if it does not. Then no vendor's does either."""
    if platform == "cpu":
        return "The cpu backend computes in float32, and was given float64." if x.q.dtype == jnp.float64 else None
    if x.needs_whole_rows:
        return f"The {platform} backend cannot rewrite scores, or find offsets from the positions that were passed."
    if x.terms.queries is not None:
        return f"The {platform} backend takes no table of queries."
    if x.q.dtype.name not in _DTYPES[platform] or x.head_dim > _LARGEST_HEAD:
        limits = f"{' or '.join(_DTYPES[platform])}, at a head size of at most {_LARGEST_HEAD}"
        return f"The {platform} backend takes {limits}. It was given {x.q.dtype} at a head size of {x.head_dim}."
    return None


def _decoding_takes(x: Operands) -> bool:
    if not in_place.takes(x) or refusal("gpu", x) or checks_vma():
        return False
    rows, width = block_width(x.query_length * x.q.shape[2] // x.groups), block_width(x.head_dim)
    fits = rows * width * x.q.dtype.itemsize <= _MOST_BYTES_OF_A_DECODERS_QUERIES and rows <= 64
    return fits and x.terms.values is None and x.dropout is None


def block_width(size: int) -> int:
    """Triton's blocks are powers of two, and its products need at least 16."""
    return max(1 << (size - 1).bit_length(), 16)


def _vendors_take(x: Operands) -> bool:
    has_extras = any(each is not None for each in (x.dropout, x.elsewhere, x.key_bias, x.far))
    is_plain = not (x.terms.offsets or has_extras or x.needs_whole_rows)
    in_whole_blocks = x.query_length % 128 == 0 and x.key_length % 128 == 0 and {x.head_dim, x.value_dim} <= {64, 128}
    return is_plain and in_whole_blocks and x.q.dtype == jnp.bfloat16


def _cudnn_takes(x: Operands) -> bool:
    """cuDNN has no segment ids or two-sided window. JAX aligns its causal mask with the first key, so T must be S."""
    has_its_shape = x.mask.offsets[-1] == 0 or x.mask.offsets == range(1 - x.key_length, x.query_length)
    return _vendors_take(x) and x.mask.by_offset_alone and has_its_shape and x.query_length == x.key_length


def _splash_takes(x: Operands) -> bool:
    """Splash does not say over which devices its results vary, which a caller's `shard_map` may want to know.

    Its products would also take a higher default precision, which a TPU refuses for bfloat16.
    """
    in_one_pass = chosen_precision() in (None, "default", "bfloat16")
    return _vendors_take(x) and x.mask.is_self_attention and in_one_pass and not checks_vma()


# For each platform, the preferred one comes first.
KERNELS = {
    kernel.name: kernel
    for kernel in (
        Kernel("cpu", "cpu", "cpu.backend", lambda x: not refusal("cpu", x), reads_packed_keys=True),
        Kernel("triton_decoding", "gpu", "gpu.decoding", _decoding_takes, reads_packed_keys=True),
        Kernel("cudnn", "gpu", "gpu.cudnn", _cudnn_takes, is_vendors=True),
        Kernel("triton", "gpu", "gpu.backend", lambda x: not refusal("gpu", x)),
        Kernel("splash", "tpu", "tpu.splash", _splash_takes, is_vendors=True),
        Kernel("pallas", "tpu", "tpu.backend", lambda x: not refusal("tpu", x)),
    )
}


def kernels_of(platform: str) -> list[Kernel]:
    return [kernel for kernel in KERNELS.values() if kernel.platform == platform]
