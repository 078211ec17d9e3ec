"""The kernels that a backend can launch, and the stored results of their self-tests.

A result holds for one kind of device and one set of versions, and is a small file in the cache.
"""

import contextlib
import functools
import importlib
import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
from etils import epath

from relpos_jax import runtime, storage
from relpos_jax.arrays import Queries
from relpos_jax.attention.cpu import build
from relpos_jax.attention.operands import Operands
from relpos_jax.errors import DamagedError


class Kernel(NamedTuple):
    """Its module is imported on first use, and has `takes(operands)` and `attend(operands)`.

    Attributes:
        platform: Also the name of its backend.
        needs: A library that is not always installed.
    """

    name: str
    platform: str
    module: str
    needs: str | None = None

    @property
    def is_installed(self) -> bool:
        return self.needs is None or importlib.util.find_spec(self.needs) is not None

    def takes(self, operands: Operands) -> bool:
        return self._find("takes")(operands)

    @property
    def limits(self) -> str:
        """What `takes` asks for, in words."""
        return self._find("LIMITS")

    def attend(self, operands: Operands) -> Queries:
        return self._find("attend")(operands)

    def _find(self, name: str) -> Any:
        return getattr(importlib.import_module(f"relpos_jax.attention.{self.module}"), name)


# For each platform, the preferred first.
KERNELS = {
    kernel.name: kernel
    for kernel in (
        Kernel("cpu", "cpu", "cpu.backend"),
        Kernel("cudnn", "gpu", "gpu.cudnn"),
        Kernel("triton", "gpu", "gpu.backend", needs="triton"),
        Kernel("splash", "tpu", "tpu.splash"),
        Kernel("pallas", "tpu", "tpu.backend"),
    )
}


def kernels_of(platform: str) -> list[Kernel]:
    return [kernel for kernel in KERNELS.values() if kernel.platform == platform]


FORMAT_VERSION = 2


class Device(NamedTuple):
    """A kind of device. `runtime` names the build of CUDA or libtpu."""

    platform: str
    kind: str
    runtime: str

    @classmethod
    def local(cls) -> Self:
        device = jax.local_devices()[0]
        return cls(device.platform, device.device_kind, device.client.platform_version)


class SelfTestResult(NamedTuple):
    """
    Attributes:
        fault: A wrong result or a crash, which rules the kernel out.
        error: The largest difference from the reference, if the kernel got that far.
        cases: For each dtype and head size that was tried, as in "float32 128", why it did not compile or launch.
    """

    fault: str | None
    error: float | None = None
    cases: Mapping[str, str | None] = {}

    def fault_on(self, operands: Operands) -> str | None:
        """A call goes by the case of its dtype with the next head size up."""
        tried = sorted((int(name.split()[1]), name) for name in self.cases if name.split()[0] == operands.q.dtype.name)
        return self.fault or next((self.cases[name] for size, name in tried if size >= operands.head_dim), None)


# By each kernel's name. None is for one that has not been tested.
SelfTestResults = Mapping[str, SelfTestResult | None]

_in_force: dict[str, SelfTestResult | None] = {}


def results_in_force() -> SelfTestResults:
    """A process reads them once, so that all its programs use the same kernels.

    Hosts must compile the same program. So among several, none holds until they have agreed and called `adopt`.
    """
    if not _in_force and jax.process_count() == 1:
        _in_force.update(stored_results(Device.local()))
    return _in_force


def adopt(results: SelfTestResults) -> None:
    """Puts these in force. A program that was traced under others is traced again."""
    if any(_in_force.get(name, result) != result for name, result in results.items()):
        jax.clear_caches()
    _in_force.update(results)


def stored_results(device: Device) -> dict[str, SelfTestResult | None]:
    return {kernel.name: _read(kernel, device) for kernel in kernels_of(device.platform)}


def _read(kernel: Kernel, device: Device) -> SelfTestResult | None:
    for folder in (storage.cache_folder, storage.writable_cache_folder):
        with contextlib.suppress(OSError, DamagedError, KeyError):
            stored = storage.read_json(folder("self-tests") / _file_name(kernel, device))
            return SelfTestResult(stored["fault"], stored["error"], stored["cases"])
    return None


def store(kernel: Kernel, device: Device, result: SelfTestResult) -> None:
    record = _subject(kernel, device) | result._asdict()
    storage.write(epath.Path(path_of_result(kernel, device)), json.dumps(record, indent=2) + "\n")


def path_of_result(kernel: Kernel, device: Device) -> Path:
    return storage.writable_cache_folder("self-tests") / _file_name(kernel, device)


def _file_name(kernel: Kernel, device: Device) -> str:
    return f"{kernel.name}-{storage.digest(_subject(kernel, device))[:16]}.json"


def _subject(kernel: Kernel, device: Device) -> dict[str, object]:
    """All that a result depends on."""
    return {
        "format_version": FORMAT_VERSION,
        "kernel": kernel.name,
        "device": device._asdict(),
        "versions": runtime.versions(runtime.KERNEL_PACKAGES),
        "code": _code(),
        "build": build.name_of_build() if kernel.platform == "cpu" else None,
    }


@functools.cache
def _code() -> str:
    return storage.digest_of_files(Path(__file__).parent.rglob("*.py"))
