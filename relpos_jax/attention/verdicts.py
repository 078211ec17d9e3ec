"""Which kernels have passed the conformance check, on which kind of device, with which versions.

A verdict is a small file in the cache. This process reads each once, so that all its programs use the same kernels.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import jax
from etils import epath

from relpos_jax import runtime, storage
from relpos_jax.attention.cpu import build
from relpos_jax.attention.kernels import KERNELS, Kernel
from relpos_jax.errors import DamagedError, RelposError

FORMAT_VERSION = 1


class Device(NamedTuple):
    """A kind of device. `runtime` names the build of CUDA or libtpu."""

    platform: str
    kind: str
    runtime: str

    @classmethod
    def local(cls) -> Self:
        device = jax.local_devices()[0]
        return cls(device.platform, device.device_kind, device.client.platform_version)


class Verdict(NamedTuple):
    """`fault` is None for a pass. `error` is the largest difference from the reference, if the kernel got that far."""

    fault: str | None
    error: float | None = None


_in_force: dict[str, Verdict | None] = {}


def of(name: str) -> Verdict | None:
    """The verdict on a kernel that holds in this process, if there is one.

    Hosts must compile the same program. So among several, none holds until they have agreed and called `adopt`.
    """
    kernel = KERNELS[name]
    if name not in _in_force and kernel.platform == jax.default_backend() and jax.process_count() == 1:
        _in_force[name] = read(kernel, Device.local())
    return _in_force.get(name)


def has_passed(name: str) -> bool:
    verdict = of(name)
    return verdict is not None and verdict.fault is None


def has_failed(name: str) -> bool:
    verdict = of(name)
    return verdict is not None and verdict.fault is not None


def refuse_if_failed(name: str) -> None:
    """For a backend that was asked for by name, and so cannot fall back."""
    if (verdict := of(name)) and verdict.fault:
        raise RelposError(f"The kernel {name!r} failed its check on this device: {verdict.fault}. Try 'auto'.")


def adopt(verdicts: Mapping[str, Verdict | None]) -> None:
    """Puts these in force. A program that was traced under others is traced again."""
    if any(name in _in_force and _in_force[name] != verdict for name, verdict in verdicts.items()):
        jax.clear_caches()
    _in_force.update(verdicts)


def read(kernel: Kernel, device: Device) -> Verdict | None:
    """One that cannot be read is made again."""
    try:
        stored = storage.read_json(path(kernel, device))
        return Verdict(stored["fault"], stored["error"])
    except (OSError, DamagedError, KeyError):
        return None


def write(kernel: Kernel, device: Device, verdict: Verdict) -> None:
    record = _subject(kernel, device) | verdict._asdict()
    storage.write(epath.Path(path(kernel, device)), json.dumps(record, indent=2) + "\n")


def path(kernel: Kernel, device: Device) -> Path:
    return storage.cache_folder("verdicts") / f"{kernel.name}-{storage.digest(_subject(kernel, device))[:16]}.json"


def _subject(kernel: Kernel, device: Device) -> dict[str, object]:
    """All that a verdict depends on."""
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
    return storage.digest([each.read_text("utf-8") for each in sorted(Path(__file__).parent.rglob("*.py"))])
