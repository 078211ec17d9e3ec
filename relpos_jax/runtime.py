"""Configures JAX for a process that is ours, and describes the machine. What the user has set stays."""

import contextlib
import ctypes
import functools
import gc
import importlib.metadata
import importlib.util
import logging
import math
import os
import platform
from collections.abc import Iterator, Sequence

import jax

from relpos_jax import storage
from relpos_jax.arrays import chosen_precision

# Compiler options for a program that runs about once, where optimising it would take longer than running it.
RUN_ONCE = {"xla_backend_optimization_level": 0}

# Those whose versions can change what a kernel computes, and the others that a record names.
KERNEL_PACKAGES = ("jax", "jaxlib", "libtpu", "triton", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")
_OTHER_PACKAGES = ("relpos_jax", "flax", "optax", "orbax-checkpoint", "numpy", "tokenizers")


def configure(use_every_core: bool, side_by_side: bool = False, shared_folder: str | None = None) -> None:
    """Turns on the persistent compilation cache, and makes each CPU core a device.

    Args:
        shared_folder: A folder that every host of a job can reach. Only the first host writes compiled programs,
            so the others would never find any in a cache of their own.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None:
        shared = shared_folder and storage.resolve(shared_folder) / "compiled"
        jax.config.update("jax_compilation_cache_dir", os.fspath(shared or storage.writable_cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if not storage.is_local(jax.config.values["jax_compilation_cache_dir"]):
        # JAX can keep its programs in a bucket, but would point XLA's own GPU caches there too, as if it were a folder.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")

    if not may_have_an_accelerator():
        # A CPU's programs compile a sixth sooner at this level, and run as fast.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
        gc.set_threshold(20_000)  # Tracing makes so many objects that Python would search them for cycles too often.

    cores = usable_cores()
    if "NPROC" not in os.environ and cores < (os.cpu_count() or 1):
        os.environ.setdefault("PJRT_NPROC", str(cores))  # The size of XLA's pool of threads.
    if use_every_core:
        keep_freed_memory(side_by_side)
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if use_every_core and not chosen:
        # XLA shares one small operation among cores poorly, and a share of the batch on each core well.
        with contextlib.suppress(RuntimeError):  # Too late: this process has already used a device.
            jax.config.update("jax_num_cpu_devices", min(cores, 8))


@contextlib.contextmanager
def leaving_logging_alone() -> Iterator[None]:
    """Keeps Orbax from setting up the caller's logging.

    Orbax logs through absl, which calls `logging.basicConfig` if the root logger has no handler. The caller's own
    later call would then do nothing. So the root borrows the handler that Python falls back on anyway.
    """
    root, fallback = logging.getLogger(), logging.lastResort or logging.NullHandler()
    with contextlib.ExitStack() as stack:
        if not root.handlers:
            root.addHandler(fallback)
            stack.callback(root.removeHandler, fallback)
        yield


def untuned(platform: str) -> dict[str, object]:
    """Returns compiler options for a small program, where timing a GPU's candidates for each matmul does not pay."""
    return {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False} if platform == "gpu" else {}


def usable_cores() -> int:
    """Counts the cores within the process's affinity and a container's CPU quota."""
    import joblib

    return joblib.cpu_count()


def may_have_an_accelerator() -> bool:
    """Judges by what is installed and asked for, and opens no device."""
    is_installed = importlib.util.find_spec("libtpu") or importlib.metadata.entry_points(group="jax_plugins")
    return bool(is_installed) and jax.config.values["jax_platforms"] != "cpu"


def keep_freed_memory(side_by_side: bool = False) -> None:
    """Stops glibc from giving large blocks back to the system, on a machine with no accelerator.

    XLA's CPU runtime allocates its working memory anew in every call. Above 32 MiB glibc maps and unmaps
    it each time, and the page faults can take a third of a training step. Only the first arena
    keeps blocks above 64 MiB, but runs that compile `side_by_side` in one arena take half as long again.
    """
    is_tuned = any(key.startswith("MALLOC_") for key in os.environ)
    if platform.libc_ver()[0] == "glibc" and not may_have_an_accelerator() and not is_tuned:
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        chosen = {trim_threshold: 2**31 - 1, mmap_max: 0} | ({} if side_by_side else {arena_max: 1})
        for option, value in chosen.items():
            ctypes.CDLL(None).mallopt(option, value)


def memory_of_a_device(devices: Sequence[jax.Device]) -> float:
    """Returns one device's memory in bytes. CPU devices share the host's."""
    if devices[0].platform == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / len(devices)
    return (devices[0].memory_stats() or {}).get("bytes_limit", math.inf)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or getattr(error, "error_code_string", None) == "RESOURCE_EXHAUSTED"


@functools.cache
def versions(packages: tuple[str, ...]) -> dict[str, str]:
    """Returns the versions of those packages that are installed."""
    found = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def software() -> dict[str, str]:
    """Returns the versions of Python and of the libraries that can change a result."""
    return {"Python": platform.python_version()} | versions(_OTHER_PACKAGES + KERNEL_PACKAGES)


def describe() -> dict[str, str]:
    """Describes the software and the devices, for a record."""
    record = software() | {"devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}"}
    if precision := chosen_precision():
        record["matmul precision"] = precision
    return record
