"""Runs a backend on each device's own lanes and heads. Attention needs no communication between them."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array

from relpos_jax.arrays import Keys, Queries
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.terms import OffsetTerms

BATCH_AXES = ("data", "fsdp")
HEAD_AXIS = "tensor"


def on_cpu() -> bool:
    """Whether the mesh is one of CPUs, this host's or not. With no mesh, whether the default devices are."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device.device_kind if device else jax.default_backend()) == "cpu"


def on_each_device(
    function: Callable[..., Queries],
    q: Queries,
    k: Keys,
    v: Keys,
    terms: OffsetTerms,
    mask: Mask,
    dropout: Dropout | None,
) -> Queries:
    """Calls `function` through `shard_map` if the type of `q` says how it is split, or the mesh has the axes above."""
    mesh, inputs = jax.sharding.get_abstract_mesh(), _varying_alike((q, k, v, terms, mask, dropout))

    def dividing(size: int, names: tuple[str, ...]) -> tuple[str, ...] | None:
        present = tuple(name for name in names if name in mesh.auto_axes and mesh.shape[name] > 1)
        return present if present and size % math.prod(mesh.shape[name] for name in present) == 0 else None

    lanes, heads = dividing(q.shape[0], BATCH_AXES), dividing(q.shape[2], (HEAD_AXIS,))
    if mesh.are_all_axes_explicit:
        lanes, _, heads, _ = jax.typeof(q).sharding.spec
    if lanes is None and heads is None:
        return function(*inputs)
    spec = PartitionSpec(lanes, None, heads)
    tables = jax.tree.map(lambda table: PartitionSpec(heads if table.shape[0] > 1 else None), terms)
    specs = (spec, spec, spec, tables, PartitionSpec(lanes), spec)
    if mesh.are_all_axes_explicit:
        inputs = jax.sharding.reshard(inputs, specs)
    return jax.shard_map(function, in_specs=specs, out_specs=spec, check_vma=False)(*inputs)


def _varying_alike(inputs: Any) -> Any:
    """Inside a caller's `shard_map`, marks each input as varying over the devices that any of them varies over.

    A hand-written backward pass gives each device its own gradient of a shared table, and this adds them up.
    """

    def varying(x: Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(inputs)))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(sorted(axes - varying(x))), to="varying"), inputs)
