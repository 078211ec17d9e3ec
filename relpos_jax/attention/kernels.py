"""The kernels that a backend can launch. Each passes or fails the check on a device by itself."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

from relpos_jax.arrays import Queries
from relpos_jax.attention.operands import Operands


class Kernel(NamedTuple):
    """Its module is imported on first use, and has `takes(operands)` beside the `function` that attends.

    Attributes:
        platform: Also the name of its backend.
        needs: A library that is not always installed.
        stands_in_for: A kernel that must have failed before this one is tried.
    """

    name: str
    platform: str
    module: str
    function: str
    needs: str | None = None
    stands_in_for: str | None = None

    @property
    def is_installed(self) -> bool:
        return self.needs is None or importlib.util.find_spec(self.needs) is not None

    def takes(self, operands: Operands) -> bool:
        return self._find("takes")(operands)

    def attend(self, operands: Operands) -> Queries:
        return self._find(self.function)(operands)

    def _find(self, name: str) -> Callable:
        return getattr(importlib.import_module(f"relpos_jax.attention.{self.module}"), name)


# For each platform, the preferred first.
KERNELS = {
    kernel.name: kernel
    for kernel in (
        Kernel("cpu", "cpu", "cpu.backend", "attend"),
        Kernel("cudnn", "gpu", "gpu.cudnn", "attend"),
        Kernel("triton", "gpu", "gpu.backend", "by_triton", needs="triton"),
        Kernel("jax-triton", "gpu", "gpu.backend", "by_jax_triton", needs="jax_triton", stands_in_for="triton"),
        Kernel("splash", "tpu", "tpu.splash", "attend"),
        Kernel("pallas", "tpu", "tpu.backend", "by_pallas"),
    )
}


def kernels_of(platform: str) -> list[Kernel]:
    return [kernel for kernel in KERNELS.values() if kernel.platform == platform]
