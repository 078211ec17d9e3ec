"""JAX's settings for a process that is ours. What the user has set stays."""

import contextlib
import os

import jax

from relpos_jax import storage

# Compiler options for a program that runs about once, where optimising it would take longer than running it.
RUN_ONCE = {"xla_backend_optimization_level": 0}


def configure(use_every_core: bool) -> None:
    """Turns on the persistent compilation cache, and makes each CPU core a device."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", os.fspath(storage.cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    chosen = jax.config.jax_num_cpu_devices > 0 or "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if use_every_core and not chosen:
        # XLA shares one small operation among cores poorly, and a share of the batch on each core well.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        with contextlib.suppress(RuntimeError):  # Too late: this process has already used a device.
            jax.config.update("jax_num_cpu_devices", min(cores, 8))
