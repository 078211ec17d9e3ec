"""Refuses to train a model that can see the tokens that it predicts."""

import functools

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from relpos_jax import sharding
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.batch import Batch
from relpos_jax.data.dataset import Dataset
from relpos_jax.evaluation.causality import check_causal
from relpos_jax.evaluation.programs import put
from relpos_jax.model.architectures import build, language_model
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.invariants import is_tested
from relpos_jax.training.state import TrainState
from relpos_jax.training.step import forward_in_training


def check_training_is_causal(config: RunConfig, dataset: Dataset, mesh: Mesh, state: TrainState) -> None:
    """Tries the model on the first segment of the next batch, as training would run it."""
    if is_tested(build(config.model)):
        return
    train = config.train
    rows = np.arange(train.batch_size)
    batch = dataset.training_batch(train.seed, int(state.step), rows, train.batch_size, train.step_length)

    def losses_of(segment: Batch) -> np.ndarray:
        with jax.set_mesh(mesh):
            return np.asarray(_losses(config.model, mesh, state, put(mesh, segment)))

    check_causal(config.model, losses_of, Batch._make(x[:, : train.segment_length] for x in batch))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _losses(model: ModelConfig, mesh: Mesh, state: TrainState, segment: Batch) -> Array:
    key = jax.random.wrap_key_data(state.dropout_key)
    readout, _ = forward_in_training(language_model(model), state.params, state.memory, segment, key)
    return jax.lax.with_sharding_constraint(readout.losses(segment.targets).nats, sharding.replicated(mesh))
