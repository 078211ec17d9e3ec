"""Refuses at once a run that could never fit."""

import math

import jax
from jax.sharding import Mesh

from relpos_jax.errors import RelposError
from relpos_jax.runs.config import RunConfig
from relpos_jax.runtime import memory_of_a_device
from relpos_jax.training.state import state_shapes

MOST_TOKENS_IN_A_STEP = 2**28


def check_size(config: RunConfig, mesh: Mesh) -> None:
    tokens = config.train.batch_size * config.train.step_length
    if tokens > MOST_TOKENS_IN_A_STEP:
        raise RelposError(f"A step would read {tokens:,} tokens, and the limit is {MOST_TOKENS_IN_A_STEP:,}.")

    state = state_shapes(config.model, config.train.batch_size, mesh)
    held = state if config.train.steps else state.params
    needed = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(held))
    room = memory_of_a_device(mesh.local_devices)
    if needed > room:
        parameters = sum(x.size for x in jax.tree.leaves(state.params))
        raise RelposError(
            f"The model is too large: its {parameters:,} parameters, Adam's moments and the memory need "
            f"{needed / 1e9:,.1f} GB on each device, and the limit is the {room / 1e9:,.1f} GB that one has. "
            "Make it smaller, or share it out with mesh.fsdp."
        )
