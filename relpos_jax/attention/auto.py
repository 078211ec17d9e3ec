"""The fastest backend that has passed on real hardware of the kind at hand."""

import functools
import logging
import math

import jax
import jax.numpy as jnp

from relpos_jax.arrays import Queries
from relpos_jax.attention import reference
from relpos_jax.attention.blockwise import backend as blockwise
from relpos_jax.attention.cpu import backend as cpu
from relpos_jax.attention.cpu import build
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.sharding import on_cpu
from relpos_jax.errors import RelposError

log = logging.getLogger(__name__)

_MOST_DENSE_SCORES = 1 << 20


def attend(operands: Operands) -> Queries:
    if not on_cpu() or operands.q.dtype == jnp.float64 or not has_cpu_kernel():
        return _in_pure_jax(operands)
    if jax.sharding.get_abstract_mesh().abstract_device:
        return cpu.attend(operands)
    # With no mesh to name the devices, this trace may yet be lowered for another platform.
    return jax.lax.platform_dependent(operands, cpu=cpu.attend, default=_in_pure_jax)


def _in_pure_jax(operands: Operands) -> Queries:
    # A few large operations beat a loop over tiles while the scores fit in the cache, unless each core is a device.
    scores = math.prod(operands.q.shape[:3]) * operands.key_length
    if scores <= _MOST_DENSE_SCORES and jax.sharding.get_abstract_mesh().size <= 1:
        return reference.attend(operands)
    return blockwise.attend(operands)


def describe(backend: str) -> str:
    """What runs on this machine when `backend` is asked for."""
    if backend != "auto":
        return backend
    return "cpu" if on_cpu() and has_cpu_kernel() else "blockwise or reference, by size"


@functools.cache
def has_cpu_kernel() -> bool:
    try:
        build.target()
    except RelposError as error:
        log.warning("Attention runs in pure JAX, at about half the speed. %s", error)
        return False
    return True
