"""A model's weights: their first values and, with nothing computed, their shapes and roles."""

import dataclasses
import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.module import InterceptorContext
from flax.traverse_util import path_aware_map
from jaxtyping import Array

from relpos_jax.arrays import Params
from relpos_jax.errors import RelposError
from relpos_jax.model.architectures import language_model
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.linear import Linear, Role


def run_keys(seed: int) -> tuple[Array, Array]:
    """A run's random keys: for its first weights, and for dropout."""
    weights_key, dropout_key = jax.random.split(jax.random.key(seed))
    return weights_key, dropout_key


def initial_weights(config: ModelConfig, key: Array) -> Params:
    # No weight depends on the backend, and the reference runs anywhere.
    model = language_model(dataclasses.replace(config, backend="reference", remat=False))
    variables = model.init(key, jnp.zeros((1, 1), jnp.int32))
    if others := variables.keys() - {"params", "intermediates"}:
        raise RelposError(f"Only params are trained and saved. Keep the model's {min(others)} in its memory instead.")
    return dict(nn.unbox(variables["params"]))


def weight_shapes(config: ModelConfig) -> Params:
    return _survey(config)[0]


def weight_roles(config: ModelConfig) -> Params:
    """Each weight's `Role`, as the module that made it declared. Any other has the plain one."""
    return _survey(config)[1]


def forget_shapes() -> None:
    """After an edit to the code."""
    _survey.cache_clear()


@functools.lru_cache(maxsize=64)
def _survey(config: ModelConfig) -> tuple[Params, Params]:
    # Flax's own way, a box round each parameter, would change the tree that users get from `init`.
    declared: dict[tuple[object, ...], Role] = {}

    def note_role(call: Callable[..., object], args: tuple, kwargs: dict, context: InterceptorContext) -> object:
        if isinstance(context.module, Linear):
            declared[*context.module.path, "kernel"] = context.module.kernel_role
        elif config.is_a_users_model and isinstance(context.module, nn.Dense | nn.DenseGeneral):
            declared[*context.module.path, "kernel"] = Role(is_matrix=True)
        return call(*args, **kwargs)

    with nn.intercept_methods(note_role):
        shapes = jax.eval_shape(lambda: initial_weights(config, jax.random.key(0)))
    return shapes, dict(path_aware_map(lambda path, _: declared.get(path, Role()), shapes))
