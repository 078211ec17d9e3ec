"""Runs a backend on each device's own rows of the batch, heads, and tokens. Only the last need communication."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import Array, PyTree

from relpos_jax.arrays import Queries, ceil_div, pad_length
from relpos_jax.attention import sequence
from relpos_jax.attention.operands import Axes, Operands, Split
from relpos_jax.attention.sequence import Attend, AttendPart, Grid

# These name the axes of the mesh that a job of ours makes.
BATCH_AXES = ("data", "fsdp")
CONTEXT_AXIS = "context"
HEAD_AXIS = "tensor"

_USUAL_SEQUENCE_AXES = (CONTEXT_AXIS, "sequence", "seq", "cp", "sp")
_USUAL_HEAD_AXES = (HEAD_AXIS, "model", "heads", "tp", "mp")


class Backend(NamedTuple):
    """A backend for one device's operands.

    Attributes:
        attend_part: A user's function has none, and so cannot take part in a ring.
        must_be_mapped: Whether it is so opaque to XLA that every axis of the mesh should be given a share of it.
    """

    attend: Attend
    attend_part: AttendPart | None
    must_be_mapped: bool


def platform() -> str:
    """Returns "cpu", "gpu" or "tpu", for the devices of the mesh or, with no mesh, for the default devices."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.default_backend() if device is None else device.platform


def mesh_of(x: object) -> AbstractMesh:
    """Returns the mesh that is set or, with none, the one that `x` was placed on."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.typeof(x).sharding.mesh if mesh.empty and isinstance(x, jax.Array) else mesh


def varying(x: object) -> frozenset[str]:
    """Within a `shard_map` that checks, returns the axes over which the devices hold different values of `x`."""
    return jax.typeof(x).manual_axis_type.varying if isinstance(x, jax.Array) else frozenset()


def checks_vma() -> bool:
    """Returns whether this is within a caller's `shard_map` that tracks the devices over which each array varies."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return bool(axes and varying(jax.lax.pcast(jax.numpy.zeros(()), axes, to="varying")))


def varying_alike(tree: PyTree) -> PyTree:
    """Inside a caller's `shard_map`, marks each array as varying over the devices that any of them varies over.

    A hand-written backward pass gives each device its own gradient of a shared table, and this adds them up.
    """
    axes = frozenset().union(*map(varying, jax.tree.leaves(tree)))
    if not axes:
        return tree
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(sorted(axes - varying(x))), to="varying"), tree)


def own_block(x: Array, axes: Axes) -> Array:
    """Returns this device's share of the tokens. Zeros fill the last block."""
    devices = jax.lax.axis_size(axes)
    size = ceil_div(x.shape[1], devices)
    return jax.lax.dynamic_slice_in_dim(pad_length(x, size * devices), jax.lax.axis_index(axes) * size, size, axis=1)


