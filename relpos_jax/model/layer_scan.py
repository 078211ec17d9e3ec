"""`model.scan_layers`: one `jax.lax.scan` over the layers, so that a deep model compiles as fast as a shallow one."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from relpos_jax.arrays import Activations

Tree = TypeVar("Tree")

# (x, the layer's memory, its weights and whatever else is its own) -> (x, its next memory)
RunLayer = Callable[[Activations, PyTree, PyTree], tuple[Activations, PyTree]]


def scan_over_layers(
    run_layer: RunLayer, x: Activations, memory: PyTree, layers: list[PyTree], period: int
) -> tuple[Activations, PyTree]:
    """Layers repeat their design after `period` of them, so a step of the scan runs that many.

    The weights are stacked here and not in storage, so the parameter tree is the same as with no scan.
    """

    def run_period(x: Activations, each: list[tuple[PyTree, PyTree]]) -> tuple[Activations, list[PyTree]]:
        memories = []
        for memory, layer in each:
            x, memory = run_layer(x, memory, layer)
            memories.append(memory)
        return x, memories

    places = [slice(first, len(layers), period) for first in range(period)]
    x, memories = jax.lax.scan(run_period, x, [(pick(memory, at), stack(layers[at])) for at in places])
    return x, jax.tree.map(_interleave, *memories)


def _interleave(*stacks: Array) -> Array:
    """Joins the stacks, one for each place in the period, into one stack of layers."""
    return jnp.stack(stacks, axis=1).reshape(len(stacks) * len(stacks[0]), *stacks[0].shape[1:])


def stack(trees: list[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def pick(stacked: Tree, index: int | slice) -> Tree:
    return jax.tree.map(lambda x: x[index], stacked)
