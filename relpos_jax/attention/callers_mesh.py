"""Lets code that is written for whole arrays run under a caller's mesh, whatever the types of its axes.

JAX checks each operation on an array with Explicit axes, and refuses most that cross a split. So within a call those
axes are Auto, and XLA places what is in between.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import lift
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from relpos_jax.attention.operands import Split
from relpos_jax.attention.sharding import CONTEXT_AXIS, checks_vma, mesh_of, own_block, varying, varying_alike


def is_split_by_hand(x: Any) -> bool:
    """Returns whether `x` is one device's block of a sequence, in a `shard_map` over the axis named "context"."""
    mesh = jax.sharding.get_abstract_mesh()
    is_mapped = CONTEXT_AXIS in mesh.manual_axes and mesh.shape[CONTEXT_AXIS] > 1
    return is_mapped and isinstance(x, jax.Array) and (not checks_vma() or CONTEXT_AXIS in varying(x))


def split_of(q: Array) -> Split:
    """Returns what the type of `q` says of how it is split."""
    axes = [(each,) if isinstance(each, str) else each or () for each in spec_of(q)[:3]]
    split = Split(*axes)
    return split._replace(sequence=(CONTEXT_AXIS,)) if is_split_by_hand(q) else split


def joined(split: Split, blocks: PyTree) -> PyTree:
    """Where a sequence is split by hand, gathers arrays of [B, L, ...]. Masks and schemes are made for the whole."""

    def whole(x: Array) -> Array:
        return jax.lax.all_gather(x, CONTEXT_AXIS, axis=1, tiled=True) if is_split_by_hand(x) else x

    return jax.tree.map(whole, blocks) if _is_mapped(split) else blocks


def own_part(split: Split, whole: Array) -> Array:
    return own_block(whole, split.sequence) if _is_mapped(split) else whole


def _is_mapped(split: Split) -> bool:
    return bool({*split.sequence} & {*jax.sharding.get_abstract_mesh().manual_axes})


def spec_of(x: Any) -> PartitionSpec:
    return jax.typeof(x).sharding.spec if isinstance(x, jax.Array) else PartitionSpec()


def with_auto_axes(function: Callable[..., PyTree], like: Any, out_specs: PyTree, *arguments: PyTree) -> PyTree:
    """Calls a pure function on the mesh of `like`. `out_specs` is a prefix of its results."""
    if not (mesh := mesh_of(like)).explicit_axes:
        return function(*arguments)

    def converted(function: Callable[..., PyTree], out_specs: PyTree, *arguments: PyTree) -> PyTree:
        arrays, put_back = _picked(arguments, lambda x: isinstance(x, jax.Array) and x.dtype != jax.float0)
        placed = jax.tree.map(lambda spec: NamedSharding(mesh, spec), out_specs)
        on_arrays = jax.sharding.auto_axes(lambda x: function(*put_back(x)), axes=mesh.explicit_axes)
        return on_arrays(arrays, out_sharding=placed)

    if not mesh.manual_axes:
        return converted(function, out_specs, *arguments)

    # JAX cannot differentiate that change of types within a `shard_map`. So the backward pass calls again.
    arrays, put_back = _picked(arguments, lambda x: isinstance(x, jax.Array))

    def pull_back(arrays: list[Array], cotangent: PyTree) -> list[Array | None]:
        (found,) = jax.vjp(lambda x: function(*put_back(x)), arrays)[1](cotangent)
        return [None if each.dtype == jax.float0 else each for each in found]

    call = jax.custom_vjp(lambda arrays: converted(function, out_specs, *put_back(arrays)))
    specs = [spec_of(x) if jnp.issubdtype(x.dtype, jnp.inexact) else None for x in arrays]
    call.defvjp(lambda x: (call(x), x), lambda x, cotangent: (converted(pull_back, specs, x, cotangent),))
    return call(arrays)


def _picked(tree: PyTree, is_wanted: Callable[[Any], bool]) -> tuple[list[Any], Callable[[list[Any]], PyTree]]:
    """Returns some of a tree's leaves, and a function that makes the tree again with others in their place."""
    leaves, structure = jax.tree.flatten(tree)
    count, others = len(leaves), {i: each for i, each in enumerate(leaves) if not is_wanted(each)}

    def put_back(picked: list[Any]) -> PyTree:
        in_turn = iter(picked)
        return jax.tree.unflatten(structure, [others[i] if i in others else next(in_turn) for i in range(count)])

    return list(filter(is_wanted, leaves)), put_back


def run_method(module: nn.Module, method: Callable[..., PyTree], like: Any, out_specs: PyTree, *arguments: Any) -> Any:
    """Does the same for a module's method. In a `shard_map` that checks, its parameters vary as `like` does."""
    if not (mesh_of(like).explicit_axes or varying(like)):
        return method(module, *arguments)

    def transform(of_a_scope: Callable[..., PyTree], scope: Any, *arguments: Any) -> PyTree:
        def packed(make_scope: Any, unpack: Any, variables: PyTree, rngs: PyTree) -> PyTree:
            def pure(variables: PyTree, rngs: PyTree, arguments: PyTree) -> PyTree:
                scope = make_scope(variables, rngs)
                return of_a_scope(scope, *arguments), unpack(scope)

            if not module.is_initializing():
                _, variables = varying_alike((like, variables))
            return with_auto_axes(pure, like, (out_specs, PartitionSpec()), variables, rngs, arguments)

        return lift.pack(packed, [True], [True], [True])(scope)

    return nn.transforms.lift_direct_transform(transform, (method,), module, *arguments)
