"""A model's weights: their first values and, with nothing computed, their shapes and roles."""

import dataclasses
import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.module import InterceptorContext
from flax.traverse_util import flatten_dict, path_aware_map
from jaxtyping import Array

from relpos_jax.arrays import Params
from relpos_jax.errors import RelposError
from relpos_jax.model.architectures import language_model
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.linear import Linear, Role

Path = tuple[object, ...]

# The role of a kernel in one of Flax's own layers, which declare none.
_IN_A_FLAX_LAYER = Role(is_matrix=True)


def run_keys(seed: int) -> tuple[Array, Array]:
    """Returns a run's random keys: for its first weights, and for dropout."""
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


def are_few(weights: Params) -> bool:
    """Returns whether a model is so small that compiling a program to score it takes longer than running that."""
    return sum(x.size for x in jax.tree.leaves(weights)) <= 4_000_000


@functools.lru_cache(maxsize=64)
def weight_roles(config: ModelConfig) -> Params:
    """Returns each weight's `Role`, as the module that made it declared. Any other has the plain one."""
    shapes, declared = _survey(config)
    if _IN_A_FLAX_LAYER in declared.values():
        declared = declared | dict.fromkeys(_vocabulary_kernels(config), Role())
    return dict(path_aware_map(lambda path, _: declared.get(path, Role()), shapes))


def forget_shapes() -> None:
    """Drops what is known of every model, as an edit to the code requires."""
    _survey.cache_clear()
    weight_roles.cache_clear()


def _vocabulary_kernels(config: ModelConfig) -> list[Path]:
    """Finds the output layer, which is no layer's matrix, as the kernel that grows with the vocabulary.

    Its width alone would not tell, since a hidden layer may be as wide as the vocabulary.
    """
    shapes, declared = _survey(config)
    own = flatten_dict(shapes)
    try:
        wider = flatten_dict(weight_shapes(dataclasses.replace(config, vocab_size=2 * config.vocab_size)))
    except Exception:  # The model takes only this vocabulary, so its last kernel stands for the output layer.
        return [path for path, x in own.items() if path in list(declared)[-1:] and x.shape[-1] == config.vocab_size]
    return [path for path, x in own.items() if path in wider and wider[path].shape != x.shape]


@functools.lru_cache(maxsize=64)
def _survey(config: ModelConfig) -> tuple[Params, dict[Path, Role]]:
    """Returns the weights' shapes, and the roles that modules declared, in the order of their first calls."""
    # Flax's own way, a box round each parameter, would change the tree that users get from `init`.
    declared: dict[Path, Role] = {}

    def note_role(call: Callable[..., object], args: tuple, kwargs: dict, context: InterceptorContext) -> object:
        if isinstance(context.module, Linear):
            declared[*context.module.path, "kernel"] = context.module.kernel_role
        elif isinstance(context.module, nn.Dense | nn.DenseGeneral):
            declared[*context.module.path, "kernel"] = _IN_A_FLAX_LAYER
        return call(*args, **kwargs)

    with nn.intercept_methods(note_role):
        shapes = jax.eval_shape(lambda: initial_weights(config, jax.random.key(0)))
    return shapes, declared
