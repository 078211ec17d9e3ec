"""Says where each array lives on the mesh."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.tree_util import KeyPath
from jaxtyping import Array, PyTree

from relpos_jax.arrays import Params
from relpos_jax.distributed import BATCH_AXES, CONTEXT_AXIS, HEAD_AXIS
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.linear import Role
from relpos_jax.model.weights import weight_roles, weight_shapes

Tree = TypeVar("Tree")


def batch_shards(mesh: Mesh) -> int:
    """Returns how many ways the mesh splits a batch, whose size must be a multiple of that."""
    return math.prod(mesh.shape[axis] for axis in BATCH_AXES)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_row(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))


def by_step_and_row(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(None, BATCH_AXES))


def placed_weights(mesh: Mesh, config: ModelConfig) -> Params:
    """Returns each weight's shape and sharding.

    Tensor parallelism is as in Megatron-LM. Then FSDP splits a matrix's longest remaining axis that divides. The
    devices that split a sequence take part in that.
    """
    fsdp = ("fsdp", CONTEXT_AXIS)

    def place(weight: jax.ShapeDtypeStruct, role: Role) -> jax.ShapeDtypeStruct:
        spec: list[str | tuple[str, ...] | None] = [None] * weight.ndim
        if role.tensor_axis is not None and weight.shape[role.tensor_axis] % mesh.shape[HEAD_AXIS] == 0:
            spec[role.tensor_axis] = HEAD_AXIS
        for axes in (fsdp, fsdp[:1]):
            ways = math.prod(mesh.shape[name] for name in axes)
            free = [i for i, size in enumerate(weight.shape) if spec[i] is None and size % ways == 0]
            if weight.ndim > 1 and free:
                spec[max(free, key=lambda i: weight.shape[i])] = axes
                break
        return weight.update(sharding=NamedSharding(mesh, PartitionSpec(*spec)))

    return jax.tree.map(place, weight_shapes(config), weight_roles(config))


def placed_like_weights(mesh: Mesh, state: Tree, weights: Params) -> Tree:
    """Places each of an optimizer's arrays like the weight with its name and shape. Any others are replicated."""
    by_path = dict(jax.tree.leaves_with_path(weights))

    def place(path: KeyPath, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        weight = next((by_path[path[i:]] for i in range(len(path)) if path[i:] in by_path), None)
        where = weight.sharding if weight is not None and weight.shape == x.shape else replicated(mesh)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where)

    return jax.tree.map_with_path(place, state)


def placed_by_row(mesh: Mesh, make: Callable[[int], Tree], batch_size: int) -> Tree:
    """Returns the shapes and shardings of `make(batch_size)`. Each is split along the axis that follows the batch.

    A memory's tokens move along it, so the devices that split the sequence share out its features.
    """

    def place(x: Array, larger: Array) -> jax.ShapeDtypeStruct:
        axis = next((i for i in range(x.ndim) if x.shape[i] != larger.shape[i]), None)
        if axis is None:
            return _placed(mesh, x)
        spec: list[Any] = [BATCH_AXES if i == axis else None for i in range(x.ndim)]
        if x.ndim > axis + 2 and x.shape[-1] % mesh.shape[CONTEXT_AXIS] == 0:
            spec[-1] = CONTEXT_AXIS
        return _placed(mesh, x, *spec)

    return jax.tree.map(place, *(jax.eval_shape(functools.partial(make, n)) for n in (batch_size, 2 * batch_size)))


def placed_ring_cache(mesh: Mesh, cache: Tree) -> Tree:
    """Returns the shapes and shardings of a stream's arrays. They are split by row, and by head or else feature."""

    def place(x: Array) -> jax.ShapeDtypeStruct:
        if x.ndim < 4:
            return _placed(mesh, x, *(BATCH_AXES,)[: x.ndim])
        if x.shape[1] % (mesh.shape[HEAD_AXIS] * mesh.shape[CONTEXT_AXIS]) == 0:
            return _placed(mesh, x, BATCH_AXES, (HEAD_AXIS, CONTEXT_AXIS))
        heads = HEAD_AXIS if x.shape[1] % mesh.shape[HEAD_AXIS] == 0 else None
        return _placed(
            mesh, x, BATCH_AXES, heads, None, None if x.shape[3] % mesh.shape[CONTEXT_AXIS] else CONTEXT_AXIS
        )

    return jax.tree.map(place, cache)


def _placed(mesh: Mesh, x: Array, *axes: str | tuple[str, ...] | None) -> PyTree[jax.ShapeDtypeStruct]:
    # A program returns an empty array replicated, whatever was asked. Asking for that saves a second compile.
    sharding = NamedSharding(mesh, PartitionSpec(*axes)) if x.size else replicated(mesh)
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def constrain(tree: Tree, shapes: PyTree[jax.ShapeDtypeStruct]) -> Tree:
    """Inside a program, shards `tree` as `shapes` are."""
    return jax.lax.with_sharding_constraint(tree, jax.tree.map(lambda x: x.sharding, shapes))


def own_rows(mesh: Mesh, batch_size: int) -> np.ndarray:
    """Returns the rows that this process's devices hold."""
    rows = np.arange(batch_size)
    places = by_row(mesh).addressable_devices_indices_map((batch_size,)).values()
    return np.unique(np.concatenate([rows[place] for place in places]))


def from_own_rows(mesh: Mesh, batch_size: int, arrays: Tree) -> Tree:
    """Makes global arrays of shape [steps, batch, length] from this process's rows of them."""

    def join(x: np.ndarray) -> Array:
        return jax.make_array_from_process_local_data(by_step_and_row(mesh), x, (len(x), batch_size, x.shape[2]))

    return jax.tree.map(join, arrays)


def from_host(x: np.ndarray, sharding: Sharding) -> Array:
    """Makes a global array from a NumPy array that every process has whole."""
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)


def zeros(shapes: Tree) -> Tree:
    """Makes global arrays of zeros with these shapes and shardings, with no program to compile."""
    return jax.tree.map(lambda x: from_host(np.zeros(x.shape, x.dtype), x.sharding), shapes)
