"""Runs a backend on each device's own lanes and heads. Attention needs no communication between them."""

import math
from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec

from relpos_jax.arrays import Keys, Queries
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.terms import OffsetTerms

BATCH_AXES = ("data", "fsdp")
HEAD_AXIS = "tensor"


def on_each_device(
    function: Callable[..., Queries],
    q: Queries,
    k: Keys,
    v: Keys,
    terms: OffsetTerms,
    mask: Mask,
    dropout: Dropout | None,
) -> Queries:
    """Calls `function` through `shard_map` if `jax.set_mesh` has set a mesh with the axes named above."""
    mesh = jax.sharding.get_abstract_mesh()

    def dividing(size: int, names: tuple[str, ...]) -> tuple[str, ...] | None:
        present = tuple(name for name in names if name in mesh.auto_axes and mesh.shape[name] > 1)
        return present if present and size % math.prod(mesh.shape[name] for name in present) == 0 else None

    lanes, heads = dividing(q.shape[0], BATCH_AXES), dividing(q.shape[2], (HEAD_AXIS,))
    if lanes is None and heads is None:
        return function(q, k, v, terms, mask, dropout)
    spec = PartitionSpec(lanes, None, heads)
    tables = jax.tree.map(lambda table: PartitionSpec(heads if table.shape[0] > 1 else None), terms)
    specs = (spec, spec, spec, tables, PartitionSpec(lanes), spec)
    return jax.shard_map(function, in_specs=specs, out_specs=spec, check_vma=False)(q, k, v, terms, mask, dropout)
