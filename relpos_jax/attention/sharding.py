"""Runs a backend on each device's own rows of the batch, and heads. Attention needs no communication between them."""

import dataclasses
import math
from collections.abc import Callable

import jax
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import Array, PyTree

from relpos_jax.arrays import Queries
from relpos_jax.attention.operands import Operands
from relpos_jax.distributed import BATCH_AXES, HEAD_AXIS

MeshAxes = tuple[str, ...] | None


def platform() -> str:
    """Of the mesh's devices, this host's or not: "cpu", "gpu" or "tpu". With no mesh, of the default devices."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.default_backend() if device is None else device.platform


def on_each_device(backend: Callable[[Operands], Queries], operands: Operands) -> Queries:
    """Calls `backend` through `shard_map` if the type of `q` says how it is split, or the mesh has the axes above."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.are_all_axes_explicit:
        batch, _, heads, _ = jax.typeof(operands.q).sharding.spec
    else:
        batch = _dividing(mesh, operands.q.shape[0], BATCH_AXES)
        heads = _dividing(mesh, operands.q.shape[2], (HEAD_AXIS,))
    as_q_is_split = PartitionSpec(batch, None, heads)
    if operands.rewrite is not None:
        heads = None  # It may mix the heads, and nothing says which axis of its parameters has them.

    if heads:  # There may be fewer groups than devices.
        operands = operands.unpacked()
    operands = _varying_alike(operands)
    if not any(as_q_is_split):
        return backend(operands)

    specs = _partition_specs(operands, batch, heads)
    mapped = jax.shard_map(backend, in_specs=(specs,), out_specs=specs.q, check_vma=False)
    if mesh.are_all_axes_explicit:
        return jax.sharding.reshard(mapped(jax.sharding.reshard(operands, specs)), as_q_is_split)
    return mapped(operands)


def _dividing(mesh: AbstractMesh, size: int, names: tuple[str, ...]) -> MeshAxes:
    """Those of `names` that the mesh splits, if together they divide `size`."""
    present = tuple(name for name in names if name in mesh.auto_axes and mesh.shape[name] > 1)
    if present and size % math.prod(mesh.shape[name] for name in present) == 0:
        return present
    return None


def _partition_specs(operands: Operands, batch: MeshAxes, heads: MeshAxes) -> PyTree[PartitionSpec]:
    def of_table(table: Array) -> PartitionSpec:
        serves_every_head = table.shape[0] == 1
        return PartitionSpec(None if serves_every_head else heads)

    by_batch_and_head: PyTree = PartitionSpec(batch, None, heads)
    rewrite = jax.tree.map(lambda _: PartitionSpec(), operands.rewrite)
    if rewrite is not None and rewrite.features is not None:
        rewrite = dataclasses.replace(rewrite, features=PartitionSpec(batch))
    return Operands(
        q=by_batch_and_head,
        k=by_batch_and_head,
        v=by_batch_and_head,
        terms=jax.tree.map(of_table, operands.terms),
        mask=jax.tree.map(lambda _: PartitionSpec(batch), operands.mask),
        dropout=jax.tree.map(lambda _: by_batch_and_head, operands.dropout),
        scale=operands.scale,
        elsewhere=jax.tree.map(lambda _: by_batch_and_head, operands.elsewhere),
        key_bias=jax.tree.map(lambda _: by_batch_and_head, operands.key_bias),
        rewrite=rewrite,
        oldest=jax.tree.map(lambda _: PartitionSpec(), operands.oldest),
    )


def _varying_alike(operands: Operands) -> Operands:
    """Inside a caller's `shard_map`, marks each array as varying over the devices that any of them varies over.

    A hand-written backward pass gives each device its own gradient of a shared table, and this adds them up.
    """

    def varying(x: Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(sorted(axes - varying(x))), to="varying"), operands)
