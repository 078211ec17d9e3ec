"""Lets a weight that starts at zero learn under an optimizer whose steps are in proportion to a weight's size.

Adafactor, LAMB and LARS take a weight's size for the scale on which it should move. T5's table and XL's biases start at
zero, which is no scale at all, so they would hardly move. Such an optimizer is shown them at a size of at least 1.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from relpos_jax.arrays import Params
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.weights import initial_weights, weight_roles, weight_shapes
from relpos_jax.runtime import RUN_ONCE

AtRate = Callable[[float], optax.GradientTransformationExtraArgs]

# Enough to outlast an optimizer's own warm-up from 0, or its adding up of gradients.
_STEPS_TRIED = 128

_once = functools.partial(jax.jit, compiler_options=RUN_ONCE)


def at_unit_size(params: Params, model: ModelConfig, optimizer: AtRate) -> Params:
    """Returns the weights to show the optimizer. Most optimizers get `params` as they are."""
    with ThreadPoolExecutor(1) as outside:  # Another thread is outside the caller's trace and mesh, and so gets values.
        would_stall = outside.submit(_would_stall, model, optimizer).result()
    return jax.tree.map(lambda x, stalls: _enlarged(x) if stalls else x, params, would_stall)


def _enlarged(x: Array) -> Array:
    """Scales `x` to a size of at least 1. It keeps its direction, which weight decay follows."""
    size = jnp.sqrt(jnp.mean(jnp.square(x)))
    return jnp.where(size > 0, x / jnp.minimum(size, 1), 1)


def _would_stall(model: ModelConfig, optimizer: AtRate) -> PyTree[bool]:
    """Finds the weights that follow their size and start at zero. The layers' matrices are never drawn for that."""

    @_once
    def are_zero(key: Array) -> PyTree:
        weights = initial_weights(model, key)
        return jax.tree.map(lambda x, role: not role.is_matrix and ~x.any(), weights, weight_roles(model))

    follows_size = _follows_size(model, optimizer)
    if not any(jax.tree.leaves(follows_size)):
        return follows_size
    return jax.tree.map(lambda follows, is_zero: follows and bool(is_zero), follows_size, are_zero(jax.random.key(0)))


def _follows_size(model: ModelConfig, optimizer: AtRate) -> PyTree[bool]:
    """Tries the optimizer on small stand-ins for the weights, at two sizes that are a hundredfold apart."""

    @_once
    def distance_moved(size: float) -> PyTree:
        params = jax.tree.map(lambda x: jnp.full([min(n, 2) for n in x.shape], size, x.dtype), weight_shapes(model))
        transformation, gradient = optimizer(0.01), optax.tree.ones_like(params)

        def step(state: optax.OptState, _: None) -> tuple[optax.OptState, PyTree]:
            updates, state = transformation.update(gradient, state, params, value=jnp.float32(1))
            return state, updates

        _, updates = jax.lax.scan(step, transformation.init(params), length=_STEPS_TRIED)
        return jax.tree.map(lambda x: jnp.abs(x).sum(), updates)

    try:
        when_small, when_large = jax.device_get([distance_moved(1e-3), distance_moved(1e-1)])
    except Exception:  # An optimizer that needs the real shapes gets the real weights.
        return jax.tree.map(lambda _: False, weight_shapes(model))
    return jax.tree.map(lambda small, large: bool(20 * small < large), when_small, when_large)
