"""AdamW, and its learning rate."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from relpos_jax.arrays import Params
from relpos_jax.config.schema import TrainConfig
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.weights import weight_roles
from relpos_jax.training.state import TrainState


class Optimizer(NamedTuple):
    """What is compiled into a step. The learning rate is an argument, so that a sweep compiles once."""

    beta1: float
    beta2: float
    weight_decay: float
    clip_norm: float | None

    @classmethod
    def of(cls, config: TrainConfig) -> Self:
        return cls(config.beta1, config.beta2, config.weight_decay, config.clip_norm)

    def update(self, model: ModelConfig, state: TrainState, gradient: Params, norm: Array, rate: float) -> TrainState:
        """One step of optax's AdamW, on a gradient whose global norm is `norm`."""
        if self.clip_norm is not None:
            gradient = optax.tree.scale(jnp.minimum(1, self.clip_norm / norm), gradient)
        decays = jax.tree.map(lambda role: role.decays, weight_roles(model))
        adamw = optax.adamw(rate, self.beta1, self.beta2, weight_decay=self.weight_decay, mask=decays)

        # Only the first link of the chain has anything to remember.
        _, *stateless = adamw.init(state.params)
        adam = optax.ScaleByAdamState(state.step, state.first_moment, state.second_moment)
        updates, (adam, *_) = adamw.update(gradient, (adam, *stateless), state.params)

        params = optax.apply_updates(state.params, updates)
        return state._replace(step=adam.count, params=params, first_moment=adam.mu, second_moment=adam.nu)


def learning_rate(config: TrainConfig, step: int) -> float:
    """The rate of the update that follows `step` finished ones."""
    total = config.schedule_steps or config.steps
    warmup = round(config.warmup * total)
    if step < warmup:
        return config.learning_rate * (step + 1) / warmup
    if config.schedule == "constant":
        return config.learning_rate
    progress = min((step - warmup) / max(total - warmup, 1), 1)
    cosine = (1 + math.cos(math.pi * progress)) / 2
    return config.learning_rate * (config.final_rate + (1 - config.final_rate) * cosine)