def on_each_device(backend: Backend, x: Operands) -> Queries:
    """Calls the backend through `shard_map`. XLA cannot split a kernel, so the map covers every axis of the mesh."""
    mesh = mesh_of(x.q)
    split, x = _choose_split(mesh, x, backend.must_be_mapped), dataclasses.replace(x, split=Split())
    head_shares = _size(mesh, split.heads)
    grid = Grid.of(split.sequence, _size(mesh, split.sequence), x.q.shape[2] // head_shares)
    is_by_hand = bool({*split.sequence} & {*mesh.manual_axes})
    mapped = split._replace(sequence=()) if is_by_hand else split
    attend, taken, real = backend.attend, mapped, slice(x.query_length)

    if split.sequence or x.groups % head_shares:
        x = x.unpacked(math.lcm(x.groups, head_shares * grid.head_shares))
    if split.sequence and (x.needs_whole_rows or (grid.stripes > 1 and backend.attend_part is None)):
        # Each device takes all the operands.
        x, taken = dataclasses.replace(x, split=Split(sequence=split.sequence)), mapped._replace(sequence=())
        attend = attend if is_by_hand else lambda x: own_block(backend.attend(x), split.sequence)
    elif split.sequence:
        attend = functools.partial(sequence.attend, grid, x.terms.offsets, attend, backend.attend_part)
        attend = functools.partial(_in_own_blocks, attend, split.sequence) if is_by_hand else attend
        x, real = sequence.padded(x, grid)

    def on_one_device(x: Operands) -> Queries:
        return attend(varying_alike(x))

    free_axes = {*mesh.axis_names} - {*mesh.manual_axes}
    if not (any(mapped) or backend.must_be_mapped) or _size(mesh, free_axes) == 1:
        return on_one_device(x)[:, real]
    specs, checks = {"in_specs": (_partition_specs(x, taken),), "out_specs": _spec(*mapped)}, checks_vma()
    # In a map within a map that checks, JAX cannot lower any array that is saved for the gradient but the inputs.
    body = jax.checkpoint(on_one_device) if checks else on_one_device
    return jax.shard_map(body, mesh=mesh, axis_names=free_axes, check_vma=checks, **specs)(x)[:, real]


def _choose_split(mesh: AbstractMesh, x: Operands, uses_every_axis: bool) -> Split:
    """Follows the caller's own split, and then the axes' names. Any other axis splits the first thing that it can."""
    given = {name for axes in x.split for name in axes}
    free = [name for name in mesh.auto_axes if mesh.shape[name] > 1 and name not in given]
    for_tokens, for_heads = ([x for x in free if x in usual] for usual in (_USUAL_SEQUENCE_AXES, _USUAL_HEAD_AXES))
    others = [x for x in free if x not in for_tokens + for_heads and (uses_every_axis or x in BATCH_AXES)]

    batch = _dividing(mesh, len(x.q), [*x.split.batch, *others])
    others = [name for name in others if name not in batch]
    if x.oldest is not None and x.rewrite is None and x.groups % _size(mesh, for_heads + for_tokens) == 0:
        for_heads, for_tokens = (
            for_heads + for_tokens,
            [],
        )  # A KV cache stays where it is, and the new tokens come to it.
    heads = _dividing(mesh, x.q.shape[2], [*x.split.heads, *for_heads, *others])
    if x.rewrite is not None:
        heads = ()  # It may mix the heads, and nothing says which axis of its parameters has them.
    if {*x.split.sequence} & {*mesh.manual_axes}:
        return Split(batch, x.split.sequence, heads)
    tokens = *x.split.sequence, *for_tokens, *(name for name in others if name not in heads + BATCH_AXES)
    return Split(batch, tokens if x.query_length >= _size(mesh, tokens) else (), heads)


def _size(mesh: AbstractMesh, axes: Sequence[str] | set[str]) -> int:
    return math.prod(mesh.shape[name] for name in axes)


def _dividing(mesh: AbstractMesh, size: int, names: Sequence[str]) -> Axes:
    """Takes each of `names` in turn, as long as together they divide `size`."""
    chosen: Axes = ()
    for name in names:
        if size % _size(mesh, (*chosen, name)) == 0:
            chosen += (name,)
    return chosen


def _in_own_blocks(attend: Attend, axes: Axes, x: Operands) -> Queries:
    """Does what `shard_map` would, along axes that the caller has mapped already."""
    own = functools.partial(own_block, axes=axes)
    blocks = dataclasses.replace(x.cut(own, own), terms=x.terms.map(own))
    return jax.lax.all_gather(attend(blocks), axes, axis=1, tiled=True)


def _spec(*axes: Axes) -> PartitionSpec:
    return PartitionSpec(*(each or None for each in axes))


def _partition_specs(x: Operands, split: Split) -> PyTree[PartitionSpec]:
    batch, tokens, heads = split

    def by(tree: PyTree, *axes: Axes) -> PyTree:
        return jax.tree.map(lambda _: _spec(*axes), tree)

    if (rewrite := by(x.rewrite)) is not None:
        by_query, by_key = by((rewrite.by_query, rewrite.by_key), batch)
        rewrite = dataclasses.replace(rewrite, by_query=by_query, by_key=by_key)
    keys = _spec(batch, tokens, heads) if x.oldest is None else _spec(batch, heads)
    return dataclasses.replace(
        by(x, batch, tokens, heads),
        k=keys,  # type: ignore[arg-type]
        v=keys,  # type: ignore[arg-type]
        terms=jax.tree.map(lambda table: _spec(heads if len(table) > 1 else (), tokens), x.terms),
        mask=by(x.mask, batch, tokens),
        positions=by(x.positions, batch),
        oldest=by(x.oldest),
        rewrite=rewrite,
    )
