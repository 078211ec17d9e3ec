"""The fastest backend that has passed on real hardware of the kind at hand."""

import functools
import logging
import math

import jax
import jax.numpy as jnp

from relpos_jax.arrays import Keys, Queries
from relpos_jax.attention import blockwise, cpu, native, reference
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.sharding import on_cpu
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError

log = logging.getLogger(__name__)


def attend(
    q: Queries, k: Keys, v: Keys, terms: OffsetTerms, mask: Mask, dropout: Dropout | None, scale: float
) -> Queries:
    inputs, mesh = (q, k, v, terms, mask, dropout), jax.sharding.get_abstract_mesh()
    # A few large operations beat a loop over tiles while the scores fit in the cache, unless each core is a device.
    few_scores = math.prod(q.shape[:3]) * k.shape[1] <= 1 << 20 and mesh.size <= 1
    in_jax = functools.partial((reference if few_scores else blockwise).attend, scale=scale)
    if not on_cpu() or q.dtype == jnp.float64 or not has_cpu_kernel():
        return in_jax(*inputs)
    if mesh.abstract_device:
        return cpu.attend(*inputs, scale)
    # With no mesh to name the devices, this trace may yet be lowered for another platform.
    return jax.lax.platform_dependent(*inputs, cpu=functools.partial(cpu.attend, scale=scale), default=in_jax)


@functools.cache
def has_cpu_kernel() -> bool:
    try:
        native.target()
    except RelposError as error:
        log.warning("Attention runs in pure JAX, at about half the speed. %s", error)
        return False
    return True
