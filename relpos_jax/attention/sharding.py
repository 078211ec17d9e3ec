"""Runs a backend on each device's own rows of the batch, and heads. Attention needs no communication between them."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from relpos_jax.arrays import Queries
from relpos_jax.attention.operands import Operands

MeshAxes = tuple[str, ...] | None

# These name the axes of the mesh that a job of ours makes.
BATCH_AXES = ("data", "fsdp")
HEAD_AXIS = "tensor"

_USUAL_HEAD_AXES = (HEAD_AXIS, "model", "heads", "tp", "mp")


def platform() -> str:
    """Returns "cpu", "gpu" or "tpu", for the devices of the mesh or, with no mesh, for the default devices."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.default_backend() if device is None else device.platform


def mesh_of(operands: Operands) -> AbstractMesh:
    """Returns the mesh that is set or, with none, the one that `q` was placed on."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.typeof(operands.q).sharding.mesh if mesh.empty else mesh


def checks_vma() -> bool:
    """Returns whether this is within a caller's `shard_map` that tracks the devices over which each array varies."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return bool(axes and _varying(jax.lax.pcast(jax.numpy.zeros(()), axes, to="varying")))


def on_each_device(backend: Callable[[Operands], Queries], operands: Operands, may_use_a_kernel: bool) -> Queries:
    """Calls `backend` through `shard_map`, where the type of `q` or the mesh says how it is split.

    XLA cannot split an accelerator's kernel. So that is always mapped, over every axis of any mesh.
    """
    mesh, (rows, _, head_count, _) = mesh_of(operands), operands.q.shape
    free_axes = {*mesh.axis_names} - {*mesh.manual_axes}
    on_an_accelerator = (mesh.abstract_device.platform if mesh.abstract_device else platform()) != "cpu"
    must_map = may_use_a_kernel and on_an_accelerator and any(mesh.shape[name] > 1 for name in free_axes)
    if mesh.explicit_axes:
        batch, _, heads, _ = jax.typeof(operands.q).sharding.spec
    elif must_map:  # Any axis that is not named for the heads splits the batch if it can, and else the heads.
        batch = _dividing(mesh, rows, [name for name in mesh.auto_axes if name not in _USUAL_HEAD_AXES])
        heads = _dividing(mesh, head_count, [name for name in mesh.auto_axes if name not in (batch or ())])
    else:
        mesh = jax.sharding.get_abstract_mesh()
        batch, heads = _dividing(mesh, rows, BATCH_AXES), _dividing(mesh, head_count, [HEAD_AXIS])
    as_q_is_split = PartitionSpec(batch, None, heads)
    if operands.rewrite is not None:
        heads = None  # It may mix the heads, and nothing says which axis of its parameters has them.

    if heads:  # There may be fewer groups than devices.
        operands = operands.unpacked()

    def on_one_device(operands: Operands) -> Queries:
        return backend(_varying_alike(operands))

    if not (any(as_q_is_split) or must_map):
        return on_one_device(operands)

    specs, checks = _partition_specs(operands, batch, heads), checks_vma()
    # In a map within a map that checks, JAX cannot lower any array that is saved for the gradient but the inputs.
    body = jax.checkpoint(on_one_device) if checks else on_one_device
    mapped = jax.shard_map(
        body, mesh=mesh, axis_names=free_axes, in_specs=(specs,), out_specs=specs.q, check_vma=checks
    )
    if mesh.explicit_axes:
        placed = jax.tree.map(lambda spec: NamedSharding(mesh, spec), (specs, as_q_is_split))
        return jax.sharding.reshard(mapped(jax.sharding.reshard(operands, placed[0])), placed[1])
    return mapped(operands)


def _dividing(mesh: AbstractMesh, size: int, names: Sequence[str]) -> MeshAxes:
    """Returns those of `names` that the mesh splits, as long as together they divide `size`."""
    chosen: list[str] = []
    for name in (name for name in names if name in mesh.auto_axes and mesh.shape[name] > 1):
        if size % math.prod(mesh.shape[each] for each in (*chosen, name)) == 0:
            chosen.append(name)
    return tuple(chosen) or None


def _partition_specs(operands: Operands, batch: MeshAxes, heads: MeshAxes) -> PyTree[PartitionSpec]:
    def split(tree: PyTree, *axes: MeshAxes) -> PyTree:
        return jax.tree.map(lambda _: PartitionSpec(*axes), tree)

    if (rewrite := split(operands.rewrite)) is not None:
        by_query, by_key = split((rewrite.by_query, rewrite.by_key), batch)
        rewrite = dataclasses.replace(rewrite, by_query=by_query, by_key=by_key)
    return dataclasses.replace(
        split(operands, batch, None, heads),
        terms=jax.tree.map(lambda table: PartitionSpec(heads if len(table) > 1 else None), operands.terms),
        mask=split(operands.mask, batch),
        positions=split(operands.positions, batch),
        oldest=split(operands.oldest),
        rewrite=rewrite,
    )


def _varying(x: Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def _varying_alike(operands: Operands) -> Operands:
    """Inside a caller's `shard_map`, marks each array as varying over the devices that any of them varies over.

    A hand-written backward pass gives each device its own gradient of a shared table, and this adds them up.
    """
    axes = frozenset().union(*map(_varying, jax.tree.leaves(operands)))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(sorted(axes - _varying(x))), to="varying"), operands)
