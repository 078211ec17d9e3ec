"""Applies any optax optimizer, at the schedule's learning rate."""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr
from jaxtyping import Array, PyTree

from relpos_jax import optimizers
from relpos_jax.arrays import Params
from relpos_jax.config.schema import TrainConfig
from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.weights import weight_roles
from relpos_jax.training import zero_start

# With these the weights that training holds are not the ones to score.
_WITH_OTHER_WEIGHTS = {
    optax.contrib.ScheduleFreeState: "schedule-free",
    optax.contrib.SAMState: "SAM",
    optax.LookaheadState: "lookahead",
}

# The fields in which an optimizer's state keeps its arguments, as under `optax.inject_hyperparams`.
_FIELDS_FOR_ARGUMENTS = {"hyperparams", "learning_rate"}


class Optimizer(NamedTuple):
    """This is compiled into a step. The learning rate is an argument, so that a sweep compiles once."""

    factory: optimizers.Factory
    arguments: tuple[tuple[str, object], ...]
    clip_norm: float | None

    @classmethod
    def of(cls, config: TrainConfig) -> Self:
        shared = {name: getattr(config, name) for name in optimizers.SHARED_SETTINGS}
        arguments = config.optimizer.arguments(shared, [x for x in shared if shared[x] != getattr(TrainConfig, x)])
        return cls(config.optimizer.factory, tuple(arguments.items()), config.clip_norm)

    def init(self, model: ModelConfig, params: Params, rate: float) -> optax.OptState:
        state = self._at(model, rate).init(params)
        parts = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, tuple(_WITH_OTHER_WEIGHTS)))
        for kind, name in _WITH_OTHER_WEIGHTS.items():
            if any(isinstance(x, kind) for x in parts):
                raise RelposError(
                    f"train.optimizer: {self.factory.__name__} is a {name} optimizer, under which the weights that are "
                    "trained are not the ones to evaluate. Only the trained ones can be scored, so choose another."
                )
        return _with_key_data(state)

    def update(
        self, model: ModelConfig, params: Params, state: optax.OptState, gradient: Params, loss: Array, rate: float
    ) -> tuple[Params, optax.OptState]:
        if self.clip_norm is not None:
            gradient = optax.tree.scale(jnp.minimum(1, self.clip_norm / optax.tree.norm(gradient)), gradient)
        transformation = self._at(model, rate)
        state = _with_keys(state, like=jax.eval_shape(transformation.init, params))
        if copies := _copies_of_arguments(state, params):
            fresh = transformation.init(params)
            state = jax.tree.map_with_path(lambda path, old, new: new if path in copies else old, state, fresh)
        shown = params
        if self.factory not in optimizers.BLIND_TO_SIZE:
            shown = zero_start.at_unit_size(params, model, functools.partial(self._at, model))
        try:
            updates, state = transformation.update(gradient, state, shown, value=loss)
        except TypeError as error:  # A line search, for one, needs arguments that a step does not have.
            raise RelposError(f"train.optimizer: {self.factory.__name__} cannot take a step: {error}") from error
        return optax.apply_updates(params, updates), _with_key_data(state)

    def _at(self, model: ModelConfig, rate: float) -> optax.GradientTransformationExtraArgs:
        arguments = dict(self.arguments)
        if optimizers.takes_matrices(self.factory):
            arguments["matrices"] = jax.tree.map(lambda role: role.is_matrix, weight_roles(model))
        made = self.factory(rate, **arguments)
        if not isinstance(made, optax.GradientTransformation):
            raise RelposError(f"{self.factory.__name__} must return an optax.GradientTransformation, not {made!r}.")
        return optax.with_extra_args_support(made)


def _copies_of_arguments(state: optax.OptState, params: Params) -> set[KeyPath]:
    """Finds the parts of a state that would hold on to the first step's rate, or to what was computed from it."""
    weights = tuple(keystr(path) for path, _ in jax.tree.leaves_with_path(params))
    paths = [path for path, _ in jax.tree.leaves_with_path(state) if not keystr(path).endswith(weights)]
    return {path for path in paths if any(keystr((key,), simple=True) in _FIELDS_FOR_ARGUMENTS for key in path)}


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _with_key_data(state: PyTree) -> PyTree:
    """A checkpoint holds a random key as its bits."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else jnp.asarray(x), state)


def _with_keys(state: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda x, was: jax.random.wrap_key_data(x) if _is_key(was) else x, state, like)


def check_schedule(config: TrainConfig, start: int) -> None:
    """Refuses to train on from step `start` if the last steps would have a learning rate of 0."""
    if start < config.steps and learning_rate(config, config.steps - 1) == 0:
        raise RelposError(
            f"train.steps is {config.steps}, but the learning rate is 0 after step {config.schedule_steps}, so "
            f"later steps would learn nothing. Set train.schedule_steps = {config.steps}, or raise train.final_rate."
        )


def learning_rate(config: TrainConfig, step: int) -> float:
    """Returns the rate of the update that follows `step` finished ones."""
    total = config.schedule_steps or config.steps
    warmup = round(config.warmup * total)
    if step < warmup:
        return config.learning_rate * (step + 1) / warmup
    falls_from = max(total - round(config.decay * total), warmup) if config.schedule == "wsd" else warmup
    if config.schedule == "constant" or step < falls_from:
        return config.learning_rate
    progress = min((step - falls_from) / max(total - falls_from, 1), 1)
    left = (1 + math.cos(math.pi * progress)) / 2 if config.schedule == "cosine" else 1 - progress
    return config.learning_rate * (config.final_rate + (1 - config.final_rate) * left)
