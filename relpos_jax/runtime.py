"""JAX's settings for a process that is ours. What the user has set stays."""

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import platform

import jax

from relpos_jax import storage

# Compiler options for a program that runs about once, where optimising it would take longer than running it.
RUN_ONCE = {"xla_backend_optimization_level": 0}


def configure(use_every_core: bool, side_by_side: bool = False) -> None:
    """Turns on the persistent compilation cache, and makes each CPU core a device."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", os.fspath(storage.cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if use_every_core:
        keep_freed_memory(side_by_side)
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if use_every_core and not chosen:
        # XLA shares one small operation among cores poorly, and a share of the batch on each core well.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        with contextlib.suppress(RuntimeError):  # Too late: this process has already used a device.
            jax.config.update("jax_num_cpu_devices", min(cores, 8))


def keep_freed_memory(side_by_side: bool = False) -> None:
    """Stops glibc from giving large blocks back to the system, on a machine with no accelerator.

    XLA's CPU runtime allocates its working memory anew in every call. Above 32 MiB glibc maps and unmaps
    it each time, and the page faults can take a third of a training step. Only the first arena
    keeps blocks above 64 MiB, but runs that compile `side_by_side` in one arena take half as long again.
    """
    accelerated = importlib.util.find_spec("libtpu") or importlib.metadata.entry_points(group="jax_plugins")
    if platform.libc_ver()[0] == "glibc" and not accelerated and not any(k.startswith("MALLOC_") for k in os.environ):
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        chosen = {trim_threshold: 2**31 - 1, mmap_max: 0} | ({} if side_by_side else {arena_max: 1})
        for option, value in chosen.items():
            ctypes.CDLL(None).mallopt(option, value)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or getattr(error, "error_code_string", None) == "RESOURCE_EXHAUSTED"


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for package in (
        "relpos_jax",
        "jax",
        "flax",
        "optax",
        "orbax-checkpoint",
        "numpy",
        "tokenizers",
        "libtpu",
        "triton",
        "jax-triton",
    ):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def describe() -> dict[str, str]:
    """The software and the devices, for a record."""
    return _versions() | {"devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}"}
